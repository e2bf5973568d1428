"""Discovers modality plugins, and runs their hooks over a cohort to produce the model's samples."""
