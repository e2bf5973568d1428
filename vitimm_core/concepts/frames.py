"""The concept columns of the events of one `Stay` that was built or edited in memory."""

import numpy as np
import pandas as pd
import pyarrow as pa

from vitimm_core.concepts.mapper import CONCEPT_SCHEMA, ConceptMapper, VariableMapping, get_mapper
from vitimm_core.concepts.matching import ConceptAnswers

_STRING_COLUMNS = ("variable", "code", "unit", "kind", "text")


def add_concept_columns(events: pd.DataFrame, answers: ConceptAnswers | None = None) -> pd.DataFrame:
    """Return `events` as `prepare` would map them under `answers`, replacing an earlier mapping."""
    events = _drop_added_rows(events)
    table = get_mapper(answers or ConceptAnswers()).map_events(_convert_to_table(events)).sort_by("row")
    if len(table) > len(events):
        events = events.iloc[table["row"].to_numpy()].reset_index(drop=True)
    mapped = {name: table[name].to_numpy() for name in CONCEPT_SCHEMA.names}
    mapped["original_value"] = table["value"].to_numpy()
    return events.assign(**{name: pd.Series(item, events.index, item.dtype) for name, item in mapped.items()})


def clear_concept_columns(events: pd.DataFrame) -> pd.DataFrame:
    """Return `events` as if no variable had a concept and no text were parsed."""
    events = _drop_added_rows(events)
    values = events["value"]
    columns = {"concept_value": values, "concept_unit": events["unit"], "original_value": values}
    return events.assign(concept=pd.Series("", events.index, object), part=np.int8(0), **columns)


def summarize_mappings(stay_events: list[pd.DataFrame], answers: ConceptAnswers) -> list[VariableMapping]:
    """Return the mappings of the events, as a dataset of these stays would list them."""
    mapper, events = ConceptMapper(answers), pd.concat(stay_events)
    mapper.map_events(_convert_to_table(_drop_added_rows(events)))
    return mapper.list_mappings()


def _convert_to_table(events: pd.DataFrame) -> pa.Table:
    """Return the columns that the mapper reads, and `row`. A missing column is blank."""
    values = pd.to_numeric(events["value"], errors="coerce") if "value" in events else np.full(len(events), np.nan)
    columns = {"row": np.arange(len(events)), "value": np.asarray(values, float)}
    for name in _STRING_COLUMNS:
        cells = events[name].tolist() if name in events else [""] * len(events)
        strings = [cell if isinstance(cell, str) else "" for cell in cells]
        columns[name] = pa.array(strings, pa.string()).dictionary_encode()
    return pa.table(columns)


def _drop_added_rows(events: pd.DataFrame) -> pd.DataFrame:
    has_added_rows = "part" in events and (events["part"] == 2).any()
    return events[events["part"] != 2].reset_index(drop=True) if has_added_rows else events
