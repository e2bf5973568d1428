"""The source for the PhysioNet/CinC Challenge 2019: one `.psv` file for each stay, with a row for each hour."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from vitimm_core.data.tables import Tables
from vitimm_core.data.utility import Utility
from vitimm_core.errors import BadFile, UserError
from vitimm_core.sources.readers.files import read_raw_table
from vitimm_core.sources.readers.headers import normalize_header
from vitimm_core.sources.readers.numbers import parse_numbers
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.raw_table import TableHint
from vitimm_core.sources.readers.record_files import RecordReader
from vitimm_core.sources.request import Request

if TYPE_CHECKING:
    import polars as pl

# In the files' order. The files state no units: these are from the challenge's description.
_UNIT_BY_VARIABLE = {
    **{"HR": "bpm", "O2Sat": "%", "Temp": "degC", "SBP": "mmHg", "MAP": "mmHg", "DBP": "mmHg", "Resp": "/min"},
    **{"EtCO2": "mmHg", "BaseExcess": "mmol/L", "HCO3": "mmol/L", "FiO2": "", "pH": "", "PaCO2": "mmHg", "SaO2": "%"},
    **{"AST": "IU/L", "BUN": "mg/dL", "Alkalinephos": "IU/L", "Calcium": "mg/dL", "Chloride": "mmol/L"},
    **{"Creatinine": "mg/dL", "Bilirubin_direct": "mg/dL", "Glucose": "mg/dL", "Lactate": "mmol/L"},
    **{"Magnesium": "mg/dL", "Phosphate": "mg/dL", "Potassium": "mmol/L", "Bilirubin_total": "mg/dL"},
    **{"TroponinI": "ng/mL", "Hct": "%", "Hgb": "g/dL", "PTT": "s", "WBC": "K/uL", "Fibrinogen": "mg/dL"},
    "Platelets": "K/uL",
}
_LABEL = "SepsisLabel"
_STAY_COLUMNS = ["Age", "Gender", "Unit1", "Unit2", "HospAdmTime", "ICULOS", _LABEL]
_COLUMNS = [*_UNIT_BY_VARIABLE, *_STAY_COLUMNS]
_HEADER = "|".join(_COLUMNS).encode()
_UTILITY = Utility(early_hours=-12, optimal_hours=-6, late_hours=3, false_alarm_cost=0.05, miss_cost=2)
_DIRECTORY_PATTERNS = ("training*/", "training*/training*/")


def recognise(path: Path) -> bool:
    """Return whether `path` is, or contains, a directory of the challenge's records."""
    record = next((directory / name for directory, name in _iter_records(path)), None)
    return record is not None and b"iculos" in record.read_bytes()[:4096].replace(b"\0", b"").lower()


def files(request: Request) -> list[str]:
    """Return the records."""
    return [f"{directory}{os.sep}{name}" for directory, name in _iter_records(request.path)]


def read(request: Request) -> Tables:
    """Return a stay for each record, and a timed label `sepsis` for each of its rows, at the hour `ICULOS`."""
    import polars as pl

    records = sorted(_iter_records(request.path), key=lambda record: record[1])
    if not records:
        raise UserError(f"{request.path} has no .psv records. Extract training_setA or training_setB into it.")
    paths = [f"{directory}{os.sep}{name}" for directory, name in records]
    stay_ids = pd.Series([name[: -len(".psv")] for _, name in records])
    labels = pd.DataFrame({"stay_id": stay_ids, "hospital": [directory.name for directory, _ in records]})
    tables = Tables(labels[["stay_id"]], labels=labels, has_sorted_events=True)

    def iter_events() -> Iterator[pa.Table]:
        batches, id_array = [], pa.array(stay_ids, pa.string())
        for rows, stays in RecordReader(_HEADER, _parse_text, _convert_record).iter_batches(paths):
            rows = rows.with_columns(stay=stays)
            yield _build_events(rows, id_array)
            batches.append(_select_stay_columns(rows, paths))
        rows = pl.concat(batches)
        tables.dropped["records with no rows"] = len(paths) - rows["stay"].n_unique()
        tables.stays = _build_stay_table(rows, stay_ids)
        label_ids = stay_ids.array.take(rows["stay"].to_numpy())
        tables.timed_labels = pd.DataFrame({"stay_id": label_ids, "hours": rows["ICULOS"].to_numpy()})
        if rows[_LABEL].count():
            tables.timed_labels["sepsis"] = rows[_LABEL].to_numpy()
            tables.tasks, tables.utilities = {"sepsis": ["sepsis"]}, {"sepsis": _UTILITY}

    tables.events = iter_events()
    return tables


def _iter_records(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield the directory and the name of each record."""
    directories = (item for pattern in _DIRECTORY_PATTERNS for item in path.glob(pattern, case_sensitive=False))
    for directory in (path, *directories):
        names = os.listdir(directory)  # noqa: PTH208 (many times faster)
        yield from ((directory, name) for name in names if name.lower().endswith(".psv"))


def _parse_text(text: bytes) -> pl.DataFrame | None:
    import polars as pl

    try:
        return pl.read_csv(text, separator="|", schema=dict.fromkeys(_COLUMNS, pl.Float64), quote_char=None)
    except pl.exceptions.ComputeError:
        return None


def _select_stay_columns(rows: pl.DataFrame, paths: list[str]) -> pl.DataFrame:
    """Return `stay` and `_STAY_COLUMNS` of the `rows` that are not blank, sorted by stay and `ICULOS`."""
    import polars as pl

    if rows["ICULOS"].is_finite().sum() < len(rows):
        rows = rows.filter(pl.any_horizontal(pl.col(_COLUMNS).is_not_nan()))
    rows = rows.select("stay", pl.col(_STAY_COLUMNS).fill_nan(None)).sort("stay", "ICULOS")
    is_repeated = (pl.col("stay").diff() == 0) & (pl.col("ICULOS").diff() == 0)
    for index in rows.filter(pl.col("ICULOS").is_null() | is_repeated)["stay"]:
        raise BadFile(Path(paths[index]), "a row's ICULOS is missing or repeated. Download it again.")
    return rows


def _convert_record(record: Path) -> bytes:
    """Return the data lines of `record`, which has no label or is in another CSV dialect, under `_HEADER`."""
    table = read_raw_table(record, TableHint("physionet2019", normalize_header("ICULOS")), ReaderOptions())
    header_by_key, columns = {normalize_header(header): header for header in table.frame.columns}, {}
    for name in _COLUMNS:
        if (header := header_by_key.get(normalize_header(name))) is not None:
            columns[name] = numbers = parse_numbers(table, header)
            is_invalid = np.isnan(numbers) & ~table.compute_blank_mask(header)
            table.raise_for_rows(header, is_invalid, "is not a number. Download the file again.")
        elif name != _LABEL:
            raise BadFile(record, f"it does not have the column {name}. Download it again.")
    frame = pd.DataFrame(columns).reindex(columns=_COLUMNS)
    return frame.to_csv(sep="|", header=False, index=False, lineterminator="\n").encode()


def _build_stay_table(rows: pl.DataFrame, stay_ids: pd.Series) -> pd.DataFrame:
    """The facts are those of each record's first row. `rows` are sorted by stay and `ICULOS`."""
    import polars as pl

    unit = pl.when(pl.col("Unit1") == 1).then(pl.lit("medical")).when(pl.col("Unit2") == 1).then(pl.lit("surgical"))
    facts = {
        "age": pl.col("Age"),
        "sex": pl.col("Gender").replace_strict({0.0: "female", 1.0: "male"}, default=None),
        "icu_type": unit,
        "hours_in_hospital_before": 0 - pl.col("HospAdmTime"),
    }
    stays = rows.with_columns(end_hours=pl.col("ICULOS").max().over("stay")).filter(pl.col("stay").is_first_distinct())
    stays = stays.select("stay", "end_hours", **facts)
    table = stays.to_pandas().set_index("stay").reindex(range(len(stay_ids))).reset_index(drop=True)
    return table.assign(stay_id=stay_ids)


def _build_events(rows: pl.DataFrame, stay_ids: pa.Array) -> pa.Table:
    """Return an event for each value of `rows`, sorted by stay and then by variable."""
    cells, stays = rows.select(*_UNIT_BY_VARIABLE).to_numpy(order="fortran").T, rows["stay"].to_numpy()
    indices = np.flatnonzero(~np.isnan(cells))
    # NumPy uses a radix sort for 16-bit keys, which suffice for the stays of one batch.
    sort_keys = np.tile((stays - stays[:1]).astype(np.uint16), len(cells)).take(indices)
    indices = indices.take(np.argsort(sort_keys, kind="stable"))
    codes, row_indices = np.divmod(indices.astype(np.int32), len(rows))
    return pa.table(
        {
            "stay_id": pa.DictionaryArray.from_arrays(stays.take(row_indices), stay_ids, safe=False),
            "hours": rows["ICULOS"].to_numpy().take(row_indices),
            "value": cells.take(indices),
            "variable": pa.DictionaryArray.from_arrays(codes, list(_UNIT_BY_VARIABLE)),
            "unit": pa.array(_UNIT_BY_VARIABLE.values()).dictionary_encode().take(codes),
        }
    )
