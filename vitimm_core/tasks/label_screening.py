"""Finds the inputs that are a copy of the label, and those that alone almost determine it.

A copy is a recoding: a flag, a word or a code that maps to the label, an input that is present for one class
only, or a monotonic function of a numeric label. A measurement that separates the classes is not a copy.
An input's association with an output is their AUROC, or their rank correlation if the label is numeric.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd

from vitimm_core.concepts.names import normalize_name, split_words
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff, read_fact_columns, read_study_field_cells
from vitimm_core.data.series import summarize_samples, summarize_study_field
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.classification import ClassificationTask
from vitimm_core.tasks.subsampling import select_evenly, select_one_per_stay

MIN_PREDICTIVE_ASSOCIATION = 0.95
"""The AUROC, or the rank correlation with a numeric label, from which the report names an input."""
_MIN_COPY_AGREEMENT = 0.99
_MIN_COPY_RECALL = 0.95
_MIN_COPY_CORRELATION = 0.999
_MAX_UNKNOWN_FRACTION = 0.05
_MAX_LEVEL_COUNT = 20
_MAX_FLAG_LEVEL_COUNT = 3
_MIN_EVIDENCE_BITS = 12.0
_MIN_COVERAGE = 0.5
_MIN_TOTAL_VARIATION = 0.6
_QUANTILE_COUNT = 10
_MAX_SLIDING_STAY_COUNT = 8_000
OUTCOME_WORDS = re.compile(
    r"\b(label|outcome|died|dead|death|deceased|mortality|expired?|alive|surviv\w*|disch\w*|los|length of stay)\b"
)
_split_words = cache(split_words)


@dataclass
class LabelScreening:
    copied_variables: dict[str, str] = field(default_factory=dict)
    """The reason to exclude each variable, such as "is a copy of the label 'died'"."""
    copied_facts: dict[str, str] = field(default_factory=dict)
    copied_study_fields: dict[str, str] = field(default_factory=dict)
    predictive_inputs: dict[str, str] = field(default_factory=dict)
    """The association of each remaining input that is very predictive alone, such as "AUROC 0.98 for 'died'"."""

    @property
    def copies(self) -> dict[str, str]:
        return self.copied_variables | self.copied_facts | self.copied_study_fields


def screen_inputs(
    cohort: Cohort, cutoff: Cutoff, summaries: pd.DataFrame, task: Task, targets: np.ndarray, patients: np.ndarray
) -> LabelScreening:
    """Compare each variable, fact and study field that is visible at `cutoff` with the labels of `cohort`.

    `summaries` is the result of `summarize_series`, and may cover more stays. `targets` and `patients` have a
    row for each sample of `cohort`. With a sliding `cutoff`, one sample of each stay is summarized instead.
    """
    if cutoff.is_sliding and len(cohort.rows):
        indices = select_evenly(select_one_per_stay(cohort, targets), _MAX_SLIDING_STAY_COUNT)
        cohort, targets, patients = cohort.select_samples(indices), targets[indices], patients[indices]
        summaries = summarize_samples(cohort, cutoff)
    summaries = summaries.assign(row=pd.Index(cohort.rows).get_indexer(summaries["row"]))
    blocked_keys = cutoff.get_blocked_variables(cohort.dataset)
    blocked = [name for name in summaries["variable"].unique() if normalize_name(name) in blocked_keys]
    summaries = summaries[(summaries["row"] >= 0) & ~summaries["variable"].isin(blocked)]
    facts = read_fact_columns(cohort.dataset, cohort.rows, cutoff)
    sample_hours = cutoff.resolve_hours(cohort.rows, cohort.hours)
    screening, patient_codes = LabelScreening(), pd.factorize(patients)[0]
    inputs = [(screening.copied_variables, *group) for group in summaries.groupby("variable", observed=True)]
    inputs += [(screening.copied_facts, name, _summarize_fact(column)) for name, column in facts.items()]
    for field_name, cells in read_study_field_cells(cohort.dataset, cohort.rows, cutoff, sample_hours).items():
        if len(cells):
            cells = cells.set_axis(np.searchsorted(cohort.rows, cells.index))
            inputs.append((screening.copied_study_fields, field_name, summarize_study_field(cells)))
    labels, prefilter = task.decode_targets(targets), _Prefilter(task, targets)
    for copies, name, series in inputs:
        # The outputs of one label column, which are the classes of a multi-class label, are screened together.
        is_suspect = prefilter.compute_suspect_mask(series).reshape(len(task.columns), -1).any(axis=1)
        is_suspect |= [_is_named_like(str(name), label_name) for label_name in task.columns]
        is_suspect |= bool(OUTCOME_WORDS.search(_split_words(str(name))))
        if not is_suspect.any():
            continue
        screened = _ScreenedInput(str(name), series, task, patient_codes, np.log2(len(inputs)) + _MIN_EVIDENCE_BITS)
        is_suspect_output = is_suspect.repeat(len(task.outputs) // len(task.columns))
        associations = np.zeros(len(task.outputs))
        associations[is_suspect_output] = screened.compute_best_associations(targets[:, is_suspect_output])
        label_associations = associations.reshape(len(task.columns), -1).max(axis=1)
        for index in np.flatnonzero(is_suspect):
            if reason := screened.explain_copy(task.columns[index], labels[:, index], label_associations[index]):
                copies[screened.name] = f"{reason} the label '{task.columns[index]}'"
                break
        else:
            if associations.max() >= MIN_PREDICTIVE_ASSOCIATION:
                screening.predictive_inputs[screened.name] = format_best_association(task, associations)
    return screening


def format_best_association(task: Task, associations: np.ndarray) -> str:
    """Describe the highest of `associations`, which has a value for each output."""
    return f"{task.association_name} {associations.max():.2f} for '{task.outputs[associations.argmax()]}'"


def measure_associations(
    task: Task, features: np.ndarray, targets: np.ndarray, patients: np.ndarray, min_z_score: float = 4.0
) -> np.ndarray:
    """Return the AUROC or the rank correlation, in either direction, of each column of `targets` with a feature.

    `features` has the shape of `targets`, or one column that serves all outputs; NaN in either is unknown. The
    result is 0 unless it is `min_z_score` standard errors from chance, given the number of `patients` (integer codes).
    """
    associations, is_categorical = np.zeros(targets.shape[1]), isinstance(task, ClassificationTask)
    all_ranks = np.broadcast_to(pd.DataFrame(features).rank().to_numpy(), targets.shape)
    for output, (ranks, labels) in enumerate(zip(all_ranks.T, targets.T, strict=True)):
        is_known = ~np.isnan(ranks) & ~np.isnan(labels)
        if is_known.sum() < 3:
            continue
        is_complete = np.array_equal(is_known, ~np.isnan(ranks))
        ranks = ranks[is_known] if is_complete else pd.Series(ranks[is_known]).rank().to_numpy()
        label_ranks = labels[is_known] if is_categorical else pd.Series(labels[is_known]).rank().to_numpy()
        if not np.ptp(ranks) or not np.ptp(label_ranks):
            continue
        association = correlation = abs(np.corrcoef(ranks, label_ranks)[0, 1])
        if is_categorical:
            association = 0.5 + abs(ranks[label_ranks == 1].mean() - ranks[label_ranks == 0].mean()) / len(ranks)
        patient_count = np.count_nonzero(np.bincount(patients[is_known]))
        associations[output] = association if correlation * np.sqrt(patient_count - 1) >= min_z_score else 0
    return associations


def _summarize_fact(column: pd.Series) -> pd.DataFrame:
    """Return a fact column in the form of `summarize_series`."""
    texts = pd.Series(column, dtype=object).astype("string").str.strip().str.casefold().dropna()
    texts = texts[texts != ""]
    numbers = pd.to_numeric(texts.astype(object), errors="coerce").astype(float)
    return pd.DataFrame(
        dict.fromkeys(["last", "min", "max", "mean"], numbers)
        | {"row": texts.index, "category": texts.where(numbers.isna(), ""), "count": 1, "kind": "fact"}
        | {"is_constant": True, "has_free_text": False, "has_unit": False}
    )


def _is_named_like(name: str, label_name: str) -> bool:
    words, label_words = _split_words(name), _split_words(label_name)
    return words.replace(" ", "") == label_words.replace(" ", "") or f" {label_words} " in f" {words} "


class _Prefilter:
    """A cheap test, on all outputs at once, that every copy and every very predictive input passes."""

    def __init__(self, task: Task, targets: np.ndarray) -> None:
        if not isinstance(task, ClassificationTask):  # a monotonic function of a number separates its two halves
            targets = np.where(np.isnan(targets), np.nan, targets > pd.DataFrame(targets).median().to_numpy())
        self.class_masks = np.concatenate([targets == 0, targets == 1], axis=1).astype(np.float32)
        self.class_sizes = self.class_masks.sum(axis=0)

    def compute_suspect_mask(self, series: pd.DataFrame) -> np.ndarray:
        """Return a mask of the outputs whose classes differ widely in an input's presence or in a summary of it."""
        class_masks = self.class_masks[series["row"].to_numpy()]
        present_counts = class_masks.sum(axis=0)
        is_suspect = self._compare_classes(np.array([present_counts, self.class_sizes - present_counts]))
        if len(series) < _MIN_EVIDENCE_BITS:
            return is_suspect
        features = [series[key].to_numpy(float) for key in ("count", "last", "max", "min", "mean")]
        for feature in [*features, pd.factorize(series["category"].to_numpy())[0]]:
            levels = np.unique(feature, return_inverse=True)[1]
            if levels.max() >= _MAX_LEVEL_COUNT:  # bin by quantile, keeping ties together
                counts = np.bincount(levels)
                levels = ((counts.cumsum() - counts) * _QUANTILE_COUNT // len(levels))[levels]
            if levels.any():
                level_masks = np.arange(levels.max() + 1)[:, None] == levels
                is_suspect |= self._compare_classes(level_masks @ class_masks)
        return is_suspect

    def _compare_classes(self, table: np.ndarray) -> np.ndarray:
        """`table` counts the stays of each level (rows) in each of `class_masks` (columns)."""
        sizes = table.sum(axis=0)
        negative, positive = (table / np.maximum(sizes, 1)).reshape(len(table), 2, -1).swapaxes(0, 1)
        distances = np.abs(positive - negative).sum(axis=0) / 2
        return (distances >= _MIN_TOTAL_VARIATION) & (sizes.reshape(2, -1).min(axis=0) > 1)


class _ScreenedInput:
    """One input. Its arrays have a row for each stay, and are NaN where the stay lacks the input."""

    def __init__(self, name: str, series: pd.DataFrame, task: Task, patients: np.ndarray, min_bits: float) -> None:
        self.name, self.task, self.patients, self.min_bits = name, task, patients, min_bits
        self.is_classification = isinstance(task, ClassificationTask)

        def scatter_to_stays(values: pd.Series | np.ndarray) -> np.ndarray:
            column = np.full(len(patients), np.nan)
            column[series["row"].to_numpy()] = values
            return column

        self.numbers = {key: scatter_to_stays(series[key]) for key in ("last", "max", "min", "mean")}
        self.counts = np.nan_to_num(scatter_to_stays(series["count"]))
        self.is_present = self.counts > 0
        is_number = series["last"].notna().to_numpy()
        number_codes, numbers = pd.factorize(series["last"])
        category_codes = len(numbers) + pd.factorize(series["category"])[0]
        self.levels = scatter_to_stays(np.where(is_number, number_codes, category_codes))
        self.level_count = len(pd.unique(self.levels[self.is_present]))
        self.is_textual = is_number.mean() < 0.5 if len(series) else False
        self.is_constant = series["is_constant"].mean() >= _MIN_COPY_RECALL
        is_binary = series["last"][is_number].isin([0, 1]).all()
        self.is_measurement = series["has_unit"].mean() > 0.5 and not is_binary
        # A treatment, a diagnosis or a note is real information, however well it predicts.
        is_clinical_event = series["kind"].isin(["medication", "diagnosis"]).mean() > 0.5
        self.is_exempt = is_clinical_event or series["has_free_text"].mean() > 0.5

    def compute_best_associations(self, targets: np.ndarray) -> np.ndarray:
        """Return the highest association of any summary of this input, for each column of `targets`."""
        features = [self.counts]
        if self.is_present.mean() >= _MIN_COVERAGE:
            features += [self.numbers["last"]] if self.is_constant else self.numbers.values()
        if self.is_classification and self.is_textual and 1 < self.level_count <= _MAX_LEVEL_COUNT:
            by_level = pd.DataFrame(targets).groupby(np.nan_to_num(self.levels, nan=-1))
            features.append(by_level.transform("mean").to_numpy())
        return np.max([measure_associations(self.task, feature, targets, self.patients) for feature in features], 0)

    def explain_copy(self, label_name: str, labels: np.ndarray, association: float) -> str | None:
        """Return how this input copies `labels`, or None. `association` is from `compute_best_associations`."""
        if not self.is_classification:
            if self.is_constant and not self.is_exempt and self._is_monotonic_function(labels):
                return "is a copy of"
        elif not self.is_exempt and not self.is_measurement:
            if any(self._is_recoding(levels, labels) for levels in self._iter_encodings(labels)):
                return "is a copy of"
            if self._is_recoding(self.is_present.astype(float), labels):
                return "is present for only one class of"
        if self.is_exempt:
            return None
        is_flag = self.is_classification and self.level_count <= _MAX_FLAG_LEVEL_COUNT
        if is_flag and not self.is_measurement and normalize_name(self.name) == normalize_name(label_name):
            return "has the name of"
        is_named_alike = self.is_classification and not self.is_measurement and _is_named_like(self.name, label_name)
        is_suspect = is_named_alike or OUTCOME_WORDS.search(_split_words(self.name))
        if is_suspect and (association >= MIN_PREDICTIVE_ASSOCIATION or (is_flag and self._has_pure_level(labels))):
            return "is named like an outcome and leaks"
        return None

    def _is_monotonic_function(self, labels: np.ndarray) -> bool:
        values, is_known = self.numbers["last"], self.is_present & ~np.isnan(labels)
        (correlation,) = measure_associations(self.task, values, labels[:, None], self.patients)
        is_equal = is_known.sum() > 2 and np.ptp(labels[is_known]) and (values == labels)[is_known].all()
        return bool(correlation >= _MIN_COPY_CORRELATION or is_equal)

    def _iter_encodings(self, labels: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the discrete summaries of this input that could be a recoding of `labels`."""
        class_count = len(pd.unique(labels[~np.isnan(labels)]))
        if self.is_constant and self.level_count <= max(_MAX_LEVEL_COUNT, class_count + 1):
            yield self.levels
        elif self.level_count <= class_count + 1:  # a flag that changes during the stay
            yield self.levels
            for key in ("max", "min"):
                if pd.Series(self.numbers[key]).nunique() <= class_count + 1:
                    yield self.numbers[key]

    def _is_recoding(self, levels: np.ndarray, labels: np.ndarray) -> bool:
        """Return whether mapping each of `levels` to its modal label reproduces `labels`, and not by chance."""
        is_known = ~np.isnan(levels) & ~np.isnan(labels)
        if not is_known.any():
            return False
        level_codes, class_codes = pd.factorize(levels[is_known])[0], pd.factorize(labels[is_known])[0]
        table = np.zeros((level_codes.max() + 1, class_codes.max() + 1))
        np.add.at(table, (level_codes, class_codes), 1)
        if len(table) > table.shape[1]:  # one rare level may mean "unknown"
            errors = table.sum(axis=1) - table.max(axis=1)
            if errors.any() and table[errors.argmax()].sum() <= _MAX_UNKNOWN_FRACTION * table.sum():
                table = np.delete(table, errors.argmax(), axis=0)
        class_sizes = table.sum(axis=0)
        correct_counts = np.bincount(table.argmax(axis=1), table.max(axis=1), len(class_sizes))
        if not class_sizes.all() or correct_counts.sum() < _MIN_COPY_AGREEMENT * table.sum():
            return False
        patient_fraction = np.count_nonzero(np.bincount(self.patients[is_known])) / is_known.sum()
        label_bits = -class_sizes @ np.log2(class_sizes / class_sizes.sum()) * patient_fraction
        # An ordinal score spreads every class over several levels; a code gives some class a single level.
        has_class_code = self.is_textual or (table.max(axis=0) >= _MIN_COPY_RECALL * class_sizes).any()
        is_accurate = (correct_counts >= _MIN_COPY_RECALL * class_sizes).all()
        return bool(is_accurate and has_class_code and label_bits - len(table) >= self.min_bits)

    def _has_pure_level(self, labels: np.ndarray) -> bool:
        """Return whether some level of this input occurs in one class only, too often for chance."""
        stays = pd.DataFrame({"level": self.levels, "label": labels, "patient": self.patients})[~np.isnan(labels)]
        prevalences = stays["label"].value_counts(normalize=True)
        for _, group in stays.groupby("level"):
            fractions = group["label"].value_counts(normalize=True)
            prevalence = prevalences[fractions.index[0]]
            bits = -group["patient"].nunique() * np.log2(prevalence)
            if fractions.iloc[0] >= _MIN_COPY_AGREEMENT > prevalence and bits >= self.min_bits:
                return True
        return False
