import numpy as np
import pandas as pd
import pytest

from vitimm_core import Stay, Study
from vitimm_core.config.train import TrainConfig
from vitimm_core.modalities.fitted_modality import fit_modality
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.samples import Sample, SampleDataset
from vitimm_core.report.timeline import build_timeline_figure

CUMULATIVE_PLUGIN = """
from vitimm_core import Chart, Panel, Series, hookimpl

@hookimpl
def load(stay):
    return [0, 400, 900]

@hookimpl
def render(data):
    return Chart([Panel("Output", [Series("Urine", [0, 12, 24], data, "cumulative", "mL")])])
"""


def build_axes(stay, modalities):
    config = TrainConfig.from_settings()
    fitted_modalities = [fit_modality(modality, [("a", modality.load(stay))].copy, config) for modality in modalities]
    sample = SampleDataset.from_stays([stay], modalities, fitted_modalities)[0]
    return build_timeline_figure(stay, fitted_modalities, sample).axes[0]


@pytest.fixture(scope="module", params=[np.nan, 9 + 1 / 60], ids=["instant bolus", "one-minute bolus"])
def axes(request):
    rows = [("measurement", "Pulse", hour, np.nan, 60.0 + hour, "bpm") for hour in range(48)]
    rows += [("measurement", "Lactate", hour, np.nan, value, "mmol/L") for hour, value in ((6, 4.1), (30, 6.3))]
    rows += [("medication", "Heparin", 9, request.param, 5, "mg"), ("medication", "Heparin", 20, 26, 12, "mg")]
    events = pd.DataFrame(rows, columns=["kind", "variable", "hours", "end_hours", "value", "unit"])
    studies = [Study("scan", "a.png", -30), Study("scan", "b.png", 17)]
    stay = Stay("a", events.assign(code="", text="").sort_values("hours"), studies)
    return build_axes(stay, [Modality("clinical"), Modality("medications")])


def test_each_variable_is_under_its_heading_with_its_range_and_unit(axes):
    assert [text.get_text().partition(",")[0] for text in axes.texts] == [
        *("Frequent values", "Pulse", "60 to 107 /min"),
        *("Occasional values", "6.3", "4.1", "Lactate", "4.1 to 6.3 mmol/L"),
        *("Cumulative amounts", "Heparin", "17 mg in all"),
        *("Studies", "scan", "2"),
    ]


def test_doses_and_studies_are_rendered_at_their_hours(axes):
    _, bolus, infusion = axes.collections
    assert bolus.get_offsets()[:, 0].tolist() == pytest.approx([9], abs=0.02)
    assert infusion.get_segments()[0][:, 0] == pytest.approx([20, 26])
    assert {line.get_marker(): line.get_xdata().tolist() for line in axes.lines[-2:]} == {"x": [17], "<": [0]}


def test_any_plugins_cumulative_series_gets_a_cumulative_lane(tmp_path):
    (tmp_path / "urine.py").write_text(CUMULATIVE_PLUGIN)
    axes = build_axes(Stay("a"), [Modality(f"urine={tmp_path / 'urine.py'}")])
    assert [text.get_text() for text in axes.texts] == ["Cumulative amounts", "Urine", "900 mL in all"]


def test_a_stay_with_no_series_or_study_has_no_timeline():
    assert build_timeline_figure(Stay("a"), [], Sample({}, {}, {})) is None
