"""Converts a `Chart` to the model's pixels, to numeric features and to a labelled figure."""
