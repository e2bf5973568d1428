"""The array forms of a stay's events and of a chart give the same results as the DataFrame and the panels."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

from vitimm_core import Chart, Panel, Series, Stay
from vitimm_core.data.sorting import compute_sort_order
from vitimm_core.event_arrays import EventArrays, EventTable
from vitimm_core.modalities.codec import decode_value, encode_value
from vitimm_core.rendering.layout import fit_layout
from vitimm_core.rendering.scaled_chart import carry_earlier_points, scale_chart
from vitimm_core.rendering.series_scales import SeriesScales

TEMPLATE = Chart([Panel("a", [Series("a1", unit="mg"), Series("a2")]), Panel("b", [Series("b", kind="cumulative")])])


def make_lazy_stay():
    """The stay has the first three rows of a table whose last row is another sample's."""
    columns = {"variable": np.array([1, 0, 1, 2]), "hours": np.arange(4.0), "value": np.array([80, 37, 90, 4321.0])}
    table = EventTable(columns, {"variable": np.array(["Temp", "hr", "later"], object)})
    return Stay.from_arrays("1", EventArrays(table, slice(0, 3)), [], {}, 48.0, 48.0)


def test_event_arrays_have_only_the_stays_rows_and_labels():
    events = make_lazy_stay().event_arrays
    indices, labels = events.factorize("variable")
    assert (len(events), indices.tolist(), labels) == (3, [1, 0, 1], [("Temp",), ("hr",)])
    assert events.select_rows(indices == 1)["value"].tolist() == [80, 90]
    assert events["value"].base is None
    assert b"later" not in pickle.dumps(events)


def test_event_arrays_follow_a_plugins_edits_of_the_dataframe():
    stay = make_lazy_stay()
    original = copy.deepcopy(stay)
    stay.event_arrays["value"][:] = 0
    stay.events.loc[0, "value"] = 70
    assert stay.event_arrays["value"].tolist() == [70, 37, 90]
    assert original.events["value"].tolist() == [80, 37, 90]


def test_a_chart_from_event_arrays_equals_that_from_the_dataframe():
    events = {"variable": ["hr", "K", "HR", "K"], "hours": [1.0, 2, 3, 4], "value": [80, 4, 90, 5.0], "unit": ""}
    stay = Stay("1", pd.DataFrame(events))
    chart = Chart.from_events(stay.event_arrays)
    assert [(panel.name, panel.series[0].y.tolist()) for panel in chart.panels] == [("hr", [80, 90]), ("K", [4, 5])]
    assert encode_value(chart) == encode_value(Chart.from_events(stay.events))


@pytest.mark.parametrize("seed", range(10))
def test_a_filled_template_is_fitted_and_scaled_like_its_panels(seed):
    rng = np.random.default_rng(seed)
    charts, expected_charts = [], []
    for count in (30, 0, 2, 9):
        indices, x, y = rng.integers(0, 3, count), rng.integers(-5, 55, count), rng.choice([1, 2.5, 7, np.nan], count)
        charts.append(carry_earlier_points(TEMPLATE.replace_points(indices, x, y)))
        a1, a2, b = ((x[indices == index], y[indices == index]) for index in range(3))
        panels = [
            Panel("a", [Series("a1", *a1, unit="mg"), Series("a2", *a2)]),
            Panel("b", [Series("b", *b, "cumulative")]),
        ]
        expected_charts.append(carry_earlier_points(Chart(panels)))
    layout = fit_layout(charts, "rank", 48)
    assert layout.model_dump() == fit_layout(expected_charts, "rank", 48).model_dump()
    for chart, expected in zip(charts, expected_charts, strict=True):
        cached = decode_value(memoryview(encode_value(chart)))
        assert encode_value(tuple(scale_chart(cached, layout))) == encode_value(tuple(scale_chart(expected, layout)))


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (([3], [1], [1]), "series_indices has 3, and the chart has 3 series"),
        (([-1], [1], [1]), "series_indices has -1"),
        (([0], [1, 2], [1]), "must have the same length"),
        (([0], np.array([1], "m8[h]"), [1]), "Convert it to numbers"),
    ],
)
def test_invalid_points_are_rejected(points, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TEMPLATE.replace_points(*points)


@pytest.mark.parametrize("seed", range(10))
def test_vectorized_heights_equal_numpys_interpolation(seed):
    rng = np.random.default_rng(seed)
    knots = [(np.unique(rng.normal(0, 3, count).round(1)), count) for count in (1, 2, 40)]
    knots = [(values, np.sort(rng.random(len(values)))) for values, _ in knots]
    values = np.r_[rng.normal(0, 4, 500).round(1), -0.0, 0, 1e30, -1e30].astype(np.float32)
    scales = SeriesScales(knots, [(0, 48)] * 3)
    for index, series_knots in enumerate(knots):
        heights = scales.compute_heights(np.full(len(values), index), values)
        assert np.array_equal(heights, np.interp(values, *series_knots).astype(np.float32))


@pytest.mark.parametrize("key_scale", [1, 2**55])
def test_the_sort_order_equals_lexsort(key_scale):
    rng = np.random.default_rng(0)
    keys, minor_keys = rng.integers(0, 200, 300) * key_scale, rng.choice([0, 1, np.nan], (2, 300))
    order = compute_sort_order(keys, lambda indices: minor_keys[:, indices])
    assert np.array_equal(order, np.lexsort([*minor_keys, keys]))
