"""Reads FHIR references and the identifiers that they can denote."""

import re
from functools import lru_cache

from vitimm_core.sources.readers.fhir_resources import Resource


def get_reference(element: Resource | None, resource_type: str) -> str | None:
    """Return the target of the Reference `element`. A logical reference becomes a conditional one."""
    if not element:
        return None
    identifier = element.get("identifier")
    return element.get("reference") or (format_identifier_query(resource_type, identifier) if identifier else None)


def format_identifier_query(resource_type: str, identifier: Resource) -> str:
    """Return the conditional reference to the resource that has `identifier`."""
    return f"{resource_type}?identifier={identifier.get('system') or ''}|{identifier.get('value')}"


@lru_cache(maxsize=2**12)
def get_last_segment(reference: str) -> str:
    """Return the id with which a relative, absolute, versioned or `urn:uuid:` `reference` ends."""
    return re.split("[/:|]", reference.partition("/_history/")[0])[-1]
