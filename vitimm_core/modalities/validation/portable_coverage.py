"""The coverage check of a portable run, which scores data that has only some of its variables."""

from dataclasses import dataclass
from functools import cached_property

from vitimm_core.data.reading import Question
from vitimm_core.errors import format_names
from vitimm_core.modalities.validation.concept_flags import suggest_concept_flags
from vitimm_core.modalities.validation.input_statistics import InputComparison
from vitimm_core.modalities.validation.stays_to_check import StaysToCheck

_MIN_VARIABLE_COUNT = 4
_MIN_COVERAGE = 0.1
"""The fraction of stays that must have a variable for it to count towards `_MIN_VARIABLE_COUNT`."""


@dataclass
class PortableCoverage:
    """`series` and `facts` compare the run's unmasked inputs with `sample_count` samples of `stays`."""

    stays: StaysToCheck
    series: list[InputComparison]
    facts: list[InputComparison]
    sample_count: int

    def find_mismatches(self) -> list[Question]:
        """Return a question if the data has almost none of the run's variables."""
        names = [item.name for item in self.series if item.observed.stay_count >= _MIN_COVERAGE * self.sample_count]
        if len(names) >= min(_MIN_VARIABLE_COUNT, len(self.series)):
            return []
        missing_names = [item.name for item in self.series if item.name not in names]
        cause = (
            f"The run needs at least {_MIN_VARIABLE_COUNT} of its {len(self.series)} variables in {_MIN_COVERAGE:.0%} "
            f"of the stays, and the data has {', '.join(names) or 'none'}. Missing: {', '.join(missing_names)}."
        )
        if self._unmapped_names:
            cause += f" These have no concept: {format_names(self._unmapped_names)}."
        return [Question(message=cause, answers=[" ".join(self._concept_flags) or "--concept YOURS=CONCEPT"])]

    def describe_absent_inputs(self) -> str:
        """Return sentences that name and count the variables and facts that no stay has, or "" if there are none."""
        sentences = []
        for noun, items in (("variables", self.series), ("facts", self.facts)):
            if names := [item.name for item in items if not item.observed.stay_count]:
                sentences.append(f"The data lacks {len(names)} of the run's {len(items)} {noun}: {', '.join(names)}.")
        if sentences:
            sentences.append("Each stay is scored as if these were not recorded, which is less accurate.")
        if self._concept_flags:
            sentences.append(f"If the data has one under another name or unit, add: {' '.join(self._concept_flags)}")
        elif self._unmapped_names and any(not item.observed.stay_count for item in self.series):
            unmapped = format_names(self._unmapped_names)
            sentences.append(f"These have no concept: {unmapped}. If the run needs one, add --concept YOURS=CONCEPT.")
        return " ".join(sentences)

    @cached_property
    def _unmapped_names(self) -> list[str]:
        items = [item for item in self.stays.variables if item.kind == "measurement" and not item.concept]
        return list(dict.fromkeys(item.name for item in items))

    @cached_property
    def _concept_flags(self) -> list[str]:
        absent = [item for item in self.series if not item.observed.stay_count]
        suggestions = (suggest_concept_flags(item, self.stays, len(self.stays.samples)) for item in absent)
        return [flags for flags_by_name in suggestions for flags in list(flags_by_name.values())[:1] if flags]
