"""Looks up the names and codes of OMOP concepts, without holding the vocabulary's millions of rows in memory."""

from pathlib import Path

import polars as pl

from vitimm_core.errors import UserError
from vitimm_core.sources.omop.database import Database
from vitimm_core.sources.readers.table_search import list_all_files
from vitimm_core.sources.readers.typed_columns import Columns, iter_column_chunks
from vitimm_core.storage.files import is_directory, is_file

_COLUMNS: Columns = {"concept_id": "id", "concept_name": "text", "vocabulary_id": "text", "concept_code": "text"}
_SYSTEMS = {"LOINC": "loinc", "RxNorm": "rxnorm", "SNOMED": "snomed", "UCUM": "ucum"}


def list_concept_files(directory: Path, concept_table: Path | None) -> list[Path]:
    """Return the files of the table `concept` in `directory`, and those of `--concept-table`."""
    paths = list_all_files(directory, ["concept"])
    if concept_table is None:
        return paths
    extra_paths = list_all_files(concept_table, ["concept"]) if is_directory(concept_table) else [concept_table]
    if not extra_paths or not is_file(extra_paths[0]):
        raise UserError(f"--concept-table {concept_table} is not a file, or a directory with the table CONCEPT.")
    return list(dict.fromkeys([*paths, *extra_paths]))


class ConceptTable:
    """The table `concept`, spooled to Parquet files in `spool_directory`. It is empty if the database has none."""

    def __init__(self, database: Database, spool_directory: Path) -> None:
        paths = list_concept_files(database.directory, database.options.concept_table)
        database.dropped["table concept, which was not found (--concept-table)"] = int(not paths)
        self._spool_paths: list[Path] = []
        self._rows = pl.DataFrame(schema=dict.fromkeys(("concept_id", "name", "code"), pl.String))
        code = pl.col("vocabulary_id").replace_strict(_SYSTEMS, default=None) + "/" + pl.col("concept_code")
        for index, chunk in enumerate(iter_column_chunks(paths, _COLUMNS, database.options, database.dropped)):
            self._spool_paths.append(spool_directory / f"concept-{index}.parquet")
            rows = chunk.filter(pl.col("concept_id") != "0").select("concept_id", name="concept_name", code=code)
            rows.write_parquet(self._spool_paths[-1])

    def find_concepts(self, concept_ids: pl.Series) -> pl.DataFrame:
        """Return the `name` and `code` (`SYSTEM/CODE`) of each of `concept_ids`. They are null if unknown."""
        keys = concept_ids.alias("concept_id").to_frame()
        new_keys = keys.drop_nulls().unique().join(self._rows, "concept_id", "anti")
        if len(new_keys) and self._spool_paths:
            is_new = pl.col("concept_id").is_in(new_keys.to_series().to_list())
            matches = pl.scan_parquet(self._spool_paths).filter(is_new).collect(engine="streaming").unique("concept_id")
            self._rows = pl.concat([self._rows, new_keys.join(matches, "concept_id", "left")])
        return keys.join(self._rows, "concept_id", "left", maintain_order="left")
