"""Parsers of categorical columns: keywords, names with inconsistent spelling, and splits."""

import numpy as np
import pandas as pd
import pyarrow as pa

from vitimm_core.sources.readers.headers import normalize_header
from vitimm_core.sources.readers.raw_table import RawTable

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "heldout", "holdout"), "test"),
}
"""The split for each accepted spelling, keyed by `normalize_header`."""


def parse_keywords(table: RawTable, header: str) -> pd.Categorical:
    """Return a column with a fixed vocabulary, such as `kind`, case-folded and without trailing periods."""
    codes, texts = table.factorize(header)
    return pd.Categorical(texts.str.normalize("NFKC").str.casefold().str.rstrip(".")).take(codes)


def normalize_spelling(table: RawTable, header: str, group_header: str | None = None) -> pd.Categorical:
    """Return the column with texts that differ only in case or spacing replaced by their most frequent spelling.

    With `group_header`, spellings are merged only among the rows that have one spelling of that column.
    All chunks of a table have the same categories.
    """

    def find_spellings() -> pd.Series:
        frames: list[pd.DataFrame] = []
        for chunk in table.iter_chunks():
            counts = pd.concat([*frames, _count_spellings(chunk, header, group_header)[1]])
            frames = [counts.groupby(["group", "text"], as_index=False, sort=False).sum()]
        counts = frames[0].sort_values(["n", "text"], ascending=False)
        spellings = counts.groupby(["group", counts["text"].str.casefold()])["text"].transform("first")
        return pd.Series(pd.Categorical(spellings), pd.MultiIndex.from_frame(counts[["group", "text"]]))

    def replace_spellings() -> pd.Categorical:
        spellings = table.summarize(("spellings", header, group_header), find_spellings)
        pair_codes, pairs = _count_spellings(table, header, group_header)
        indices = spellings.index.get_indexer(pd.MultiIndex.from_frame(pairs[["group", "text"]]))
        return spellings.array.take(indices).take(pair_codes)

    return table.memoize(("spelling", header, group_header), replace_spellings)


def _count_spellings(chunk: RawTable, header: str, group_header: str | None) -> tuple[np.ndarray, pd.DataFrame]:
    """Return each row's index into a frame of the chunk's pairs of `group` and `text`, with their row counts `n`."""

    def count_pairs() -> tuple[np.ndarray, pd.DataFrame]:
        codes, texts = chunk.factorize(header)
        texts = texts.str.normalize("NFC").str.replace("[\\s\u00a0]+", " ", regex=True)
        pair_codes, pairs = codes, np.arange(len(texts))
        if group_header:
            row_groups = normalize_spelling(chunk, group_header).codes.astype(np.int64)
            encoded = pa.array(row_groups * len(texts) + codes).dictionary_encode()
            pair_codes, pairs = encoded.indices.to_numpy(), encoded.dictionary.to_numpy()
        groups, indices = np.divmod(pairs, max(len(texts), 1))
        return pair_codes, pd.DataFrame(
            {"group": groups, "text": texts.array.take(indices), "n": np.bincount(pair_codes)}
        )

    return chunk.memoize(("pairs", header, group_header), count_pairs)


def parse_splits(table: RawTable, header: str) -> np.ndarray:
    """Return `train`, `val` or `test` for each row, or an empty string where the cell is blank."""
    words = parse_keywords(table, header)
    names = [SPLIT_NAMES.get(normalize_header(word), "") for word in words.categories]
    splits = np.array(names, object)[words.codes]
    cause = "is not a split name. Write train, val or test, or leave the cell empty."
    table.raise_for_rows(header, (splits == "") & ~table.compute_blank_mask(header), cause)
    return splits
