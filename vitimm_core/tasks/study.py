"""The samples of a study: the sample index, then the cohort rules, then the outcome."""

from dataclasses import replace

from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cohort import Cohort, build_cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.input_schema import InputSchema
from vitimm_core.tasks.cohort_rules import apply_cohort_rules
from vitimm_core.tasks.outcomes import apply_outcome
from vitimm_core.tasks.sample_index import build_sample_index


def select_study_samples(dataset: PreparedDataset, config: TrainConfig) -> Cohort:
    """Return the samples of `config` that meet `--where` and, with `--outcome`, are at risk and have its label."""
    cutoff = replace(build_cutoff(config, config.data.facts), schema=InputSchema(same_unit=config.data.same_unit))
    cohort = build_sample_index(dataset, config)
    cohort = apply_cohort_rules(cohort, config.data.cohort_rules, cutoff, config.task.labels)
    return apply_outcome(cohort, config.task, cutoff)
