"""Self-contained HTML pages. A template in `templates/` extends `base.html`."""

from __future__ import annotations

import base64
import io
import re
import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from vitimm_core.storage.files import write_file_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write_page(template: str, path: Path, **context: object) -> None:
    """Render `template` with `context` to `path`.

    `base.html` takes `title` and optionally `notices`, and has the blocks `style`, `lead` and `content`.
    """
    write_text(path, _get_environment().get_template(template).render(context))


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def render_inline_svg(figure: Figure) -> Markup:
    """Return `figure` as an `<svg>` element for a page."""
    return convert_to_inline_svg(render_svg_document(figure))


def render_svg_document(figure: Figure) -> str:
    """Return `figure` as the content of an SVG file. Its text stays text, and equal figures give equal bytes."""
    from matplotlib import rc_context
    from matplotlib.text import Text

    # Only the tick labels of logarithmic axes are mathtext. A `$` in a user's name must not be parsed.
    axes = [axis for plot in figure.axes for axis in (plot.xaxis, plot.yaxis) if axis.get_scale() != "linear"]
    math_labels = {text for axis in axes for text in axis.get_ticklabels(which="both")}
    for text in set(figure.findobj(Text)) - math_labels:
        text.set_parse_math(False)
    buffer = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "vitimm"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser renders it with its own fonts
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = buffer.getvalue()
    return _INVALID_XML_CHARACTERS.sub(" ", document[document.index("<svg") :])


def convert_to_inline_svg(document: str) -> Markup:
    """Remove the namespace declarations of an SVG `document`, so that a page contains no URL."""
    return Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", document, count=2))


def encode_png_uri(array: np.ndarray) -> str:
    """Return a data URI of a uint8 `array` of the shape (height, width), or with 3 or 4 channels last."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


@cache
def _get_environment() -> Environment:
    loader = PackageLoader("vitimm_core.report")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
