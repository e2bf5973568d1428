"""Writing of a source's tables as a prepared dataset, in bounded memory."""

import uuid
from collections import Counter
from collections.abc import Iterator
from itertools import starmap
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vitimm_core.concepts.mapper import ConceptMapper, hash_mapping
from vitimm_core.concepts.matching import ConceptAnswers
from vitimm_core.concepts.values import format_cell
from vitimm_core.data.concurrency import map_in_threads, prefetch_chunks
from vitimm_core.data.dataset import TIMED_LABELS_FILE_NAME, DatasetManifest, get_block_path
from vitimm_core.data.partitioning import (
    StayPartitioner,
    compact_dictionaries,
    compact_dictionary,
    iter_sorted_blocks,
    make_nulls,
)
from vitimm_core.data.reading import IngestOptions
from vitimm_core.data.tables import EVENT_SCHEMA, FIELD_PREFIX, STAY_COLUMNS, STUDY_COLUMNS, Tables
from vitimm_core.errors import UserError

_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_ROWS_PER_LOOKUP = 50
"""Looking up one stay id costs about as much as finding the used ids of this many rows."""


def write_dataset(tables: Tables, source_name: str, directory: Path) -> None:
    """Write `tables` into the empty `directory`. The caller makes that atomic, as `write_directory_atomically` does."""
    stay_ids = tables.stays["stay_id"].astype(str)
    for stay_id in stay_ids[stay_ids.duplicated()]:
        raise UserError(f"Stay '{stay_id}' is listed twice. Give each stay one row.")
    mapper, id_index = ConceptMapper(ConceptAnswers(), source_name), pd.Index(stay_ids, object)
    block_starts, event_count, has_result_times = _write_events(tables, id_index, mapper, directory)
    stays = conform_stays(tables.stays)
    stays.to_parquet(directory / "stays.parquet", index=False)
    conform_studies(tables.studies).to_parquet(directory / "studies.parquet", index=False)
    labels = pd.DataFrame({"stay_id": stay_ids}) if tables.labels is None else tables.labels
    labels.astype({"stay_id": str}).to_parquet(directory / "labels.parquet", index=False)
    if tables.timed_labels is not None:
        conform_timed_labels(tables.timed_labels, stays).to_parquet(directory / TIMED_LABELS_FILE_NAME, index=False)
    shared_fields = {name: value for name, value in vars(tables).items() if name in DatasetManifest.model_fields}
    derived_fields = {
        "id": uuid.uuid4().hex,
        "source": source_name,
        "block_starts": block_starts,
        "event_count": event_count,
        "mappings": mapper.list_mappings(),
        "mapping_hash": hash_mapping(ConceptAnswers()),
        "roots": {name: str(path.resolve()) for name, path in tables.roots.items()},
        "dropped": {reason: int(count) for reason, count in tables.dropped.items() if count},
        "has_patient_ids": "subject_id" in tables.stays,
        "has_end_times": bool(stays["end_hours"].notna().any()),
        "has_result_times": has_result_times if tables.has_result_times is None else tables.has_result_times,
        "ingest_options": IngestOptions(timed_variables=tables.timed_variables),
    }
    DatasetManifest.model_validate(shared_fields | derived_fields).save(directory)


def conform_stays(stays: pd.DataFrame) -> pd.DataFrame:
    """Return `stays` with all of `STAY_COLUMNS` in their stored types, then its facts.

    A missing `subject_id` becomes the `stay_id`.
    """
    fact_names = [name for name in stays.columns if name not in STAY_COLUMNS]
    table = stays.reindex(columns=[*STAY_COLUMNS, *fact_names])
    table["start"] = pd.to_datetime(table["start"])
    string_columns = ["stay_id", "subject_id", "split", "excluded"]
    table[string_columns] = table[string_columns].astype("string").fillna("")
    table["subject_id"] = table["subject_id"].where(table["subject_id"] != "", table["stay_id"])
    return table.astype({"end_hours": float, "outcome_hours": float, "first_measurement_hours": float})


def conform_timed_labels(timed_labels: pd.DataFrame, stays: pd.DataFrame) -> pd.DataFrame:
    """Return `timed_labels` in the order of `stays` and of `hours`. Raise `UserError` for an invalid key."""
    table = timed_labels.astype({"stay_id": "string", "hours": float})
    codes, ids = pd.factorize(table["stay_id"], use_na_sentinel=False)
    rows, hours = pd.Index(stays["stay_id"]).get_indexer(ids)[codes], table["hours"].to_numpy()
    is_invalid, order = (rows < 0) | ~np.isfinite(hours), np.lexsort([hours, rows])
    is_invalid[order[1:]] |= (rows[order[1:]] == rows[order[:-1]]) & (hours[order[1:]] == hours[order[:-1]])
    for stay_id, hours in table.loc[is_invalid, ["stay_id", "hours"]].itertuples(index=False):
        raise UserError(f"The label of stay '{stay_id}' at hour {hours:g} is repeated, or has no stay or no time.")
    return table.iloc[order].reset_index(drop=True)


def conform_studies(studies: pd.DataFrame | None) -> pd.DataFrame:
    """Return `studies`, or an empty table for None, with `STUDY_COLUMNS` in their stored types, then its fields."""
    studies = pd.DataFrame() if studies is None else studies
    table = studies.reindex(columns=list(STUDY_COLUMNS))
    for name in studies.columns.difference(STUDY_COLUMNS, sort=False):
        cells = pd.array(list(map(format_cell, studies[name])), "string")
        table[FIELD_PREFIX + str(name).removeprefix(FIELD_PREFIX)] = cells
    string_columns = ["stay_id", "kind", "root", "path", "text"]
    table[string_columns] = table[string_columns].astype("string").fillna("")
    return table.astype({"hours": float, "known_hours": float, "text_known_hours": float, "view": "string"})


def write_block(events: pa.Table, path: Path) -> None:
    """Write the `events` of one block. LZ4 compresses numbers about as well as a dictionary, in less time."""
    names = [field.name for field in events.schema if pa.types.is_dictionary(field.type)]
    pq.write_table(events, path, use_dictionary=names, compression="lz4", write_statistics=False)


def _write_events(
    tables: Tables, stay_ids: pd.Index, mapper: ConceptMapper, directory: Path
) -> tuple[list[int], int, bool]:
    """Write the events in blocks of whole stays. A reader sorts one block at a time.

    Return the first stay row of each block, the event count, and whether any measurement has `known_hours`.
    """
    (directory / "events").mkdir()
    block_starts: list[int] = []
    event_count, has_result_times = 0, False

    def iter_mapped_blocks() -> Iterator[tuple[pa.Table, Path]]:
        nonlocal event_count, has_result_times
        for start, block in _iter_blocks(tables, stay_ids):
            block_starts.append(start)
            event_count += len(block)
            has_result_times = has_result_times or _has_result_times(block)
            yield mapper.map_events(block), get_block_path(directory, len(block_starts) - 1)

    list(map_in_threads(lambda arguments: write_block(*arguments), iter_mapped_blocks()))
    return block_starts, event_count, has_result_times


def _iter_blocks(tables: Tables, stay_ids: pd.Index) -> Iterator[tuple[int, pa.Table]]:
    chunks = [tables.events] if isinstance(tables.events, pd.DataFrame | pa.Table) else tables.events
    events = filter(len, (_conform_events(chunk, stay_ids, tables.dropped) for chunk in filter(len, chunks)))
    if tables.has_sorted_events:
        return starmap(_merge_parts, iter_sorted_blocks(events))
    partitioner = StayPartitioner(len(stay_ids))
    for table in events:
        partitioner.add_table(table)
    return prefetch_chunks(starmap(_merge_parts, partitioner.iter_blocks()))


def _merge_parts(start: int, parts: list[pa.Table]) -> tuple[int, pa.Table]:
    return start, compact_dictionaries(pa.concat_tables(parts)) if parts else EVENT_SCHEMA.empty_table()


def _has_result_times(events: pa.Table) -> bool:
    kinds = events["kind"].filter(pc.is_finite(events["known_hours"])).unique()
    return not {None, "measurement"}.isdisjoint(kinds.to_pylist())


def _conform_events(chunk: pd.DataFrame | pa.Table, stay_ids: pd.Index, dropped: Counter[str]) -> pa.Table:
    """Return `chunk` in `EVENT_SCHEMA`. Events of a stay that is not in `stay_ids` are counted in `dropped`."""
    table = pa.Table.from_pandas(chunk, preserve_index=False) if isinstance(chunk, pd.DataFrame) else chunk
    if missing_columns := {"stay_id", "variable", "hours"} - set(table.column_names):
        raise UserError(f"The source's events lack the column {', '.join(sorted(missing_columns))}.")
    if table["hours"].null_count:
        raise UserError("The source gave an event with no time (null `hours`), to which the cut-off cannot be applied.")
    encoded_ids = pc.dictionary_encode(table["stay_id"]).combine_chunks()
    if len(encoded_ids.dictionary) * _ROWS_PER_LOOKUP > len(table):
        encoded_ids = compact_dictionary(encoded_ids)
    rows = stay_ids.get_indexer(pd.Index(encoded_ids.dictionary.cast(pa.string()).to_pylist(), object))
    columns = {"stay": pa.array(rows, pa.int32(), mask=rows < 0).take(encoded_ids.indices)}
    for column in list(EVENT_SCHEMA)[1:]:
        values = table[column.name] if column.name in table.column_names else make_nulls(len(table), column.type)
        if pa.types.is_dictionary(column.type) and not pa.types.is_dictionary(values.type):
            values = (values if values.type in _STRING_TYPES else values.cast(pa.string())).dictionary_encode()
        columns[column.name] = values.cast(column.type)
    conformed = pa.table(columns, schema=EVENT_SCHEMA)
    if unlisted_count := conformed["stay"].null_count:
        dropped["events of stays that are not listed"] += unlisted_count
        return conformed.filter(pc.is_valid(conformed["stay"]))
    return conformed
