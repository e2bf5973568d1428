"""The first pass over a FHIR export: the resources that others refer to, reduced to the fields that are used."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from vitimm_core.errors import BadFile
from vitimm_core.sources.fhir.issue_times import IssueTimeIndex
from vitimm_core.sources.fhir.references import format_identifier_query, get_last_segment, get_reference
from vitimm_core.sources.readers.fhir_resources import (
    Resource,
    format_concept_codes,
    get_concept_name,
    iter_fhir_resources,
    parse_fhir_time,
)

type Period = tuple[str | None, str | None]
type Drug = tuple[str | None, str | None, str]
"""A medication's name, its codes, and the terms of its dose form, joined by `|`."""

ELEMENT_ERRORS = (AttributeError, TypeError, ValueError, KeyError, OverflowError)
"""What an element of the wrong type or format causes."""
INDEXED_TYPES = ("Patient", "Encounter", "Location", "Medication")
_VOID_ENCOUNTER_STATUSES = ("entered-in-error", "cancelled", "planned")
_ETHNIC_GROUPS = {"2135-2": "hispanic", "2106-3": "white", "2054-5": "black", "2028-9": "asian"}
_ETHNIC_GROUPS |= {"1002-5": "american indian or alaska native", "2076-8": "pacific islander"}


@dataclass(frozen=True, slots=True)
class Encounter:
    """An Encounter. Its references are unresolved, because their targets may come later in the files."""

    identifier: str | None
    subject: str | None
    parent: str | None
    encounter_class: str
    description: str
    """The codes and names of its class, types and service, and its identifiers' systems."""
    period: Period
    disposition: str | None
    organization: str | None
    locations: list[tuple[str | None, str, Period]]
    """Each location's reference, display and period."""


@dataclass
class ResourceIndex:
    """Patients, encounters, locations and medications by id. Of two resources with one id, the later is kept."""

    default_zone: tzinfo | None
    dropped: Counter[str]
    patients: dict[str, dict[str, Any]] = field(default_factory=dict)
    encounters: dict[str, Encounter] = field(default_factory=dict)
    locations: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    """Each location's description, and the reference of the location that it is part of."""
    medications: dict[str, Drug] = field(default_factory=dict)
    issue_times: IssueTimeIndex = field(default_factory=IssueTimeIndex)
    _id_by_alias: dict[str, str] = field(default_factory=dict)
    _zone_by_patient: dict[str | None, tzinfo] = field(default_factory=dict)

    @classmethod
    def read(cls, paths: list[Path], timezone: str | None, dropped: Counter[str]) -> Self:
        """Read `paths`. `timezone` is the zone of dates; by default, the offset of the patient's last encounter."""
        index = cls(ZoneInfo(timezone) if timezone else None, dropped)
        for path in paths:
            for resource, url in iter_fhir_resources([path], (*INDEXED_TYPES, "DiagnosticReport"), element="hasMember"):
                try:
                    if resource["resourceType"] in INDEXED_TYPES:
                        index._add_resource(resource, url)
                    else:
                        index.issue_times.add_resource(resource, url)
                except ELEMENT_ERRORS as error:
                    raise make_resource_error(resource, path, error) from error
        index.issue_times.create_index()
        for encounter in sorted(index.encounters.values(), key=lambda encounter: encounter.period[0] or ""):
            start = encounter.period[0] or ""
            if len(start) > 10 and (zone := datetime.fromisoformat(start.strip()).tzinfo):
                index._zone_by_patient[index.resolve_reference(encounter.subject)] = zone
        return index

    def resolve_reference(self, reference: str | None) -> str | None:
        """Return the id that a relative, absolute, versioned, `urn:uuid:` or conditional `reference` denotes."""
        if not reference:
            return None
        if resource_id := self._id_by_alias.get(reference):
            return resource_id
        if "identifier=" in reference:
            return self._id_by_alias.get(unquote(reference))
        return get_last_segment(reference)

    def parse_time(self, text: str | None, patient_id: str | None) -> tuple[datetime | None, bool]:
        """Return `parse_fhir_time(text)` in the time zone of the patient `patient_id`."""
        return parse_fhir_time(text, self.default_zone or self._zone_by_patient.get(patient_id, UTC))

    def _add_resource(self, resource: Resource, url: str) -> None:
        resource_type, resource_id = resource["resourceType"], str(resource.get("id") or get_last_segment(url))
        if not resource_id:
            self.dropped[f"{resource_type} resources with no id"] += 1
            return
        aliases = [url] if url and get_last_segment(url) != resource_id else []
        if resource_type != "Medication":
            aliases += [format_identifier_query(resource_type, item) for item in resource.get("identifier") or ()]
        self._id_by_alias.update(dict.fromkeys(aliases, resource_id))
        if resource_type == "Patient":
            self.patients[resource_id] = _reduce_patient(resource)
        elif resource_type == "Location":
            description = " / ".join([resource.get("name") or "", *list_terms(resource.get("type"))])
            self.locations[resource_id] = description, get_reference(resource.get("partOf"), "Location")
        elif resource_type == "Medication":
            self.medications[resource_id] = describe_medication(resource)
        elif resource.get("status") in _VOID_ENCOUNTER_STATUSES:
            self.dropped[f"Encounter resources with the status {resource['status']}"] += 1
        else:
            self.encounters[resource_id] = _reduce_encounter(resource)


def make_resource_error(resource: Resource, path: Path, error: Exception) -> BadFile:
    """Return the error for a `resource` whose conversion raised `error`, one of `ELEMENT_ERRORS`."""
    name = f"{resource['resourceType']} '{resource.get('id', '')}'"
    return BadFile(path, f"{name} is not valid FHIR R4 ({error}). Correct or remove that resource.")


def describe_medication(resource: Resource) -> Drug:
    """Return a Medication as a `Drug`, including the codes of its ingredients."""
    concepts = [resource.get("code"), *(item.get("itemCodeableConcept") for item in resource.get("ingredient") or ())]
    names, codes = (filter(None, map(function, concepts)) for function in (get_concept_name, format_concept_codes))
    return next(names, None), "|".join(codes) or None, "|".join(list_terms(resource.get("form")))


def _reduce_patient(resource: Resource) -> dict[str, Any]:
    extensions = [inner for outer in resource.get("extension") or () for inner in outer.get("extension") or ()]
    codes = {(item.get("valueCoding") or {}).get("code") for item in extensions if item.get("url") == "ombCategory"}
    birth_date = (resource.get("birthDate") or "")[:10]
    parse_fhir_time(resource.get("deceasedDateTime"))  # validates it while the file is known
    return {
        "patient_identifier": _get_identifier(resource),
        "birth_time": datetime.fromisoformat(birth_date + "0000-01-01"[len(birth_date) :]) if birth_date else None,
        "sex": gender if (gender := (resource.get("gender") or "").lower()) in ("female", "male") else None,
        "ethnicity": next((group for code, group in _ETHNIC_GROUPS.items() if code in codes), None),
        "death_time": resource.get("deceasedDateTime"),
        "is_deceased": bool(resource.get("deceasedDateTime")) or resource.get("deceasedBoolean") in (True, "true"),
    }


def _reduce_encounter(resource: Resource) -> Encounter:
    class_terms = list_terms({"coding": [resource.get("class") or {}]})
    terms = [*class_terms, *list_terms(resource.get("type")), *list_terms(resource.get("serviceType"))]
    terms += [get_last_segment(item.get("system") or "") for item in resource.get("identifier") or ()]
    disposition = (resource.get("hospitalization") or {}).get("dischargeDisposition")
    provider = resource.get("serviceProvider") or {}
    return Encounter(
        identifier=_get_identifier(resource),
        subject=get_reference(resource.get("subject"), "Patient"),
        parent=get_reference(resource.get("partOf"), "Encounter"),
        encounter_class=" / ".join(class_terms),
        description=" / ".join(terms),
        period=_read_period(resource),
        disposition=" / ".join(list_terms(disposition)) or None,
        organization=provider.get("display") or get_last_segment(provider.get("reference") or "") or None,
        locations=[
            (
                get_reference(item.get("location"), "Location"),
                (item.get("location") or {}).get("display") or "",
                _read_period(item),
            )
            for item in resource.get("location") or ()
            if item.get("status") not in ("planned", "reserved")
        ],
    )


def _read_period(element: Resource) -> Period:
    period = element.get("period") or {}
    for key in ("start", "end"):
        parse_fhir_time(period.get(key))  # validates it while the file is known
    return period.get("start"), period.get("end")


def list_terms(concepts: Resource | list[Resource] | None) -> list[str]:
    """Return the texts, codes and displays of one or more CodeableConcepts."""
    terms = []
    for concept in concepts if isinstance(concepts, list) else [concepts or {}]:
        terms += [
            concept.get("text"),
            *(item.get(key) for item in concept.get("coding") or () for key in ("code", "display")),
        ]
    return [str(term) for term in terms if term]


def _get_identifier(resource: Resource) -> str | None:
    return next((str(item["value"]) for item in resource.get("identifier") or () if item.get("value")), None)
