"""Metrics of a run, their intervals, and statistical tests between runs and between subgroups."""
