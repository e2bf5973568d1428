"""The report's curves. Each point aggregates several patients, so that none discloses one patient's score."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitimm_core.evaluation import curves
from vitimm_core.report.holdout import HoldoutMetrics
from vitimm_core.report.plots import Plot
from vitimm_core.tasks.small_cells import SmallCellSuppressor

_DECISION_THRESHOLDS = np.arange(2, 81, 2) / 100


@dataclass(frozen=True)
class BinnedScores:
    """One output's labelled stays, and the edges that divide their scores into bins that are not small."""

    labels: np.ndarray
    scores: np.ndarray
    suppressor: SmallCellSuppressor
    edges: np.ndarray


def bin_scores(holdout: HoldoutMetrics, all_scores: np.ndarray | None = None) -> dict[str, BinnedScores]:
    """Return, by name, the outputs that are not suppressed and have enough patients in each stratum for a curve.

    `all_scores` replaces `holdout.scores`.
    """
    all_scores = holdout.scores if all_scores is None else holdout.task.reshape_outputs(all_scores)
    outputs, strata = {}, holdout.task.build_strata(holdout.targets)
    for output in np.flatnonzero(~holdout.suppressed_outputs):
        if min(map(holdout.suppressor.count_patients, strata[..., output])) >= holdout.suppressor.min_cell_size:
            is_known = ~np.isnan(holdout.targets[:, output])
            labels, scores = holdout.targets[is_known, output], all_scores[is_known, output]
            suppressor = holdout.suppressor.select_stays(is_known)
            edges = suppressor.select_bin_edges(scores, np.quantile(scores, np.arange(1, 60) / 60, method="higher"))
            outputs[holdout.task.outputs[output]] = BinnedScores(labels, scores, suppressor, edges)
    return outputs


def build_performance_plots(holdout: HoldoutMetrics, baseline_scores: dict[str, np.ndarray]) -> list[Plot]:
    """Return the plots that the task's `curve_names` lists, except those that would have no line."""
    outputs, output_count = bin_scores(holdout), len(holdout.task.outputs)
    if not outputs:
        return []
    roc_note = f" Each output with enough patients has a line: {len(outputs)} of {output_count}." * (output_count > 1)
    roc_lines = {name: [binned] for name, binned in outputs.items()}
    if baseline_scores:
        roc_lines = {"The model": list(outputs.values())}
        roc_lines |= {name: list(bin_scores(holdout, scores).values()) for name, scores in baseline_scores.items()}
    builders: dict[str, Callable[[], list[Plot]]] = {
        "roc": lambda: [build_roc_plot("roc", roc_lines, roc_note)],
        "precision_recall": lambda: [_build_precision_recall_plot(outputs)],
        "calibration": lambda: [_build_calibration_plot("calibration", "Calibration", outputs)],
        "calibration_by_output": lambda: [
            _build_calibration_plot(f"calibration_{number}", f"Calibration: {name}", {name: binned})
            for number, (name, binned) in enumerate(outputs.items(), 1)
        ],
        "decision": lambda: [_build_decision_plot(outputs)],
    }
    return [plot for name in holdout.task.curve_names for plot in builders[name]() if plot.lines]


def build_roc_plot(name: str, outputs_by_line: dict[str, list[BinnedScores]], note: str = "") -> Plot:
    """Plot for each line its one output's ROC curve, or the mean sensitivity of its outputs."""
    lines, grid = {}, np.linspace(0, 1, 51)
    for line_name, outputs in outputs_by_line.items():
        rocs = [curves.compute_roc_curve(binned.labels, binned.scores, binned.edges) for binned in outputs]
        mean = np.mean([np.interp(grid, *roc.to_numpy().T) for roc in rocs], axis=0)
        lines[line_name] = rocs[0] if len(rocs) == 1 else pd.DataFrame(np.c_[grid, mean], columns=rocs[0].columns)
    title = "ROC curve" if len(rocs) == 1 else f"ROC curve, mean of {len(rocs)} outputs"
    return Plot(name, title, f"The dotted diagonal is chance.{note}", lines, has_diagonal=True, is_unit_square=True)


def build_learning_plots(history: list[dict[str, float]]) -> list[Plot]:
    """Return the learning curve, or nothing if `history` has no finite loss."""
    members = [(entry.get("fold"), entry.get("seed")) for entry in history]
    history = [entry for entry, member in zip(history, members, strict=True) if member == members[0]]
    frame, lines = pd.DataFrame(history, columns=["step", "train_loss", "val_loss"], dtype=float), {}
    for title, column in {"Training": "train_loss", "Validation": "val_loss"}.items():
        if len(finite := frame[np.isfinite(frame[column])]):
            lines[title] = pd.DataFrame({"Step": finite["step"].astype(int), "Loss": finite[column]})
    note = "The training loss may include terms that the validation loss does not."
    note += " This is the first of the run's models." * (len(set(members)) > 1)
    return [Plot("learning", "Learning curve", note, lines, marker="o")] if lines else []


def _build_precision_recall_plot(outputs: dict[str, BinnedScores]) -> Plot:
    lines = {
        name: curves.compute_precision_recall_curve(binned.labels, binned.scores, binned.edges)
        for name, binned in outputs.items()
    }
    note = "A line ends at the prevalence, which is the precision of chance."
    return Plot("precision_recall", "Precision and recall", note, lines, is_unit_square=True, marker=".")


def _build_calibration_plot(name: str, title: str, outputs: dict[str, BinnedScores]) -> Plot:
    lines = {}
    for output_name, binned in outputs.items():
        bin_count = min(int(np.clip(len(binned.labels) // 20, 2, 10)), len(binned.edges) + 1)
        edges = binned.edges[np.arange(1, bin_count) * (len(binned.edges) + 1) // bin_count - 1]
        lines[output_name] = curves.compute_calibration_curve(binned.labels, binned.scores, edges)
    note = "The mean prediction and the mean label in bins of the prediction. On the dotted line they are equal."
    return Plot(name, title, note, lines, has_diagonal=True, marker="o")


def _build_decision_plot(outputs: dict[str, BinnedScores]) -> Plot:
    lines = {
        name: curves.compute_decision_curve(binned.labels, binned.scores, thresholds)
        for name, binned in outputs.items()
        if len(thresholds := binned.suppressor.select_bin_edges(binned.scores, _DECISION_THRESHOLDS))
    }
    if len(outputs) == len(lines) == 1:
        (line,), (binned,), thresholds = lines.values(), outputs.values(), np.r_[0, _DECISION_THRESHOLDS]
        treat_all = curves.compute_decision_curve(binned.labels, binned.scores, thresholds)["Acting on all"]
        guides = {"Acting on all": (thresholds, treat_all), "Acting on none": ([0, 1], [0, 0])}
        note = "Acting on the model has a net benefit at the thresholds where it lies above both grey lines."
        return Plot("decision", "Decision curve", note, {"Acting on the model": line}, guides, marker=".")
    for line in lines.values():
        line.insert(1, "Gain in net benefit", line["Net benefit"] - line["Acting on all"].clip(lower=0))
    note = "The gain over the better of acting on all and acting on none."
    return Plot("decision", "Decision curves", note, lines, marker=".")
