"""Groups a table's doses by stay, to remove duplicates and to check that their values are amounts."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from vitimm_core.concepts.units import is_blank_unit, is_rate_unit
from vitimm_core.data.partitioning import StayPartitioner
from vitimm_core.data.reading import DOSES_ARE_TOTALS
from vitimm_core.data.tables import EVENT_SCHEMA
from vitimm_core.errors import format_names
from vitimm_core.sources.readers.headers import has_name
from vitimm_core.sources.readers.statuses import classify_status
from vitimm_core.sources.tables.doses import EXCLUDED_STATUSES
from vitimm_core.sources.tables.user_table import UserTable

_ORDER_ID_PATTERNS = (
    "(?:med|medication|drug|link)?(?:order|dose|admin|administration|e?mar|prescription|rx|pharmacy|poe|auftrags?"
    "|verordnungs?)(?:med|medication|drug|item)?(?:id|key|no|nr|num|number|nummer)",
)
_EVENT_COLUMNS = ("variable", "hours", "known_hours", "end_hours", "value", "unit", "text")
_MIN_INTERVAL_COUNT = 20
_MAX_INTERVAL_COUNT = 10_000
"""How many intervals of one drug and unit, from the first stays, are evidence of what their values mean."""
_MAX_INFUSION_HOURS = 24


class DoseBuffer:
    """Holds the doses of all chunks of `table`, on disk if they are many. A duplicate may be in any chunk."""

    def __init__(self, table: UserTable, stay_dtype: pd.CategoricalDtype, cutoff_hours: float | None) -> None:
        """`cutoff_hours` is the only cut-off at which the doses are used, or None if they serve any."""
        self._table, self._stay_dtype, self._cutoff_hours = table, stay_dtype, cutoff_hours
        self._id_headers = [name for name in table.list_unmapped_headers() if has_name(name, _ORDER_ID_PATTERNS)]
        self._partitioner = StayPartitioner(len(stay_dtype.categories))
        self._intervals: dict[tuple[str, str], list[pd.DataFrame]] = defaultdict(list)

    def extract_doses(
        self, chunk: UserTable, rows: np.ndarray, events: pd.DataFrame, is_date: np.ndarray
    ) -> pd.DataFrame:
        """Store the doses of `events`, except those whose value is a word such as `Held`. Return the other events.

        `rows` has each event's row index in `chunk`, and `is_date` whether its time is only a date.
        """
        if not (is_dose := (events["kind"] == "medication").to_numpy()).any():
            return events
        mask = is_dose
        if "text" in events:
            texts = events["text"][is_dose].dropna().unique()
            words = [text for text in texts if classify_status(text) in EXCLUDED_STATUSES]
            mask = is_dose & ~events["text"].isin(words).to_numpy()
        chunk.dropped["doses whose value is a status such as 'Held'"] += int(is_dose.sum() - mask.sum())
        doses = events[mask]
        columns = {"stay": doses["stay_id"].cat.codes.to_numpy(np.int32), "is_date": is_date[mask]}
        for name in _EVENT_COLUMNS:
            dtype = EVENT_SCHEMA.field(name).type
            columns[name] = pa.array(doses[name]).cast(dtype) if name in doses else pa.nulls(len(doses), dtype)
        columns |= {f"id {header}": chunk.hash_cells(header)[rows[mask]] for header in self._id_headers}
        self._partitioner.add_table(pa.table(columns))
        return events[~is_dose]

    def iter_distinct_doses(self) -> Iterator[pd.DataFrame]:
        """Yield the stored doses without duplicates, as chunks of `Tables.events`. Then add any question about them.

        Equal doses are distinct if their order ids differ or, without such ids, if they have only a date: a drug can
        be given twice in a day, but not twice at one instant.
        """
        for parts in (parts for _, parts in self._partitioner.iter_blocks() if parts):
            doses = pa.concat_tables(parts).to_pandas(use_threads=False)
            is_date = doses.pop("is_date").to_numpy()
            is_duplicate = doses.duplicated().to_numpy() & (bool(self._id_headers) | ~is_date)
            self._table.dropped["duplicate doses"] += int(is_duplicate.sum())
            doses = doses.loc[~is_duplicate, ["stay", *_EVENT_COLUMNS]]
            self._collect_intervals(doses)
            stay_ids = pd.Categorical.from_codes(doses.pop("stay"), dtype=self._stay_dtype)
            yield doses.assign(
                stay_id=stay_ids, kind=pd.Categorical.from_codes(np.zeros(len(doses), int), ["medication"])
            )
        self._add_amount_question()

    def _collect_intervals(self, doses: pd.DataFrame) -> None:
        doses = doses[doses["end_hours"].notna() & doses["value"].notna()].sort_values("stay", kind="stable")
        units = doses["unit"].astype(object).fillna("")
        for key, group in doses[["hours", "end_hours", "value"]].groupby([doses["variable"], units], observed=True):
            if (free_count := _MAX_INTERVAL_COUNT - sum(map(len, self._intervals[key]))) > 0:
                self._intervals[key].append(group.head(free_count).copy())

    def _add_amount_question(self) -> None:
        """Add a question if the values of doses that span the cut-off may be rates, or single doses of an order.

        The cut-off prorates a value as the total of its interval, which for those would reveal the interval's end.
        """
        table = self._table
        names = [
            name
            for (name, unit), groups in sorted(self._intervals.items())
            if _may_not_be_totals(pd.concat(groups, ignore_index=True), unit, self._cutoff_hours)
        ]
        if names and (header := table.find_nonempty_header("end") or table.find_nonempty_header("duration")):
            cause = (
                f"{table.format_column(header)} ends doses whose values do not grow with their duration, so they may "
                f"be rates or single doses: {format_names(names, 5)}. Prorated at the cut-off, they would reveal "
                "that end."
            )
            can_be_known = header == table.find_header("end") and not table.find_nonempty_header("known")
            answers = [table.format_mapping("known", header)] if can_be_known else []
            answers += [table.format_ignore(header), f"--assume {DOSES_ARE_TOTALS}"]
            table.add_question(cause, *answers, topic="statistics")


def _may_not_be_totals(doses: pd.DataFrame, unit: str, cutoff_hours: float | None) -> bool:
    """`doses` are the intervals of one drug in `unit`. A known unit of rate is never prorated."""
    durations = (doses["end_hours"] - doses["hours"]).round(2)
    is_running = np.full(len(doses), True)
    if cutoff_hours is not None:
        is_running = (doses["hours"] <= cutoff_hours) & (doses["end_hours"] > cutoff_hours)
    if len(doses) < _MIN_INTERVAL_COUNT or is_rate_unit(unit) or durations[is_running].nunique() < 2:
        return False
    # A bag of a fixed size has a varying duration too, but a short one.
    has_amount_unit = not is_blank_unit(unit) and not re.search(r"(?i)/(?! ?(kg|m2|m²)$)", unit)
    if has_amount_unit and durations.quantile(0.75) <= _MAX_INFUSION_HOURS:
        return False
    return doses["value"].nunique() == 1 or doses["value"].rank().corr(durations.rank()) < 0.2
