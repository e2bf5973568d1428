"""The points of each curve, at ascending `thresholds` of one output's score. A score at a threshold is above it."""

import numpy as np
import pandas as pd


def compute_roc_curve(labels: np.ndarray, scores: np.ndarray, thresholds: np.ndarray) -> pd.DataFrame:
    descending_thresholds = np.r_[np.inf, thresholds[::-1], -np.inf]
    true_positives, false_positives = _count_predicted_positives(labels, scores, descending_thresholds)
    false_positive_rate = false_positives / false_positives[-1]
    return pd.DataFrame({"1 − specificity": false_positive_rate, "Sensitivity": true_positives / true_positives[-1]})


def compute_precision_recall_curve(labels: np.ndarray, scores: np.ndarray, thresholds: np.ndarray) -> pd.DataFrame:
    true_positives, false_positives = _count_predicted_positives(labels, scores, np.r_[thresholds[::-1], -np.inf])
    precision = true_positives / (true_positives + false_positives)
    return pd.DataFrame({"Recall": true_positives / true_positives[-1], "Precision": precision})


def compute_calibration_curve(labels: np.ndarray, scores: np.ndarray, thresholds: np.ndarray) -> pd.DataFrame:
    """Return the mean score and the mean label in each bin between `thresholds`."""
    stays = pd.DataFrame({"Predicted": scores, "Observed": labels})
    return stays.groupby(np.searchsorted(thresholds, scores, "right")).mean().reset_index(drop=True)


def compute_decision_curve(labels: np.ndarray, scores: np.ndarray, thresholds: np.ndarray) -> pd.DataFrame:
    """Return the net benefit per stay: true positives minus false positives weighted by the threshold's odds."""
    true_positives, false_positives = _count_predicted_positives(labels, scores, thresholds)
    odds, prevalence = thresholds / (1 - thresholds), labels.mean()
    benefit = (true_positives - false_positives * odds) / len(labels)
    treat_all_benefit = prevalence - (1 - prevalence) * odds
    return pd.DataFrame({"Threshold": thresholds, "Net benefit": benefit, "Acting on all": treat_all_benefit})


def _count_predicted_positives(labels: np.ndarray, scores: np.ndarray, thresholds: np.ndarray) -> list[np.ndarray]:
    """Return the numbers of true positives and of false positives at each of `thresholds`."""
    by_class = (np.sort(scores[labels == label]) for label in (1, 0))
    return [len(class_scores) - class_scores.searchsorted(thresholds) for class_scores in by_class]
