"""Explain a run's predictions: attributions by ablation, attention maps, and scores over time."""
