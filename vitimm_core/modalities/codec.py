"""Serializes values as a JSON header followed by raw array data, so that the cache is memory-mapped, never unpickled.

The bytes of an encoded image are hashed into `started.json`, so changing the format would block `--resume`.
"""

import dataclasses
import json
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from vitimm_core.chart import Chart, Panel, Series
from vitimm_core.stay import Study

_DATACLASSES: dict[str, type] = {cls.__name__: cls for cls in (Chart, Panel, Series, Study)}
_ALIGNMENT = 8
_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
_HEADER_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_HEADER_DECODER = json.JSONDecoder()


class UnsupportedValueError(Exception):
    """The value contains an object that would not survive a round trip unchanged."""


def encode_value(value: Any) -> bytes:
    """Return the header's length, the header and the array data of `value`, or raise `UnsupportedValueError`."""
    array_data = bytearray()
    header = _HEADER_ENCODER.encode(_encode_node(value, array_data)).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    return len(header).to_bytes(_ALIGNMENT, "little") + header + array_data


def decode_value(buffer: memoryview) -> Any:
    """Invert `encode_value`. Arrays are views of `buffer`, not copies."""
    header_end = _ALIGNMENT + int.from_bytes(buffer[:_ALIGNMENT], "little")
    header, _ = _HEADER_DECODER.raw_decode(str(buffer[_ALIGNMENT:header_end], "ascii"))
    return _decode_node(header, buffer[header_end:])


def _encode_node(value: Any, array_data: bytearray) -> Any:
    """Return a JSON scalar as it is, and any other value as [tag, *children]. Arrays are appended to `array_data`."""
    cls = type(value)
    if cls in _SCALAR_TYPES:
        return value
    if cls is np.ndarray and value.dtype.kind in "biufcUSmM":
        offset = len(array_data)
        array_data += value.tobytes() + bytes(-value.nbytes % _ALIGNMENT)
        return ["array", value.dtype.str, value.shape, offset]
    if isinstance(value, np.generic):
        return ["scalar", _encode_node(np.asarray(value), array_data)]
    if cls is np.ndarray and value.dtype == object and value.ndim == 1:
        children = value.tolist()
    elif cls is list and set(map(type, value)) == {tuple} and _SCALAR_TYPES.issuperset(map(type, chain(*value))):
        return ["rows", *value]
    elif cls in (list, tuple):
        children = value
    elif cls is dict:
        children = [child for item in value.items() for child in item]
    elif isinstance(value, Path):
        return ["path", str(value)]
    elif isinstance(value, Image.Image) and _is_lossless_as_array(value):
        return ["image", _encode_node(np.asarray(value), array_data)]
    elif cls in _DATACLASSES.values():
        children = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif cls in (pd.Series, pd.DataFrame) and value.attrs:
        raise UnsupportedValueError("attrs")
    elif cls is pd.Series:
        children = [*_split_column(value), *_split_column(value.index)]
        return ["column", *(_encode_node(child, array_data) for child in children)]
    elif cls is pd.DataFrame and value.columns.is_unique and value.columns.nlevels == 1:
        children = [_split_column(value.index), value.columns.name, *(_split_column(col) for _, col in value.items())]
    else:
        raise UnsupportedValueError(cls.__name__)
    return [cls.__name__] + [
        child if type(child) in _SCALAR_TYPES else _encode_node(child, array_data) for child in children
    ]


def _is_lossless_as_array(image: Image.Image) -> bool:
    """An array cannot hold a palette, a transparent colour, an EXIF orientation or further frames."""
    has_extras = image.info.keys() & {"transparency", "exif"} or getattr(image, "is_animated", False)
    return not has_extras and image.mode in ("L", "RGB", "RGBA", "I;16", "F")


def _split_column(column: pd.Series | pd.Index) -> tuple[Any, ...]:
    """Return (values, dtype, name)."""
    if isinstance(column, pd.MultiIndex) or not (isinstance(column.dtype, np.dtype) or column.dtype == "str"):
        raise UnsupportedValueError(str(column.dtype))
    return column.to_numpy(), str(column.dtype), column.name


def _decode_node(node: Any, array_data: memoryview) -> Any:
    if not isinstance(node, list):
        return node
    tag, *fields = node
    if tag == "array":
        dtype, shape, offset = fields
        return np.ndarray(shape, dtype, array_data, offset)
    if tag == "rows":  # a list of tuples of scalars
        return list(map(tuple, fields))
    children = [_decode_node(child, array_data) if type(child) is list else child for child in fields]
    match tag:
        case "list":
            return children
        case "tuple":
            return tuple(children)
        case "dict":
            return dict(zip(children[::2], children[1::2], strict=True))
        case "ndarray":
            return np.fromiter(children, object, len(children))
        case "scalar":
            return children[0][()]
        case "path":
            return Path(children[0])
        case "image":
            return Image.fromarray(children[0])
        case "column":
            values, dtype, name, *index_fields = children
            return pd.Series(values, _build_index(*index_fields), dtype, name)
        case "DataFrame":
            index_fields, columns_name, *columns = children
            index = _build_index(*index_fields)
            frame = pd.DataFrame({name: pd.Series(values, index, dtype) for values, dtype, name in columns}, index)
            frame.columns.name = columns_name
            return frame
    return _DATACLASSES[tag](*children)


def _build_index(values: np.ndarray, dtype: str, name: Any) -> pd.Index:
    return pd.Index(values, dtype=dtype, name=name)
