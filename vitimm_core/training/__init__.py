"""From a dataset to an experiment, and the training loop that every network shares. Prediction does not import it."""
