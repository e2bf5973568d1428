"""A trained run: its directory, prediction, evaluation results, the patients it has seen, and its export."""
