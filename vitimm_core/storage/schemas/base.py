"""The base class of the stored schemas."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class StoredSchema(BaseModel):
    """A JSON object in a stored file.

    A field has the name of the runtime attribute, and its alias is the stored key, so renaming an attribute cannot
    change a file. Fields have no defaults: a migration supplies what an earlier format lacks, and an attribute that is
    renamed in the runtime class alone fails validation.

    To save, use `from_runtime(value).model_dump()`. To load, use `model_validate(migrated_json).dump_for_runtime()`.
    """

    model_config = ConfigDict(serialize_by_alias=True)

    @classmethod
    def from_runtime(cls, value: object) -> Self:
        """Validate from the attributes of a runtime object, or from a dict with their names as keys."""
        return cls.model_validate(value, from_attributes=True, by_alias=False, by_name=True)

    def dump_for_runtime(self) -> dict[str, Any]:
        """Return nested dicts whose keys are the runtime attribute names."""
        return self.model_dump(by_alias=False)


class StoredUtility(StoredSchema):
    """Both `dataset.json` and `evidence.json` can hold one."""

    early_hours: float
    optimal_hours: float
    late_hours: float
    false_alarm_cost: float
    miss_cost: float


class StoredConceptAnswers(StoredSchema):
    concepts: dict[str, str]
    units: dict[str, str]
    vocabulary: dict[str, dict[str, Any]]
    unmapped: list[str]
    inferred_units: dict[str, str]
    assumed_units: dict[str, str]


class StoredIngestOptions(StoredSchema):
    """How raw files were read. Both `dataset.json` and `run.json` hold one."""

    ignore: list[str]
    time_unit: list[str]
    assume: list[str]
    positive_classes: dict[str, list[str]]
    columns: dict[str, str]
    options: dict[str, str | list[str]]
    headers: list[str]
    timed_variables: list[str]
    concepts: StoredConceptAnswers
