"""Checks stays against a run's input schema. One error lists every problem, each with the flags that resolve it."""

from vitimm_core.modalities.validation.input_check import InputCheck, raise_for_mismatches
from vitimm_core.modalities.validation.stays_to_check import StaysToCheck, add_input_statistics

__all__ = ["InputCheck", "StaysToCheck", "add_input_statistics", "raise_for_mismatches"]
