"""An on-disk index from each Observation to the `issued` of the reports and panels that list it."""

import json
import sqlite3
import weakref
from collections.abc import Iterator
from urllib.parse import unquote

from vitimm_core.sources.fhir.references import format_identifier_query, get_last_segment, get_reference
from vitimm_core.sources.readers.fhir_resources import Resource, parse_fhir_time


class IssueTimeIndex:
    """An export can have a report for each result, so the links are in a temporary SQLite database."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        self._connection.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE links (member TEXT, subject TEXT, issued TEXT, panel TEXT);"
        )
        self._has_links = False
        self.has_identifier_links = False

    def add_resource(self, resource: Resource, url: str) -> None:
        """Add the `result` of a DiagnosticReport, or the `hasMember` of an Observation that is a panel."""
        is_report, issued = resource["resourceType"] == "DiagnosticReport", resource.get("issued") or None
        parse_fhir_time(issued)  # validates it while the file is known
        if is_report and not issued:
            return
        subject = get_reference(resource.get("subject"), "Patient")
        elements = resource.get("result" if is_report else "hasMember") or ()
        references = filter(None, (get_reference(element, "Observation") for element in elements))
        members = [unquote(item) if "identifier=" in item else get_last_segment(item) for item in references]
        panel_keys = [None] if issued else list(_list_keys(resource, url))
        links = ((member, subject, issued, panel_key) for member in members for panel_key in panel_keys)
        self._connection.executemany("INSERT INTO links VALUES (?, ?, ?, ?)", links)
        self._has_links |= bool(members)
        self.has_identifier_links |= any("identifier=" in member for member in members)

    def create_index(self) -> None:
        """Call this after the last `add_resource`: one sort is faster than an update for each link."""
        self._connection.execute("CREATE INDEX links_by_member ON links (member)")

    def find_listed_ids(self, observation_ids: list[str]) -> list[str]:
        """Return those of `observation_ids` that some report or panel lists by id."""
        query = "SELECT value FROM json_each(?) WHERE EXISTS (SELECT 1 FROM links WHERE member = value)"
        rows = self._connection.execute(query, (json.dumps(observation_ids),)) if self._has_links else ()
        return [observation_id for (observation_id,) in rows]

    def iter_issue_times(self, observation: Resource, url: str) -> Iterator[tuple[str | None, str]]:
        """Yield the subject and `issued` of each report or panel that lists `observation`, also through panels."""
        pending_keys = _list_keys(observation, url) if self._has_links else set()
        visited_keys = set()
        while pending_keys:
            visited_keys.add(key := pending_keys.pop())
            query = "SELECT subject, issued, panel FROM links WHERE member = ?"
            for subject, issued, panel_key in self._connection.execute(query, (key,)).fetchall():
                if issued:
                    yield subject, issued
                elif panel_key not in visited_keys:
                    pending_keys.add(panel_key)


def _list_keys(observation: Resource, url: str) -> set[str]:
    """Return the keys under which a reference to `observation` can be stored."""
    queries = (format_identifier_query("Observation", item) for item in observation.get("identifier") or ())
    return {str(observation.get("id") or ""), get_last_segment(url), *queries} - {""}
