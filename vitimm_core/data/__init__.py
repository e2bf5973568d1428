"""The prepared dataset, the cut-off, the cohort, the input schema and duplicate detection."""
