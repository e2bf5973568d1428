"""The names and codes of MIMIC-IV's item ids."""

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from vitimm_core.sources.readers.typed_columns import convert_to_arrow

PLACEHOLDER_VALUE = 999_999


class ItemDictionary:
    """Names events by their `itemid`. Strings are built once for each item instead of once for each row."""

    def __init__(self, labels: dict[int, str | None]) -> None:
        self._labels: dict[int, str | None] = {}
        self._register_items(labels)

    def add_names(self, events: pl.DataFrame) -> pa.Table:
        """Add the dictionary-encoded columns `code` and `variable`. An item without a label is named by its id."""
        table = convert_to_arrow(events.rechunk())
        indices = pc.index_in(table["itemid"], self._item_ids).combine_chunks()
        if indices.null_count:
            self._register_items(dict.fromkeys(table["itemid"].filter(indices.is_null()).unique().to_pylist()))
            return self.add_names(events)
        table = table.append_column("code", pa.DictionaryArray.from_arrays(indices, self._codes))
        return table.append_column("variable", self._variables.take(indices))

    def _register_items(self, labels: dict[int, str | None]) -> None:
        self._labels |= labels
        self._item_ids = pa.array(self._labels.keys(), pa.int32())
        self._codes = pa.array([f"mimic/{item_id}" for item_id in self._labels], pa.string())
        names = [label or str(item_id) for item_id, label in self._labels.items()]
        self._variables = pa.array(names, pa.string()).dictionary_encode()
