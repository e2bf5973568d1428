"""The roles of each type of table, and the mapping of headers to roles by `--column` or by usual names.

A role is the canonical name of a column, such as `stay_id` or `known`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from vitimm_core.errors import make_unknown_name_error
from vitimm_core.sources.readers.headers import has_name, index_headers, normalize_header, strip_punctuation
from vitimm_core.sources.readers.raw_table import TableHint
from vitimm_core.sources.tables.header_patterns import USUAL_NAMES

_ID_ROLES = ("stay_id", "subject_id")
ROLES_BY_TABLE = {
    "stays": (*_ID_ROLES, "start", "end", "outcome_time", "split", "age", "sex", "ethnicity", "insurance"),
    "events": (*_ID_ROLES, "time", "variable", "value", "unit", "end", "known", "kind", "status", "duration"),
    "studies": (*_ID_ROLES, "kind", "path", "time", "known", "text", "text_known", "view"),
    "labels": (*_ID_ROLES, "time", "end", "outcome_time"),
    "splits": _ID_ROLES,
}
# All columns with one of these roles are read: the earliest stay end and the latest result time apply.
_REPEATABLE_ROLES = ("end", "outcome_time", "known", "text_known")


def check_column_mapping(canonical_names: Iterable[str], event_aliases: Sequence[str] = ()) -> None:
    """Raise `UserError` unless each of `canonical_names` is `ROLE`, `TABLE_TYPE.ROLE` or `EVENT_ALIAS.ROLE`."""
    all_roles = {role for roles in ROLES_BY_TABLE.values() for role in roles}
    roles_by_prefix = {**ROLES_BY_TABLE, **dict.fromkeys(event_aliases, ROLES_BY_TABLE["events"]), "": all_roles}
    for canonical_name in canonical_names:
        prefix, _, role = canonical_name.rpartition(".")
        if role not in roles_by_prefix.get(prefix, ()):
            advice = "Write --column ROLE=HEADER, such as --column stay_id=patient."
            raise make_unknown_name_error("column", canonical_name, all_roles, advice)


@dataclass(frozen=True)
class ColumnMapping:
    """The rules that map one table's headers to roles."""

    table_type: str
    """A key of `ROLES_BY_TABLE`."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """From `--column`: the user's header for each canonical name, which is `ROLE` or `TABLE.ROLE`."""
    ignore: Sequence[str] = ()
    """The values of `--ignore`: `COLUMN` or `TABLE.COLUMN`."""
    alias: str = ""
    """The file's stem, which stands for `TABLE` in a flag if there are several event tables."""
    study_fields: Sequence[str] = ()
    """The values of `--study-field`."""
    is_legacy: bool = False
    """See `RawTable.is_legacy`."""

    @property
    def prefix(self) -> str:
        """The `TABLE` that selects only this table in a flag."""
        return self.alias or self.table_type

    def find_headers(self, role: str, headers: Iterable[str]) -> list[str]:
        """Return the one of `headers` that `--column` maps to `role` or, failing that, those with a usual name."""
        headers_by_key = index_headers(headers)
        for name in map(self.columns.get, (f"{self.prefix}.{role}", f"{self.table_type}.{role}", role)):
            if name and normalize_header(name) in headers_by_key:
                return [headers_by_key[normalize_header(name)]]
        mapped_keys = {
            normalize_header(header)
            for name, header in self.columns.items()
            if name.rpartition(".")[0] in ("", self.table_type, self.alias) and not name.endswith("stay_id")
        }
        patterns = (strip_punctuation(role), *USUAL_NAMES[self.table_type].get(role, ()))
        unmapped = [header for key, header in headers_by_key.items() if key not in mapped_keys]
        matches = [header for pattern in patterns for header in unmapped if has_name(header, [pattern])]
        return list(dict.fromkeys(matches)) if role in _REPEATABLE_ROLES else matches[:1]

    def find_field_headers(self, headers: Iterable[str]) -> dict[str, str]:
        """Return the one of `headers` for each of `study_fields` that has one, if this table is the studies."""
        headers_by_key = index_headers(headers) if self.table_type == "studies" else {}
        names_by_key = index_headers(self.study_fields)
        return {name: headers_by_key[key] for key, name in names_by_key.items() if key in headers_by_key}

    def build_table_hint(self) -> TableHint:
        """Return the hint that recognizes this table's header row by its stay or patient id."""
        prefixes = ("", f"{self.table_type}.", f"{self.alias}.")
        headers = [self.columns.get(prefix + role) for prefix in prefixes for role in _ID_ROLES]
        patterns = ["stayid|subjectid", *(re.escape(normalize_header(header)) for header in headers if header)]
        patterns += USUAL_NAMES[self.table_type].get("subject_id", ())
        return TableHint(self.table_type, "|".join(patterns))
