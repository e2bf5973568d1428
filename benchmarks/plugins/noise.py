"""An uninformative modality: twelve random series, seeded by the stay's id."""

import numpy as np

from vitimm_core import Chart, Panel, Series, Stay, hookimpl


@hookimpl
def load(stay: Stay) -> np.ndarray:
    rng = np.random.default_rng(list(stay.id.encode()))
    hours = np.sort(rng.uniform(0, stay.cutoff, (12, 10)))
    return np.stack([hours, rng.normal(size=(12, 1)) + rng.normal(size=(12, 10))], axis=1)


@hookimpl
def render(data: np.ndarray) -> Chart:
    return Chart([Panel(str(index), [Series(str(index), *points)]) for index, points in enumerate(data)])
