import numpy as np
import pytest

from vitimm_core import Chart, Panel, Series, UserError
from vitimm_core.config.vision import VisionConfig
from vitimm_core.rendering.augmentation import augment_chart
from vitimm_core.rendering.auxiliary_targets import compute_auxiliary_targets
from vitimm_core.rendering.figure import create_labelled_figure
from vitimm_core.rendering.layout import fit_layout
from vitimm_core.rendering.renderer import ChartRenderer
from vitimm_core.rendering.scaled_chart import scale_chart
from vitimm_core.rendering.summary_features import extract_summary_features


def make_chart(x, y, limits=(0, 10), **series_fields):
    return Chart([Panel("a", [Series("a", x, y, **series_fields)], limits=limits)])


def render_chart(chart, style="filled", cutoff_x=1.0):
    layout = fit_layout([make_chart([0], [5])], "rank", 48)
    return (
        ChartRenderer(layout, VisionConfig(style=style, panel=(16, 16)))
        .rasterize(scale_chart(chart, layout, cutoff_x))
        .astype(int)
    )


def test_values_above_the_median_are_red_and_those_below_blue():
    red, _, blue = render_chart(make_chart([0], [9]))[5, 8]
    assert red > blue + 100
    red, _, blue = render_chart(make_chart([0], [1]))[10, 8]
    assert blue > red + 100


def test_a_change_of_a_tenth_of_a_pixel_changes_the_image():
    darkness = [(255 - render_chart(make_chart([0], [7 + step / 15]))).sum() for step in range(8)]
    assert (np.diff(darkness) > 0).all()


def test_the_line_is_forward_filled_from_the_last_value_to_the_cutoff_and_no_further():
    is_coloured = (render_chart(make_chart([12], [9]), cutoff_x=0.5) < 255).any(axis=(0, 2))
    assert np.flatnonzero(is_coloured).tolist() == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("style", ["filled", "lines"])
def test_a_value_beyond_the_limits_is_rendered_at_the_edge(style):
    assert np.array_equal(
        render_chart(make_chart([9, 30], [1e9, -1e9]), style), render_chart(make_chart([9, 30], [10, 0]), style)
    )
    assert (render_chart(make_chart([24], [1e9]), style) != render_chart(make_chart([], []), style)).any()


def test_the_rank_scale_ignores_how_far_an_outlier_lies():
    inliers = np.arange(1000.0)
    layouts = [
        fit_layout([make_chart(np.zeros(1001), [*inliers, outlier], None)], "rank", 48) for outlier in (1e3, 1e9)
    ]
    for layout in layouts:
        heights = [layout.series[0].compute_height(value) for value in (-5, 158, 500, 842)]
        assert heights == pytest.approx([0.012, 0.33, 0.5, 0.67], abs=0.003)


def test_a_cumulative_series_is_scaled_to_the_training_percentile():
    totals = [make_chart([1, 2], [0, total], None, kind="cumulative") for total in range(101)]
    assert fit_layout(totals, "rank", 48).series[0].values == [0, 95]


def test_a_panel_keeps_its_grid_cell_when_a_stay_lacks_the_others():
    a, b = (Panel(name, [Series(name, [1], [1])]) for name in "ab")
    layout = fit_layout([Chart([a]), Chart([b])], "rank", 48)
    pixels = ChartRenderer(layout, VisionConfig(panel=(16, 16))).rasterize(
        scale_chart(Chart([Panel("B", b.series)]), layout)
    )
    assert (pixels[:, :16] == 255).all()
    assert (pixels[:, 16:] < 255).any()


def test_auxiliary_targets_and_summary_features_describe_the_series():
    layout = fit_layout([make_chart([0], [5])], "rank", 48)
    scaled = scale_chart(make_chart([40, 6, 30], [9, 3, 6]), layout)
    assert compute_auxiliary_targets([scaled], layout)[0, 0] == pytest.approx([2, -1, 0.5, 1.25, -1, 2, np.log(4) / 2])
    present, absent = extract_summary_features([scaled, None], layout)[:, 0]
    assert present[:9] == pytest.approx([0.3, 0.9, 0.6, 0.6, 0.6, 0.3, 0.9, 0.06**0.5, np.log(3)])
    assert present[-1] == pytest.approx(40 / 48)
    assert np.isnan(absent).all()


def test_a_chart_of_too_many_series_is_refused():
    with pytest.raises(UserError, match="limit is 1,024"):
        fit_layout([Chart([Panel(str(n), [Series("x")]) for n in range(1025)])], "rank", 48)


@pytest.mark.parametrize("seed", range(30))
def test_any_chart_renders_the_same_in_any_order_and_only_in_its_own_panels(seed):
    rng = np.random.default_rng(seed)

    def make_series(name):
        count = rng.choice([0, 1, 2, 40])
        y = rng.choice([*rng.normal(0, 3, 9), np.nan, np.inf, 1e30], count)
        x = rng.permutation(np.r_[0, 48, rng.uniform(-5, 55, 40)])[:count]
        return Series(name, x, y, kind=rng.choice(["samples", "cumulative", "waveform"]))

    panels = [Panel(f"p{n}", [make_series(f"s{m}") for m in range(rng.integers(1, 4))]) for n in range(5)]
    reversed_panels = [
        Panel(panel.name, [Series(s.name, s.x[::-1], s.y[::-1], s.kind) for s in panel.series]) for panel in panels
    ]
    layout = fit_layout([Chart(panels)], rng.choice(["rank", "zscore"]), 48)
    renderer = ChartRenderer(layout, VisionConfig(style=rng.choice(["filled", "lines"]), panel=(16, 32)))
    scaled = scale_chart(Chart(panels), layout)
    pixels = renderer.rasterize(scaled)

    assert (pixels.shape, pixels.dtype) == ((64, 48, 3), np.uint8)
    assert np.array_equal(pixels, renderer.rasterize(scale_chart(Chart(reversed_panels[::-1]), layout)))
    assert np.array_equal(pixels[32:], renderer.rasterize(scale_chart(Chart(panels[3:]), layout))[32:])
    assert renderer.rasterize(augment_chart(scaled, layout, 2.0, rng)).shape == pixels.shape
    assert np.isfinite(compute_auxiliary_targets([scaled], layout)).all()


def test_the_labelled_figure_names_each_panel_with_its_range_and_unit():
    chart = make_chart([1, 2], [4.1, 6.3], unit="mmol/L")
    layout = fit_layout([chart], "rank", 48)
    texts = {text.get_text() for text in create_labelled_figure(scale_chart(chart, layout), layout).axes[0].texts}
    assert texts == {"a", "0 to 48 hours", "4.1 to 6.3 mmol/L"}


@pytest.mark.parametrize("series_count", [1, 3])
@pytest.mark.parametrize("style", ["filled", "lines"])
def test_a_batch_gives_each_chart_the_pixels_and_features_that_it_has_alone(style, series_count):
    rng = np.random.default_rng(0)

    def make_panel(name):
        counts = rng.choice([0, 0, 1, 30], series_count)
        return Panel(name, [Series(f"s{n}", *rng.uniform(0, 48, (2, count))) for n, count in enumerate(counts)])

    charts = [Chart([make_panel("a"), make_panel("b")]) for _ in range(100)]
    layout = fit_layout(charts, "rank", 48)
    scaled = [scale_chart(chart, layout, rng.choice([1, 0.97])) for chart in charts]
    renderer = ChartRenderer(layout, VisionConfig(style=style, panel=(64, 48)))

    assert np.array_equal(renderer.rasterize_batch(scaled), [renderer.rasterize(chart) for chart in scaled])
    expected_features = np.concatenate([extract_summary_features([chart], layout) for chart in scaled])
    assert np.array_equal(extract_summary_features(scaled, layout), expected_features, equal_nan=True)
