"""Time the rendering of the paper's 384-pixel charts for the MIMIC-IV demo's stays, against matplotlib.

Both sides start from the same scaled points in memory, and end with an array of pixels: the work that every
epoch repeats. Scaling the points happens once for each stay, and is timed separately.
"""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from benchmarks.common import MISSING_DATA_MESSAGE, BenchmarkResult, find_dataset_directory, measure_seconds_per_item
from vitimm_core.config.train import resolve_config
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
from vitimm_core.modalities.fitted_modality import fit_modality
from vitimm_core.modalities.modality import Modality
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ScaledChart, find_group_bounds
from vitimm_core.sources.preparation import DataSpec, open_data

IMAGE_SIZE = 384
type RenderFunction = Callable[[ScaledChart], np.ndarray]


def measure_clinical() -> BenchmarkResult:
    return _compare_with_baseline("clinical", partial(create_png_renderer, figure_size=(680, 680)))


def measure_medications() -> BenchmarkResult:
    return _compare_with_baseline("medications", partial(create_png_renderer, figure_size=(570, 570)))


def measure_ecg() -> BenchmarkResult:
    return _compare_with_baseline("ecg", partial(create_png_renderer, figure_size=(575, 849)))


def measure_reused_figure() -> BenchmarkResult:
    return _compare_with_baseline("clinical", create_blitting_renderer)


def _compare_with_baseline(modality_name: str, create_baseline: Callable[[Layout], RenderFunction]) -> BenchmarkResult:
    mimic_directory = find_dataset_directory("mimic-iv-demo")
    ecg_directory = find_dataset_directory("mimic-iv-ecg-demo")
    if not (mimic_directory and ecg_directory):
        return MISSING_DATA_MESSAGE
    dataset = open_data(DataSpec(mimic_directory, options={"ecg": ecg_directory}))
    config = resolve_config({"preset": "paper"})
    modality = Modality.from_config(modality_name, config)
    stays = iter_visible_stays(dataset, Cohort.select_eligible_stays(dataset, 48).rows, Cutoff())
    loaded_stays = [(stay.id, data) for stay in stays if (data := modality.load(stay)) is not None]
    fitted_modality = fit_modality(modality, loaded_stays.copy, config)
    assert fitted_modality.layout

    def scale_points(loaded_stay: tuple[str, object]) -> object:
        stay_id, data = loaded_stay
        return fitted_modality.transform(modality, data, stay_id, 48, 48).images[0]

    charts = list(map(scale_points, loaded_stays))
    baseline_seconds = measure_seconds_per_item(create_baseline(fitted_modality.layout), charts)
    vitimm_seconds = measure_seconds_per_item(fitted_modality.rasterize_input, charts, repeat_count=30)
    scaling_seconds = measure_seconds_per_item(scale_points, loaded_stays, repeat_count=5)
    return {
        "ratio": baseline_seconds / vitimm_seconds,
        "matplotlib ms": 1e3 * baseline_seconds,
        "ViTiMM ms": 1e3 * vitimm_seconds,
        "ViTiMM scaling ms": 1e3 * scaling_seconds,
    }


def _create_figure(layout: Layout, figure_size: tuple[int, int]) -> tuple[Figure, list[Line2D]]:
    """Return a figure of `figure_size` pixels with framed, adjacent panels, and an empty line for each series."""
    figure = Figure(figsize=(figure_size[0] / 72, figure_size[1] / 72), dpi=72)
    FigureCanvasAgg(figure)
    grid_options = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0, "hspace": 0}
    axes_options = {"xticks": [], "yticks": [], "xlim": (0, 1), "ylim": (0, 1)}
    axes = figure.subplots(
        layout.row_count, layout.column_count, gridspec_kw=grid_options, subplot_kw=axes_options, squeeze=False
    ).ravel()
    lines = []
    for series in layout.series:
        for guide in layout.panels[series.panel].guides:
            axes[series.panel].axhline(series.compute_height(guide), color="red", linestyle="--", linewidth=0.5)
        marker = "" if series.kind == "waveform" else "*"
        lines += axes[series.panel].plot([], [], color=series.colour, marker=marker, markersize=3, linewidth=1)
    return figure, lines


def _set_line_data(lines: list[Line2D], chart: ScaledChart) -> list[Line2D]:
    """Copy each series of `chart` into its line, and return those lines."""
    updated_lines = []
    for first, last in zip(*find_group_bounds(chart.series), strict=True):
        updated_lines.append(lines[chart.series[first]])
        updated_lines[-1].set_data(chart.x[first : last + 1], chart.y[first : last + 1])
    return updated_lines


def create_png_renderer(layout: Layout, figure_size: tuple[int, int]) -> RenderFunction:
    """Return the paper's method: a new figure for each stay, saved as PNG (here in memory), opened and resized."""

    def render_chart(chart: ScaledChart) -> np.ndarray:
        figure, lines = _create_figure(layout, figure_size)
        _set_line_data(lines, chart)
        figure.savefig(buffer := io.BytesIO(), format="png")
        return np.asarray(Image.open(buffer).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))

    return render_chart


def create_blitting_renderer(layout: Layout) -> RenderFunction:
    """Return a function that reuses one figure of the final size, and renders only its lines again."""
    figure, lines = _create_figure(layout, (IMAGE_SIZE, IMAGE_SIZE))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)

    def render_chart(chart: ScaledChart) -> np.ndarray:
        canvas.restore_region(background)
        for line in _set_line_data(lines, chart):
            figure.draw_artist(line)
        return np.asarray(canvas.buffer_rgba())[..., :3].copy()

    return render_chart
