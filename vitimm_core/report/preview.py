"""Writes the files of `vitimm preview`. They contain patient data, so only their owner may read them."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from PIL import Image

from vitimm_core.errors import UserError
from vitimm_core.explanation.formatting import format_value_range
from vitimm_core.modalities.codec import encode_value
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.samples import Sample
from vitimm_core.rendering.figure import create_labelled_figure
from vitimm_core.rendering.scaled_chart import ScaledChart
from vitimm_core.report.contact_sheet import build_contact_sheet
from vitimm_core.report.pages import encode_png_uri, render_inline_svg, write_page, write_text
from vitimm_core.report.timeline import build_timeline_figure
from vitimm_core.stay import Stay
from vitimm_core.storage.files import hash_values, read_json, write_file_atomically, write_json

PAGE_NAME = "preview.html"
_MANIFEST_NAME = ".preview.json"  # lists the files that the last preview wrote
_MAX_NAME_LENGTH = 100


class StayPreview(NamedTuple):
    stay: Stay
    sample: Sample
    modality_names: list[str]
    """Of all previewed modalities, including those that the stay lacks."""
    status: str
    """Sentences on the stay's split and on its absent modalities."""
    token_summary: str
    dropped_counts: Counter[str]
    errors: list[str]

    @property
    def vector_summaries(self) -> list[str]:
        """For each modality with `encode_features`, a sentence on the size and the range of its vectors."""
        summaries = []
        for name, vectors in self.sample.features.items():
            vector_count, feature_count = vectors.shape
            size = f"{vector_count} vector{'s' * (vector_count > 1)} of {feature_count:,} features"
            missing = f", with {count:,} missing" if (count := np.isnan(vectors).sum()) else ""
            summaries.append(f"{name}: {size}, range {format_value_range(vectors, '')}{missing}.")
        return summaries


class PreviewWriter:
    """Writes to `directory`; a gallery has a subdirectory for each stay. `auto_refresh` makes pages reload."""

    def __init__(self, directory: Path, is_gallery: bool, auto_refresh: bool) -> None:
        self.directory, self.is_gallery, self.auto_refresh = directory, is_gallery, auto_refresh
        self._page_contexts: dict[Path, dict[str, Any]] = {}
        self._svg_cache: dict[tuple[str, str], tuple[str, Markup | None]] = {}

    def write(
        self,
        previews: Sequence[StayPreview],
        fitted_modalities: Mapping[str, FittedModality],
        notices: list[str],
        preset: str,
        source_dropped_counts: Mapping[str, int],
    ) -> None:
        """Write the images and texts first, and then the pages, whose figures are slow to plot."""
        context: dict[str, Any] = {"notices": notices, "preset": preset, "source_dropped_counts": source_dropped_counts}
        context |= {"error": None, "auto_refresh": self.auto_refresh}
        with _restrict_permissions():
            self._remove_stale_files(previews)
            cards = [self._write_sample(preview, fitted_modalities) for preview in previews]
            if self.is_gallery:
                self._write_page(self.directory, context, title=f"{len(cards)} stays", cards=cards, figures=None)
            for preview, card in zip(previews, cards, strict=True):
                figures, title = self._render_figures(preview, fitted_modalities), f"Stay {preview.stay.id}"
                self._write_page(self._get_directory(preview), context, title=title, cards=[card], figures=figures)

    def rewrite_pages(self, **values: Any) -> None:
        """Write every page again with other template `values`: an `error` to show above it, or `auto_refresh`."""
        with _restrict_permissions():
            for directory, context in self._page_contexts.items():
                self._write_page(directory, context, **values)

    def _write_page(self, directory: Path, context: dict[str, Any], **values: Any) -> None:
        self._page_contexts[directory] = context | values
        write_page("preview.html", directory / PAGE_NAME, **context | values)

    def _get_directory(self, preview: StayPreview) -> Path:
        name = quote(preview.stay.id, safe="@")
        name = name if len(name) <= _MAX_NAME_LENGTH else hash_values(preview.stay.id)
        return self.directory / f"stay-{name}" if self.is_gallery else self.directory

    def _write_sample(self, preview: StayPreview, fitted_modalities: Mapping[str, FittedModality]) -> dict[str, Any]:
        """Write a stay's images and text, and return its card: the template's context for that stay."""
        sample, directory, images = preview.sample, self._get_directory(preview), []
        for name, items in sample.images.items():
            fitted = fitted_modalities[name]
            tiles = list(map(fitted.rasterize_input, items))
            pixels = build_contact_sheet(tiles) if fitted.is_list else tiles[0]
            with write_file_atomically(directory / f"{name}.png") as temporary_path:
                Image.fromarray(pixels).save(temporary_path, format="png")
            image = {"name": name, "uri": encode_png_uri(pixels), "shape": tiles[0].shape, "width": pixels.shape[1]}
            images.append(image | {"list_length": len(items) if fitted.is_list else None})
        write_text(directory / "text.txt", sample.text + "\n" if sample.text else "")
        link = quote(f"{directory.name}/{PAGE_NAME}")
        return preview._asdict() | {"images": images, "vector_summaries": preview.vector_summaries, "link": link}

    def _render_figures(
        self, preview: StayPreview, fitted_modalities: Mapping[str, FittedModality]
    ) -> dict[str, Markup | None]:
        """Return the labelled figure of each modality's latest chart by its name, and the timeline under ""."""
        stay, figures, keys = preview.stay, {}, []
        for name, charts in preview.sample.images.items():
            if isinstance(charts[-1], ScaledChart) and (layout := fitted_modalities[name].layout):
                encoded = encode_value([layout.model_dump_json(), stay.window_start, *chain.from_iterable(charts)])
                keys.append(hashlib.sha256(encoded).hexdigest())
                plot_chart = partial(create_labelled_figure, charts[-1], layout, stay.window_start)
                figures[name] = self._render_svg((stay.id, name), keys[-1], plot_chart)
        chart_modalities = [fitted for fitted in fitted_modalities.values() if fitted.layout]
        plot_timeline = partial(build_timeline_figure, stay, chart_modalities, preview.sample)
        figures[""] = self._render_svg(
            (stay.id, ""), hash_values(keys, stay.studies, stay.window, stay.cutoff), plot_timeline
        )
        return figures

    def _render_svg(self, figure_id: tuple[str, str], key: str, plot: Callable[[], Figure | None]) -> Markup | None:
        """Call `plot` only if `key`, the hash of the figure's content, has changed."""
        if figure_id not in self._svg_cache or self._svg_cache[figure_id][0] != key:
            figure = plot()
            self._svg_cache[figure_id] = key, render_inline_svg(figure) if figure else None
        return self._svg_cache[figure_id][1]

    def _remove_stale_files(self, previews: Sequence[StayPreview]) -> None:
        """Remove the last preview's files that this one does not overwrite, since they would look current.

        Raise `UserError` if a file that no preview wrote has the name of one of this preview's outputs.
        """
        new_paths, reserved_paths = {self.directory / PAGE_NAME}, set()
        for preview in previews:
            directory, image_names = self._get_directory(preview), [f"{name}.png" for name in preview.sample.images]
            new_paths |= {directory / name for name in (PAGE_NAME, "text.txt", *image_names)}
            reserved_paths |= {directory / f"{name}.png" for name in preview.modality_names}
        manifest_path = self.directory / _MANIFEST_NAME
        old_paths = {self.directory / name for name in (read_json(manifest_path) if manifest_path.is_file() else ())}
        for path in filter(Path.exists, sorted((new_paths | reserved_paths) - old_paths)):
            raise UserError(f"{path} already exists, and no preview wrote it. Choose another --out.")
        for path in old_paths - new_paths:
            if path.parent.resolve().is_relative_to(self.directory.resolve()):
                path.unlink(missing_ok=True)
                with suppress(OSError):
                    if path.parent != self.directory:
                        path.parent.rmdir()
        write_json(manifest_path, sorted(str(path.relative_to(self.directory)) for path in new_paths))


@contextmanager
def _restrict_permissions() -> Iterator[None]:
    previous_umask = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(previous_umask)
