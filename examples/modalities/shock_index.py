"""A chart modality: the hourly ratio of heart rate to systolic pressure."""

import pandas as pd

from vitimm_core import Chart, Panel, Series, Stay, hookimpl


@hookimpl
def load(stay: Stay) -> pd.Series | None:
    events = stay.events.query("hours >= 0 and value > 0")

    def compute_hourly_median(pattern: str) -> pd.Series:
        rows = events[events["variable"].str.fullmatch(pattern, case=False)]
        return rows.groupby(rows["hours"] // 1)["value"].median()

    heart_rate = compute_hourly_median("heart rate|hr")
    systolic_pressure = compute_hourly_median("(.*blood pressure systolic)|(ni)?sysabp")
    shock_index = (heart_rate / systolic_pressure).dropna()
    return shock_index if len(shock_index) else None


@hookimpl
def render(data: pd.Series) -> Chart:
    return Chart([Panel("Shock index", [Series("Shock index", data.index, data.array)], guides=[0.5, 0.9])])
