"""The HTML pages: the report of a run, comparisons, explanations and previews."""

from vitimm_core.report.run_report import write_report

__all__ = ["write_report"]
