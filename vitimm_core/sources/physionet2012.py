"""The source for the PhysioNet/CinC Challenge 2012: one `Time,Parameter,Value` file per stay, in `set-a` to `set-c`."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from vitimm_core.data.tables import Tables
from vitimm_core.errors import BadFile, UserError
from vitimm_core.sources.readers.files import read_raw_table
from vitimm_core.sources.readers.headers import normalize_header, strip_punctuation
from vitimm_core.sources.readers.ids import parse_ids
from vitimm_core.sources.readers.numbers import parse_numbers
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.raw_table import RawTable, TableHint
from vitimm_core.sources.readers.record_files import RecordReader
from vitimm_core.sources.request import Request

_HEADER = b"Time,Parameter,Value"
_CATEGORY_TYPE = pa.dictionary(pa.int32(), pa.string())
_COLUMN_TYPES = {"Time": _CATEGORY_TYPE, "Parameter": _CATEGORY_TYPE, "Value": pa.float64()}
_RECORD_NAME_PATTERN, _TIME_PATTERN = re.compile(r"[0-9].*\.txt"), re.compile(r"(\d+):(\d+)(?::.*)?")
_DESCRIPTORS = ["RecordID", "Age", "Gender", "Height", "ICUType"]
_FACT_COLUMNS = {"Age": "age", "Gender": "sex", "Height": "height", "Weight": "weight", "ICUType": "icu_type"}
_SEXES = {0: "female", 1: "male"}
_ICU_TYPES = {1: "coronary care", 2: "cardiac surgery recovery", 3: "medical", 4: "surgical"}
_PLAUSIBLE_RANGES = {"height": (100, 250), "weight": (20, 400)}
_VARIABLES_BY_UNIT = {
    "%": "SaO2",
    "bpm": "HR RespRate",
    "cells/nL": "Platelets WBC",
    "degC": "Temp",
    "g/dL": "Albumin",
    "IU/L": "ALP ALT AST",
    "kg": "Weight",
    "mEq/L": "K Na",
    "mg/dL": "Bilirubin BUN Cholesterol Creatinine Glucose",
    "mL": "Urine",
    "mmHg": "DiasABP MAP NIDiasABP NIMAP NISysABP PaCO2 PaO2 SysABP",
    "mmol/L": "HCO3 Lactate Mg",
    "ug/L": "TroponinI TroponinT",
}
_UNIT_BY_VARIABLE = {name: unit for unit, names in _VARIABLES_BY_UNIT.items() for name in names.split()} | {"HCT": "%"}
_CANONICAL_NAMES = {
    normalize_header(name): name for name in (*_DESCRIPTORS, *_UNIT_BY_VARIABLE, "FiO2", "GCS", "MechVent", "pH")
}
_OUTCOME_COLUMNS = {
    "In-hospital_death": "mortality",
    "Length_of_stay": "length_of_stay",
    "SAPS-I": "saps_i",
    "SOFA": "sofa",
}


def recognise(path: Path) -> bool:
    """Return whether `path` is, or contains, a set directory with records."""
    return any(map(_list_record_names, _list_set_directories(path)))


def files(request: Request) -> list[str | Path]:
    """Return the record files and the outcome files."""
    return [*_list_records(request.path).values(), *_list_outcome_files(request.path)]


def read(request: Request) -> Tables:
    """Read every set under `request.path`, with the outcomes of those sets that have an outcome file."""
    path_by_id = _list_records(request.path)
    if not path_by_id:
        raise UserError(f"{request.path} has no stays. Extract set-a, set-b or set-c into it.")
    for path in (path for stay_id, path in path_by_id.items() if not stay_id.isdigit()):
        raise BadFile(Path(path), "its name is not a RecordID, so it may be a copy of another stay. Remove it.")
    # The challenge excluded stays shorter than 48 hours.
    tables = Tables(
        pd.DataFrame({"stay_id": list(path_by_id)}), horizon=48.0, stays_reach_cutoff=True, has_sorted_events=True
    )

    def iter_events() -> Iterator[pa.Table]:
        facts = np.full((len(path_by_id), len(_FACT_COLUMNS)), np.nan)
        yield from _iter_events(path_by_id, facts, tables.dropped)
        tables.stays = _add_facts(tables.stays, facts, tables.dropped)
        tables.labels = _read_labels(request.path, tables.stays["stay_id"], tables.dropped)
        tables.tasks = {} if tables.labels is None else {"mortality": ["mortality"]}

    tables.events = iter_events()
    return tables


def _list_set_directories(path: Path) -> list[Path]:
    """Return the set directories. Extracting an archive into a directory of its own name gives `set-a/set-a`."""
    directories = [path] if path.match("set-[abc]") else []
    return [*directories, *sorted(path.glob("set-[abc]")), *sorted(path.glob("set-[abc]/set-[abc]"))]


def _list_record_names(directory: Path) -> list[str]:
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208 (many times faster)
    return list(filter(_RECORD_NAME_PATTERN.fullmatch, names))


def _list_records(path: Path) -> dict[str, str]:
    """Return each record's path by its id, sorted by file name."""
    prefixes = {item: f"{item}{os.sep}" for item in _list_set_directories(path)}
    paths = {name: prefix + name for directory, prefix in prefixes.items() for name in _list_record_names(directory)}
    return {name.removesuffix(".txt"): paths[name] for name in sorted(paths)}


def _list_outcome_files(path: Path) -> list[Path]:
    """Return each set's outcome file, which is in the set's directory or above it."""
    paths = set()
    for directory in _list_set_directories(path):
        parents = (directory, *directory.parents[: 2 if directory.parent.name == directory.name else 1])
        paths |= {file for parent in parents for file in parent.glob(f"[Oo]utcomes-{directory.name[-1]}.txt")}
    return sorted(paths)


def _iter_events(path_by_id: dict[str, str], facts: np.ndarray, dropped: Counter[str]) -> Iterator[pa.Table]:
    """Yield the measurements, and fill `facts` (stays, `_FACT_COLUMNS`) with each stay's first values at hour 0."""
    ids, paths = pa.array(list(path_by_id), pa.string()), list(path_by_id.values())
    for rows, stays in RecordReader(_HEADER, _parse_text, _convert_record).iter_batches(paths):
        times, parameters, cells = (column.combine_chunks() for column in rows.columns)
        hours = np.array(list(map(_parse_time, times.dictionary.to_pylist())), float).take(times.indices.to_numpy())
        names = [_CANONICAL_NAMES.get(normalize_header(name), name) for name in parameters.dictionary.to_pylist()]
        codes, values = parameters.indices.to_numpy(), cells.to_numpy(zero_copy_only=False)
        is_named, is_unparsed = np.array(list(map(bool, names)), bool).take(codes), np.isnan(hours)
        for index in np.flatnonzero(is_unparsed | cells.is_null().to_numpy(zero_copy_only=False)):
            time, name, value = (column[index].as_py() for column in (times, parameters, cells))
            if time.strip() or name or value is not None:
                line = f"{time},{name},{'' if value is None else f'{value:g}'}".rstrip(",")
                cause = f"the line '{line}' is not HH:MM, a parameter and a number. Download it again."
                raise BadFile(Path(paths[stays[index]]), cause)
        is_valid = is_named & (values != -1)
        dropped["rows with no parameter name"] += np.count_nonzero(~is_named & ~is_unparsed)
        dropped["values marked as missing (-1)"] += np.count_nonzero(is_named & ~is_valid)
        admission_rows = np.flatnonzero(is_valid & (hours == 0))
        for column, name in enumerate(_FACT_COLUMNS):
            fact_rows = admission_rows[np.isin(names, name)[codes[admission_rows]]]
            fact_stays, first_indices = np.unique(stays[fact_rows], return_index=True)
            facts[fact_stays, column] = values[fact_rows[first_indices]]
        keep_mask = is_valid & ~np.isin(names, _DESCRIPTORS).take(codes)
        labels = {"variable": names, "unit": list(map(_UNIT_BY_VARIABLE.get, names))}
        codes, stay_ids = codes[keep_mask], pa.DictionaryArray.from_arrays(stays[keep_mask], ids, safe=False)
        columns = {key: pa.array(item, pa.string()).dictionary_encode().take(codes) for key, item in labels.items()}
        yield pa.table(columns | {"stay_id": stay_ids, "hours": hours[keep_mask], "value": values[keep_mask]})


def _parse_text(text: bytes) -> pa.Table | None:
    try:
        return csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(use_threads=False, block_size=min(len(text), 2**30)),
            csv.ParseOptions(quote_char=False, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=_COLUMN_TYPES, null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None


@lru_cache(maxsize=4096)
def _parse_time(text: str) -> float:
    """Return HH:MM in hours, or NaN."""
    match = _TIME_PATTERN.fullmatch(text.strip())
    # A quotient can differ from this product in the last bit, which would change the stays' fingerprints.
    return int(match[1]) + int(match[2]) * (1 / 60) if match else math.nan


def _convert_record(record: Path) -> bytes:
    """Return the data lines of `record`, which was re-saved in another CSV dialect, in the published format."""
    table, (time, name, value) = _read_table(record, "Time", "Parameter", "Value")
    columns = {"time": table.get_text(time), "name": table.get_text(name), "value": _parse_floats(table, value)}
    return pd.DataFrame(columns).to_csv(header=False, index=False, lineterminator="\n").encode()


def _read_table(path: Path, *names: str) -> tuple[RawTable, list[str]]:
    """Return the table in `path`, and its header for each of `names`."""
    table = read_raw_table(path, TableHint("physionet2012", normalize_header(names[0])), ReaderOptions())
    header_by_key = {strip_punctuation(header): header for header in reversed(table.frame.columns)}
    if not all(strip_punctuation(name) in header_by_key for name in names):
        raise BadFile(path, f"it does not have the columns {', '.join(names)}. Download it again.")
    return table, [header_by_key[strip_punctuation(name)] for name in names]


def _parse_floats(table: RawTable, header: str) -> np.ndarray:
    numbers = parse_numbers(table, header)
    is_invalid = np.isnan(numbers) & ~table.compute_blank_mask(header)
    table.raise_for_rows(header, is_invalid, "is not a number. Download the file again.")
    return numbers


def _add_facts(stays: pd.DataFrame, facts: np.ndarray, dropped: Counter[str]) -> pd.DataFrame:
    stays = stays.assign(**dict(zip(_FACT_COLUMNS.values(), facts.T, strict=True)))
    stays["sex"], stays["icu_type"] = stays["sex"].map(_SEXES), stays["icu_type"].map(_ICU_TYPES)
    for name, (low, high) in _PLAUSIBLE_RANGES.items():
        is_implausible = (stays[name] < low) | (stays[name] > high)
        dropped[f"implausible {name}s at admission"] = int(is_implausible.sum())
        stays[name] = stays[name].mask(is_implausible)
    return stays


def _read_labels(path: Path, ids: pd.Series, dropped: Counter[str]) -> pd.DataFrame | None:
    files = _list_outcome_files(path)
    if not files:
        return None
    labels = pd.concat(map(_read_outcomes, files), ignore_index=True).drop_duplicates()
    if len(duplicate_ids := labels["stay_id"][labels["stay_id"].duplicated()]):
        raise UserError(f"Stay {duplicate_ids.iloc[0]} has two outcomes in {', '.join(map(str, files))}. Keep one.")
    has_record = pd.Index(ids).get_indexer(labels["stay_id"]) >= 0
    dropped["outcomes of stays that have no record"] = int((~has_record).sum())
    return labels[has_record]


def _read_outcomes(path: Path) -> pd.DataFrame:
    table, (id_header, *headers) = _read_table(path, "RecordID", *_OUTCOME_COLUMNS)
    header_by_name = dict(zip(_OUTCOME_COLUMNS.values(), headers, strict=True))
    outcomes = pd.DataFrame({name: _parse_floats(table, header) for name, header in header_by_name.items()})
    outcomes = outcomes.where(outcomes >= 0)
    outcomes.insert(0, "stay_id", np.asarray(parse_ids(table, id_header), object))
    return outcomes
