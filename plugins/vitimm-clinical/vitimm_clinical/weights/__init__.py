"""The directories of the shipped weights, which the entry points name. `build_weights.py` writes them."""

from pathlib import Path

ICU_CHARTS = Path(__file__).with_name("icu-charts")
ICU_CHARTS_BASE = Path(__file__).with_name("icu-charts-base")
ICU_MORTALITY = Path(__file__).with_name("icu-mortality")
