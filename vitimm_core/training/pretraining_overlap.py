"""Keeps pretrained weights from being validated or tested on stays that they were pretrained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from vitimm_core.config.parts import BASE_WEIGHTS
from vitimm_core.config.train import TrainConfig
from vitimm_core.config.vision import CHART_ENCODERS
from vitimm_core.data.stay_hashes import compute_patient_mask
from vitimm_core.errors import UserError
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.initial_scales import find_initial_weights
from vitimm_core.modalities.modality import Modality
from vitimm_core.models.registry import get_model_definition
from vitimm_core.storage import pretraining
from vitimm_core.training.labelled_cohort import LabelledCohort


@dataclass
class PretrainingGuard:
    """Compares the validation and test stays of `labelled` with the pretraining data. With folds, those are all."""

    labelled: LabelledCohort
    _counts: dict[Path, int] = field(default_factory=dict)

    def resolve_config(
        self, config: TrainConfig, modalities: Sequence[Modality], init_modalities: Sequence[FittedModality] = ()
    ) -> tuple[TrainConfig, list[str]]:
        """Return the config to train with, and a notice if the overlap rules out all shipped weights.

        If only the default weights have seen a held-out stay, the config names `BASE_WEIGHTS`. Raise `UserError` if
        weights that the user has named have seen one. `init_modalities` are those of the `--init` run.
        Only fitting shows which plugins return charts, so the notice applies only if `list_new_charts` finds one.
        """
        skipped_names = {item.name for item in init_modalities if item.uses_panel_transformer or not item.layout}
        directories = {
            modality.name: find_initial_weights(modality.name, modality.get_vision_config("chart", config), config)
            for modality in modalities
            if "render" in modality.hooks
            and "build_encoder" not in modality.hooks
            and modality.name not in skipped_names
        }
        directory = next(filter(None, directories.values()), None)
        if not (directory and get_model_definition(config.model.name).renders_charts):
            return config, []
        if config.model.pretraining:
            self._check_overlap(directory)
        if not (count := self._count_overlap(directory)):
            return config, []
        base_directory = pretraining.find_shipped_weights().get(BASE_WEIGHTS)
        if base_directory and not self._count_overlap(base_directory):
            return config.replace_settings(pretraining=BASE_WEIGHTS), []
        notice = (
            f"{pretraining.FROM_SCRATCH_TITLE}: the shipped chart weights were pretrained on the patients of "
            f"{count:,} of the {self._describe_stays()}, which would inflate the metrics. So chart.pretrained is false."
        )
        names = [name for name, path in directories.items() if path]
        return _disable_pretraining(config, modalities, names), [notice]

    def _check_overlap(self, directory: Path) -> None:
        """Raise `UserError` if the weights in `directory` were pretrained on a validation or test patient."""
        if count := self._count_overlap(directory):
            advice = "Use the splits that they were pretrained with, or other patients."
            if self.labelled.config.training.fold_count:
                advice = "In cross-validation every stay is a test stay, so pretrain on other patients."
            raise UserError(
                f"The weights in {directory} were pretrained on the patients of {count:,} of the "
                f"{self._describe_stays()}, which would inflate the metrics. {advice}"
            )

    @cached_property
    def _held_out_rows(self) -> np.ndarray:
        rows = self.labelled.cohort.stay_rows
        return rows if self.labelled.config.training.fold_count else rows[self.labelled.stay_splits[rows] != "train"]

    def _describe_stays(self) -> str:
        adjective = "cross-validated" if self.labelled.config.training.fold_count else "validation and test"
        return f"{len(self._held_out_rows):,} {adjective} stays"

    def _count_overlap(self, directory: Path) -> int:
        if directory not in self._counts:
            dataset, groups = self.labelled.cohort.dataset, self.labelled.duplicates.stays["group"]
            self._counts[directory] = int(compute_patient_mask(directory, dataset, self._held_out_rows, groups).sum())
        return self._counts[directory]


def _disable_pretraining(config: TrainConfig, modalities: Sequence[Modality], names: Sequence[str]) -> TrainConfig:
    """Set `chart.pretrained` to false for the modalities `names`. Other encoders keep their own pretrained weights."""
    options = {name: dict(values) for name, values in config.data.modality_options.items()}
    for modality in modalities:
        vision_config = modality.get_vision_config("chart", config)
        if modality.name in names and "pretrained" in modality.remove_options(options.get(modality.name, {})):
            del options[modality.name]["pretrained"]
        elif vision_config.encoder not in CHART_ENCODERS and vision_config.pretrained:
            options.setdefault(modality.name, {}).setdefault("pretrained", True)
    return config.replace_settings(chart=config.model.chart | {"pretrained": False}, options=options)
