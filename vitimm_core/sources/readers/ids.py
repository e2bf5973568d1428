"""Parsing of id columns, and lookup of their values among known ids."""

import numpy as np
import pandas as pd

from vitimm_core.sources.readers.raw_table import RawTable, match_cells, match_texts

_BLANK_ID = r"(?i:|na|n/a|#n/a|nan|null|none|-|\?)"
_ROUNDED_ID = r"[0-9](?:[.,][0-9]+)?[eE]\+[0-9]+"


def parse_ids(table: RawTable, header: str, required: bool = True) -> pd.Categorical:
    """Return a column's ids as strings, so that 007 differs from 7. The `.0` of a whole float is removed.

    A blank cell is an error if `required`, and otherwise an empty string.
    """
    if required:
        cause = "is not a valid id. Fill it in, or remove the row."
        table.check_rows(header, lambda chunk: match_cells(chunk, header, _BLANK_ID), cause)
    cause = "is a long id that has been rounded as a number. Export the column again, as text."
    table.check_rows(header, lambda chunk: match_cells(chunk, header, _ROUNDED_ID), cause)
    codes, texts = table.factorize(header)
    is_blank = match_texts(texts, _BLANK_ID)
    texts = texts.str.replace(r"^([0-9]+)[.,](?:00?|0{4,})$", r"\1", regex=True)
    return pd.Categorical(texts.mask(is_blank, "").str.normalize("NFC")).take(codes)


def find_id_indices(ids: pd.Categorical, known_ids: pd.Index) -> np.ndarray:
    """Return the index of each of `ids` in the unique `known_ids`, or -1.

    Case is ignored, unless two known ids differ only in case.
    """
    indices = known_ids.get_indexer(ids.categories)
    if (indices < 0).any() and (folded_ids := known_ids.str.casefold()).is_unique:
        indices = folded_ids.get_indexer(ids.categories.str.casefold())
    return indices[ids.codes]


def match_ids(table: RawTable, header: str, known_ids: pd.Index, row_noun: str) -> np.ndarray:
    """Return the index in `known_ids` of each row's id, or -1. Raise `UserError` if no row matches.

    Unmatched rows are counted in `table.dropped`, under the plural `row_noun`, such as `events`.
    """
    indices = find_id_indices(parse_ids(table, header), known_ids)

    def has_any_match() -> bool:
        return any((find_id_indices(parse_ids(chunk, header), known_ids) >= 0).any() for chunk in table.iter_chunks())

    if len(indices) and (indices < 0).all() and not table.summarize(("match", header, *known_ids[:3]), has_any_match):
        cause = (
            f"matches none of the data's ids ({', '.join(known_ids[:3])}, ...), nor does any other row. "
            "Ids are compared as text, so check for lost leading zeros; --column selects another id column."
        )
        table.check_rows(header, lambda chunk: np.ones(chunk.row_count, bool), cause)
    table.dropped[f"{row_noun} of stays that are not listed"] += int((indices < 0).sum())
    return indices
