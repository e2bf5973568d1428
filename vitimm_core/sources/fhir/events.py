"""The second pass over a FHIR export: observations, medications, procedures and conditions as events."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from itertools import chain, groupby, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from vitimm_core.data.concurrency import map_in_threads
from vitimm_core.sources.fhir.plain_observations import convert_plain_observations, drop_listed_observations
from vitimm_core.sources.fhir.references import get_reference
from vitimm_core.sources.fhir.resource_index import (
    ELEMENT_ERRORS,
    INDEXED_TYPES,
    ResourceIndex,
    describe_medication,
    list_terms,
    make_resource_error,
)
from vitimm_core.sources.fhir.values import NO_RESULT, read_quantity, read_rate, read_result
from vitimm_core.sources.readers.body_size import append_body_size_facts
from vitimm_core.sources.readers.drug_routes import mark_local_drugs
from vitimm_core.sources.readers.fhir_resources import (
    LineBlock,
    Resource,
    format_concept_codes,
    get_concept_name,
    iter_document_resources,
    iter_fhir_parts,
)
from vitimm_core.sources.readers.hospital_stays import HospitalStays
from vitimm_core.sources.readers.microbiology import withhold_culture_results
from vitimm_core.sources.readers.row_filters import filter_rows

_CHUNK_ROW_COUNT = 100_000
_VOID_STATUSES = ("entered-in-error", "cancelled", "registered", "not-done", "draft", "preparation", "refuted")


class _Event(NamedTuple):
    subject_id: str
    kind: str
    variable: str | None
    code: str | None
    time: datetime | None
    value: float | None = None
    unit: str | None = None
    text: str | None = None
    end_time: datetime | None = None
    known_time: datetime | None = None
    route: str | None = None
    """A drug's terms for its route and its dose form, joined by `|`."""


_SCHEMA: dict[str, Any] = dict.fromkeys(_Event._fields, pl.String) | {"value": pl.Float64}
_SCHEMA |= dict.fromkeys(("time", "end_time", "known_time"), pl.Datetime("us"))


def _build_frame(events: Iterable[_Event]) -> pl.DataFrame:
    return pl.DataFrame(dict(zip(_SCHEMA, zip(*events, strict=True), strict=False)) or None, _SCHEMA)


class EventReader:
    """Converts resources to events of `stays`, and counts those that it drops in `dropped`."""

    def __init__(self, index: ResourceIndex, stays: HospitalStays, dropped: Counter[str]) -> None:
        self.index, self.stays, self.dropped = index, stays, dropped
        self._converters: dict[str, Callable[[Resource, str], list[_Event]]] = {
            "Observation": self._convert_observation,
            "MedicationAdministration": self._convert_administration,
            "MedicationRequest": self._convert_request,
            "Procedure": self._convert_procedure,
            "Condition": self._convert_condition,
        }
        self._bundle_entry_hashes: set[int] = set()

    def iter_events(self, paths: list[Path]) -> Iterator[pl.DataFrame]:
        """Yield chunks for `Tables.events`."""
        frames, row_count = [_build_frame([])], 0
        for frame in self._iter_frames(paths):
            frames.append(frame)
            if (row_count := row_count + len(frame)) >= _CHUNK_ROW_COUNT:
                yield from self._assign_events(pl.concat(frames, how="diagonal"))
                frames, row_count = frames[:1], 0
        yield from self._assign_events(pl.concat(frames, how="diagonal"))

    def _iter_frames(self, paths: list[Path]) -> Iterator[pl.DataFrame]:
        """Yield the events of `paths` in order, with columns of `_SCHEMA`."""
        events: list[_Event] = []
        for path in paths:
            for is_block, parts in groupby(iter_fhir_parts(path), lambda part: isinstance(part, LineBlock)):
                if is_block:
                    yield _build_frame(events)
                    events = []
                    results = map_in_threads(lambda part: (part, convert_plain_observations(part, self.index)), parts)
                    yield from starmap(self._convert_other_lines, results)
                    continue
                for document in parts:
                    events += self._convert_document(document, path)
                    if len(events) >= _CHUNK_ROW_COUNT:
                        yield _build_frame(events)
                        events = []
        yield _build_frame(events)

    def _convert_other_lines(self, block: LineBlock, plain_events: pl.DataFrame | None) -> pl.DataFrame:
        """Return all events of `block`, given those that `convert_plain_observations` has returned."""
        plain_events = None if plain_events is None else drop_listed_observations(plain_events, self.index)
        plain_lines = [] if plain_events is None else plain_events["line"].to_numpy()
        indices = np.delete(np.arange(block.line_count), plain_lines).tolist()
        line_events = [self._convert_document(document, block.path) for document in block.iter_documents(indices)]
        events = _build_frame(chain.from_iterable(line_events))
        if plain_events is None:
            return events
        if events.is_empty():
            return plain_events.drop("line")
        events = events.with_columns(line=pl.Series(np.repeat(indices, list(map(len, line_events))), dtype=pl.UInt32))
        return pl.concat([events, plain_events], how="diagonal").sort("line", maintain_order=True).drop("line")

    def _convert_document(self, document: Any, path: Path) -> list[_Event]:
        events: list[_Event] = []
        for resource, url in iter_document_resources(document, path):
            try:
                events += self._convert_resource(resource, url)
            except ELEMENT_ERRORS as error:
                raise make_resource_error(resource, path, error) from error
        return events

    def _assign_events(self, rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
        conditions = {
            "events with no date": pl.col("time").is_not_null(),
            "events with no code": pl.col("variable").is_not_null(),
        }
        rows, kind = filter_rows(rows, conditions, self.dropped), pl.col("kind")
        drugs = mark_local_drugs(rows.filter(kind.is_in(["medication", "rate"])), pl.col("route")).drop("route")
        rows = rows.drop("route")
        description = pl.concat_str("variable", "code", separator=" ", ignore_nulls=True)
        results = withhold_culture_results(rows.filter(kind == "measurement"), description, self.dropped)
        has_result = pl.col("value").is_not_null() | pl.col("text").is_not_null()
        results = filter_rows(results, {"observations with no value": has_result}, self.dropped)
        yield append_body_size_facts(self.stays.assign_events(results, "observations"))
        yield self.stays.assign_events(
            pl.concat([drugs, rows.filter(kind == "procedure")]), "medications and procedures"
        )
        yield self.stays.assign_history(rows.filter(kind == "diagnosis"), "conditions")

    def _convert_resource(self, resource: Resource, url: str) -> list[_Event]:
        resource_type = resource["resourceType"]
        if resource_type == "DiagnosticReport":
            return self._drop(resource, "(only their issued is read)")
        if resource_type not in self._converters:
            return [] if resource_type in INDEXED_TYPES else self._drop(resource, "(this type is not read)")
        # The pages of a search, and the Bundles of overlapping requests, can repeat a resource.
        if url:
            entry_hash = hash((url, resource_type, str(resource.get("subject"))))
            if entry_hash in self._bundle_entry_hashes:
                return self._drop(resource, "that another Bundle entry repeats")
            self._bundle_entry_hashes.add(entry_hash)
        verification = (resource.get("verificationStatus") or {}).get("coding") or [{}]
        status = str(resource.get("status") or verification[0].get("code")).lower()
        # What was put on hold after a recorded period did take place.
        is_held = status == "on-hold" and not (resource.get("performedPeriod") or resource.get("effectivePeriod"))
        if is_held or status in _VOID_STATUSES:
            return self._drop(resource, f"with the status {status}")
        patient_id = self.index.resolve_reference(get_reference(resource.get("subject"), "Patient"))
        if patient_id is None and (encounter := self._find_encounter(resource)):
            patient_id = self.index.resolve_reference(encounter.subject)
        if patient_id is None:
            return self._drop(resource, "with no patient")
        if resource_type == "Observation" and not resource.get("issued"):
            resource["issued"] = self._find_issue_time(resource, url, patient_id)
        return self._converters[resource_type](resource, patient_id)

    def _find_issue_time(self, observation: Resource, url: str, patient_id: str) -> str | None:
        """Return the latest `issued` of the reports and panels that list `observation`, unless another patient's."""
        texts = [
            text
            for subject, text in self.index.issue_times.iter_issue_times(observation, url)
            if (subject_id := self.index.resolve_reference(subject)) == patient_id
            or subject_id not in self.index.patients
        ]
        return max(texts, key=lambda text: self._parse_time(text, patient_id) or datetime.min, default=None)

    def _convert_observation(self, resource: Resource, patient_id: str) -> list[_Event]:
        """A result that covers a period, such as a volume of urine, is timed at the period's end."""
        period = resource.get("effectivePeriod") or {}
        time_text = resource.get("effectiveDateTime") or resource.get("effectiveInstant") or period.get("end")
        known_time = self._parse_time(resource.get("issued"), patient_id)
        time = self._parse_time(time_text or period.get("start"), patient_id) or known_time
        components = resource.get("component") or []
        elements = components if components and read_result(resource) == NO_RESULT else [resource, *components]
        return [
            _Event(
                patient_id,
                "measurement",
                get_concept_name(element.get("code")),
                format_concept_codes(element.get("code")),
                time,
                *read_result(element),
                known_time=known_time,
            )
            for element in elements
        ]

    def _convert_administration(self, resource: Resource, patient_id: str) -> list[_Event]:
        period = resource.get("effectivePeriod") or {}
        time, end_time = self._parse_period(
            resource.get("effectiveDateTime") or period.get("start"), period, patient_id
        )
        dosage = resource.get("dosage") or {}
        name, code, route = self._describe_drug(resource, dosage)
        dose, rate = read_quantity(dosage.get("dose") or {}), read_rate(dosage)
        # The total dose of an infusion whose end is not recorded would be visible from its start.
        if rate != NO_RESULT and (dose == NO_RESULT or (period and not period.get("end"))):
            dose, rate = rate, NO_RESULT
        results = {"medication": dose} | ({} if rate == NO_RESULT or end_time is None else {"rate": rate})
        return [
            _Event(patient_id, kind, name, code, time, *result, end_time, route=route)
            for kind, result in results.items()
        ]

    def _convert_request(self, resource: Resource, patient_id: str) -> list[_Event]:
        """No amount is known to be given, so an order has its dosage as `text`."""
        dosage = (resource.get("dosageInstruction") or [{}])[0]
        is_conditional = dosage.get("asNeededBoolean") or dosage.get("asNeededCodeableConcept")
        if is_conditional or resource.get("doNotPerform") or resource.get("intent") in ("proposal", "plan", "option"):
            return self._drop(resource, "that are not scheduled orders")
        period = ((dosage.get("timing") or {}).get("repeat") or {}).get("boundsPeriod") or {}
        time, end_time = self._parse_period(period.get("start") or resource.get("authoredOn"), period, patient_id)
        known_time = self._parse_time(resource.get("authoredOn"), patient_id)
        name, code, route = self._describe_drug(resource, dosage)
        text = dosage.get("text")
        return [_Event(patient_id, "medication", name, code, time, None, None, text, end_time, known_time, route)]

    def _convert_procedure(self, resource: Resource, patient_id: str) -> list[_Event]:
        """Procedures with a period, such as ventilation. The others are mostly billing codes, assigned later."""
        if not (period := resource.get("performedPeriod")):
            return self._drop(resource, "with no period")
        time, end_time = self._parse_period(period.get("start"), period, patient_id)
        name, code = get_concept_name(resource.get("code")), format_concept_codes(resource.get("code"))
        return [_Event(patient_id, "procedure", name, code, time, 1.0, end_time=end_time)]

    def _convert_condition(self, resource: Resource, patient_id: str) -> list[_Event]:
        """Conditions are often coded after discharge, so each is timed no earlier than the end of its encounter."""
        encounter = self._find_encounter(resource)
        texts = (resource.get("recordedDate"), encounter.period[1] if encounter else None)
        time = max(filter(None, (self._parse_time(text, patient_id) for text in texts)), default=None)
        name, code = get_concept_name(resource.get("code")), format_concept_codes(resource.get("code"))
        return [_Event(patient_id, "diagnosis", name, code, time)]

    def _describe_drug(self, resource: Resource, dosage: Resource) -> tuple[str | None, str | None, str]:
        """Return the `variable`, `code` and `route` of an `_Event`."""
        route_terms = list_terms(dosage.get("route"))
        if concept := resource.get("medicationCodeableConcept"):
            return get_concept_name(concept), format_concept_codes(concept), "|".join(route_terms)
        element = resource.get("medicationReference") or {}
        reference = element.get("reference")
        contained = [item for item in resource.get("contained") or () if f"#{item.get('id')}" == reference]
        indexed_drug = self.index.medications.get(self.index.resolve_reference(reference) or "", (None, None, ""))
        name, code, form = describe_medication(contained[0]) if contained else indexed_drug
        return name or element.get("display"), code, "|".join([*route_terms, form])

    def _find_encounter(self, resource: Resource) -> Any:
        reference = get_reference(resource.get("encounter") or resource.get("context"), "Encounter")
        return self.index.encounters.get(self.index.resolve_reference(reference) or "")

    def _parse_time(self, text: str | None, patient_id: str) -> datetime | None:
        """A date is the end of that day, so that it cannot leak."""
        time, is_date_only = self.index.parse_time(text, patient_id)
        return time + timedelta(days=1) if time and is_date_only else time

    def _parse_period(
        self, start_text: str | None, period: Resource, patient_id: str
    ) -> tuple[datetime | None, datetime | None]:
        """Return the start, and the end of `period` if it is later."""
        start, end = (self._parse_time(text, patient_id) for text in (start_text, period.get("end")))
        return start, end if start and end and end > start else None

    def _drop(self, resource: Resource, reason: str) -> list[_Event]:
        self.dropped[f"{resource['resourceType']} resources {reason}"] += 1
        return []
