"""Frozen configs for the data, task, model, training and device; presets; and the user's overrides."""
