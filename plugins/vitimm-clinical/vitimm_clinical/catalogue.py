"""The variables of published methods, with their units, ranges and colours. `load_item_list` gives their codes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

type Conversion = Callable[[np.ndarray], np.ndarray]
"""A function from values to the values in the variable's unit."""


class Variable(NamedTuple):
    name: str
    unit: str
    plausible_range: tuple[float, float]
    """Inclusive, after conversion. For an ordinal scale such as the GCS, its minimum and maximum."""
    colour: str
    normal_range: tuple[float, ...] = ()
    convert_values: Conversion | None = None
    text_values: Mapping[str, float] | None = None
    """For items that are recorded as text: the value of each case-folded first word."""
    panel_name: str | None = None
    """The panel that this variable shares, if it has none of its own.

    Add new codes as a new `Variable` with this field. Existing runs ignore a name that they did not store,
    whereas extending another variable's codes would change their predictions.
    """

    @property
    def limits(self) -> tuple[float, float] | None:
        """The fixed y range of an ordinal scale. The margin keeps its extreme values off the panel's frame."""
        low, high = self.plausible_range
        return (low - 0.5, high + 0.5) if self.unit == "points" else None


def _convert_to_fahrenheit(values: np.ndarray) -> np.ndarray:
    # Staff enter either scale in either item, so only the magnitude identifies the scale.
    return np.where(values < 50, values * 1.8 + 32, values)


def _convert_to_celsius(values: np.ndarray) -> np.ndarray:
    return np.where(values < 50, values, (values - 32) / 1.8)


def _convert_to_percent(values: np.ndarray) -> np.ndarray:
    return np.where(values <= 1, values * 100, values)


def _convert_to_fraction(values: np.ndarray) -> np.ndarray:
    return np.where(values <= 1, values, values / 100)


# In the order of the paper's grid. The normal ranges of D-dimer, white cells, NT-proBNP and FiO2 differ
# from the paper's, which are in another unit or belong to another test.
PAPER_VARIABLES = (
    Variable("Troponin T", "ng/mL", (0, 60), "blue", (0, 0.01)),
    Variable("Potassium", "mEq/L", (1, 15), "orange", (3.3, 5.1)),
    Variable("Sodium", "mEq/L", (80, 200), "green", (133, 145)),
    Variable("Hemoglobin", "g/dL", (1, 25), "red", (12, 16)),
    Variable("Lactate", "mmol/L", (0.1, 35), "purple", (0.5, 2)),
    Variable("Creatinine", "mg/dL", (0.1, 60), "brown", (0.4, 1.1)),
    Variable("Creatine kinase", "IU/L", (1, 500000), "pink", (29, 322)),
    Variable("Direct bilirubin", "mg/dL", (0, 70), "gray", (0, 0.3)),
    Variable("Total bilirubin", "mg/dL", (0, 90), "olive", (0, 1.5)),
    Variable("C-reactive protein", "mg/L", (0, 700), "cyan", (0, 5)),
    Variable("D-dimer", "ng/mL", (0, 200000), "navy", (0, 500)),
    Variable("Blood urea nitrogen", "mg/dL", (1, 300), "lime", (7, 20)),
    Variable("Arterial pO2", "mmHg", (10, 770), "maroon", (85, 105)),
    Variable("Arterial pCO2", "mmHg", (5, 220), "teal", (35, 45)),
    Variable("SpO2", "%", (1, 100), "magenta", (95, 100)),
    Variable("White blood cells", "K/uL", (0, 1000), "gold", (4, 11)),
    Variable("NT-proBNP", "pg/mL", (0, 100000), "darkgreen", (0, 300)),
    Variable("INR", "", (0.5, 30), "slateblue", (0.9, 1.1)),
    Variable("ALT", "IU/L", (0, 20000), "coral", (0, 40)),
    Variable("PA pressure systolic", "mmHg", (1, 150), "orchid", (15, 30)),
    Variable("PA pressure diastolic", "mmHg", (0, 100), "darkorange", (8, 15)),
    Variable("PA pressure mean", "mmHg", (1, 120), "steelblue", (10, 20)),
    Variable("Heart rate", "bpm", (1, 300), "chocolate", (60, 100)),
    Variable("GCS eye", "points", (1, 4), "forestgreen"),
    Variable("GCS verbal", "points", (1, 5), "turquoise"),
    Variable("GCS motor", "points", (1, 6), "crimson"),
    Variable("NIBP systolic", "mmHg", (20, 350), "darkslategray", (90, 120)),
    Variable("NIBP diastolic", "mmHg", (5, 250), "indigo", (60, 80)),
    Variable("NIBP mean", "mmHg", (10, 300), "khaki", (70, 100)),
    Variable("Respiratory rate", "insp/min", (1, 70), "royalblue", (12, 20)),
    Variable("Temperature", "°F", (77, 113), "peru", (97, 99.5), _convert_to_fahrenheit),
    Variable("FiO2", "%", (20, 100), "mediumvioletred", (21, 100), _convert_to_percent),
    Variable("PAR oxygen saturation", "points", (0, 2), "darkkhaki"),
    Variable("Glucose (whole blood)", "mg/dL", (10, 2200), "deepskyblue", (70, 105)),
    Variable("Venous pH", "pH", (6.3, 8), "saddlebrown", (7.31, 7.41)),
    Variable("Arterial pH", "pH", (6.3, 8), "plum", (7.35, 7.45)),
)

_PAPER_BY_NAME = {variable.name: variable for variable in PAPER_VARIABLES}

# The inputs of MeTra and MedFuse. The models keep a channel for the GCS total, although no item has it.
BENCHMARK_VARIABLES = (
    Variable("Systolic BP", "mmHg", (20, 350), "darkslategray"),
    Variable("Diastolic BP", "mmHg", (5, 250), "indigo"),
    Variable("Mean BP", "mmHg", (10, 300), "olive"),
    _PAPER_BY_NAME["Heart rate"],
    _PAPER_BY_NAME["Respiratory rate"],
    _PAPER_BY_NAME["SpO2"]._replace(name="O2 saturation"),
    Variable("Temperature", "°C", (25, 45), "peru", convert_values=_convert_to_celsius),
    Variable("Weight", "kg", (20, 500), "brown"),
    Variable("Height", "cm", (100, 250), "gray"),
    _PAPER_BY_NAME["GCS eye"],
    _PAPER_BY_NAME["GCS motor"],
    _PAPER_BY_NAME["GCS verbal"],
    Variable("FiO2", "fraction", (0.2, 1), "mediumvioletred", convert_values=_convert_to_fraction),
    _PAPER_BY_NAME["Glucose (whole blood)"]._replace(name="Glucose"),
    Variable("pH", "pH", (6.3, 8), "plum"),
    Variable("GCS total", "points", (3, 15), "navy"),
    Variable("Capillary refill", "points", (0, 1), "teal"),
    Variable("Diastolic BP, manual right", "mmHg", (5, 250), "indigo", panel_name="Diastolic BP"),
    Variable(
        "Capillary refill, either side",
        "points",
        (0, 1),
        "teal",
        text_values={"normal": 0, "abnormal": 1},
        panel_name="Capillary refill",
    ),
)

SHARED_PANEL_VARIABLE_NAMES = frozenset(variable.name for variable in BENCHMARK_VARIABLES if variable.panel_name)

CATALOGUES = {"paper": PAPER_VARIABLES, "benchmark": BENCHMARK_VARIABLES}
