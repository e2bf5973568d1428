"""Validates and converts what `render`, `describe` and `encode_features` return: one item, a list, or None."""

from typing import Any, NamedTuple

import numpy as np

from vitimm_core.chart import Chart
from vitimm_core.errors import UserError
from vitimm_core.limits import LIMITS, check_limit
from vitimm_core.rendering.images import convert_to_pixels, is_figure

TEXT_SEPARATOR = "\n\n"
"""Separates the texts of a list."""


class HookItems[Item](NamedTuple):
    items: list[Item]
    """Oldest first, and empty if the stay has none."""
    is_list: bool
    """Whether the hook returned a list, as opposed to one item."""
    has_figures: bool = False
    """Whether any item was rasterized from a matplotlib figure."""


def convert_images(output: Any, shape: tuple[int, int]) -> HookItems[Chart | np.ndarray]:
    """Return the charts of `output`, or its images as pixels of `shape` (height, width)."""
    is_list = isinstance(output, list | tuple)
    items = _list_items(output if is_list else [output], "images")
    if len({isinstance(item, Chart) for item in items}) > 1:
        raise UserError("its list holds both charts and images. Return one type, or use two modalities.")
    images = [
        Chart.from_packed(item.pack()) if isinstance(item, Chart) else convert_to_pixels(item, shape) for item in items
    ]
    return HookItems(images, is_list, any(map(is_figure, items)))


def convert_texts(output: Any) -> str:
    """Return the texts of `output`, stripped and joined by `TEXT_SEPARATOR`."""
    texts = [text for text in (output if isinstance(output, list | tuple) else [output]) if text is not None]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"it returned a {type(text).__name__}, not a string, a list of strings or None")
    check_limit("characters", sum(map(len, texts)), "its text")
    return TEXT_SEPARATOR.join(filter(None, map(str.strip, texts)))


def convert_vectors(output: Any) -> HookItems[np.ndarray]:
    """Return the vectors of `output` as float32. One that has only NaN is omitted."""
    if isinstance(output, list | tuple) and any(hasattr(item, "__len__") and np.ndim(item) for item in output):
        vectors, is_list = list(map(_convert_numbers, _list_items(output, "vectors"))), True
    elif output is None:
        vectors, is_list = [], False
    else:
        array = _convert_numbers(output)
        is_list = array.ndim == 2
        vectors = _list_items(array, "vectors") if is_list else [array]
    for vector in vectors:
        if vector.ndim != 1 or vector.shape != vectors[0].shape:
            shapes = ", ".join(dict.fromkeys(str(item.shape) for item in vectors))
            raise ValueError(f"it returned arrays of shape {shapes}, not a vector or a list of equally long vectors")
        check_limit("features", len(vector), "its vector")
        if np.isinf(vector).any():
            raise ValueError("its vector has a value that is infinite in float32. Return NaN for a missing number")
    return HookItems([vector for vector in vectors if not np.isnan(vector).all()], is_list)


def _list_items(output: Any, noun: str) -> list[Any]:
    if len(output) > LIMITS["images"]:
        raise UserError(
            f"it returned {len(output):,} {noun} for one stay, and the limit is {LIMITS['images']}. Return fewer."
        )
    return [item for item in output if item is not None]


def _convert_numbers(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a tensor may need gradients, be on a GPU, or have a type that NumPy lacks
        value = value.detach().float().cpu().numpy()
    try:
        with np.errstate(over="ignore"):
            return np.array(value, np.float32)
    except (TypeError, ValueError) as error:
        raise TypeError(f"it returned a {type(value).__name__}, which is not a vector of numbers ({error})") from error
