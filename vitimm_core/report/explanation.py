"""Write `explanation.html` and `explanation.json`, for one stay or for a cohort."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure

from vitimm_core.explanation.ablation import DIVIDED_GROUP_COUNT, Attribution, rank_attributions
from vitimm_core.explanation.cohort import CohortExplanation
from vitimm_core.explanation.feature_groups import QUARTER_COUNT, FeatureGroup
from vitimm_core.explanation.formatting import format_number
from vitimm_core.explanation.stay import StayExplanation
from vitimm_core.modalities.fitted_modality import FittedModality, VisualInput
from vitimm_core.modalities.samples import Sample
from vitimm_core.rendering.figure import truncate_text
from vitimm_core.report.explanation_overlays import build_overlay
from vitimm_core.report.pages import render_inline_svg, write_page
from vitimm_core.report.timeline import build_timeline_figure
from vitimm_core.storage.files import write_json
from vitimm_core.tasks.base import Task

PAGE_FILE_NAME, JSON_FILE_NAME = "explanation.html", "explanation.json"
_KIND_BY_JSON_KEY = {
    "attributions": None,
    "variables": "variable",
    "images": "image",
    "passages": "passage",
    "modalities": "modality",
}
_MAX_VALUE_LENGTH = 160  # in characters

type Explanation = StayExplanation | CohortExplanation


@dataclass(frozen=True)
class ExplanationFormatter:
    """The formatting of one page, which explains the output `output_index` over `window` hours from `start_hours`."""

    task: Task
    output_index: int
    window: float
    start_hours: float
    max_effect: float
    """The largest absolute effect, which determines the number of decimals of every effect."""
    is_signed: bool

    @property
    def output_name(self) -> str:
        return self.task.format_output_name(self.output_index).replace("_", " ")

    @property
    def effect_unit(self) -> str:
        return self.task.effect_unit.format(subject=self.output_name)

    @property
    def quarter_labels(self) -> list[str]:
        edges = np.linspace(self.start_hours, self.start_hours + self.window, QUARTER_COUNT + 1)
        return [f"{start:g} to {end:g}".replace("-", "−") for start, end in pairwise(edges)]

    def format_score(self, score: float) -> str:
        return self.task.format_score(score, format_number)

    def format_effect(self, effect: float) -> str:
        """Format `effect` in `effect_unit`, with enough decimals for two significant digits of `max_effect`."""
        scale = self.task.effect_scale
        exponent = math.floor(math.log10(scale * self.max_effect or 1))
        decimal_count = int(np.clip(1 - exponent, *self.task.effect_decimal_range))
        if not round(scale * effect, decimal_count):
            return "0"
        return f"{scale * effect:{'+' if self.is_signed else ''},.{decimal_count}f}".replace("-", "−")

    def select_nonzero(self, attributions: Sequence[Attribution]) -> list[Attribution]:
        """Return the attributions whose effect does not round to 0."""
        return [attribution for attribution in attributions if self.format_effect(attribution.effect) != "0"]

    def select_top(self, attributions: Sequence[Attribution]) -> list[Attribution]:
        """Return the first five nonzero attributions, and the first two quarters, which texts often outrank."""
        nonzero = self.select_nonzero(attributions)
        quarters = [attribution for attribution in nonzero if attribution.group.quarter is not None]
        return list(dict.fromkeys([*nonzero[:5], *quarters[:2]]))

    def format_name(self, group: FeatureGroup) -> str:
        hours = "" if group.quarter is None else f", hours {self.quarter_labels[group.quarter]}"
        if group.item_indices:
            return f"{group.modality}, {group.full_name}{hours}"
        if group.kind in ("text", "passage"):
            is_whole_text = not group.key or (group.positions and group.name == "text")
            # In a cohort, a sentence has no position, and its name is its content.
            part = f", {group.name}" if group.positions else f": “{_shorten_text(group.name)}”"
            return f"The {group.modality} text{'' if is_whole_text else part}"
        return {
            "fact": group.name[:1].upper() + group.name[1:].replace("_", " "),
            "vector": f"The {group.modality} vector",
            "region": f"The {group.modality} image, {group.name}",
            "signal": f"The {group.modality} chart, {group.name}",
        }.get(group.kind, group.name + hours)

    def format_value(self, group: FeatureGroup) -> str:
        text = _shorten_text(group.value_text)
        return f"“{text}”" if group.kind in ("text", "passage") else text


def _shorten_text(text: str) -> str:
    return truncate_text(text, _MAX_VALUE_LENGTH)


def _build_variable_rows(
    variables: Sequence[Attribution], attributions: Sequence[Attribution]
) -> list[tuple[Attribution, list[Attribution | None]]]:
    """Pair each of `variables` with its quarters in `attributions`, which are None where it has no value.

    The rows are sorted by their largest absolute effect, descending.
    """
    by_group = {item.group: item for item in attributions}
    rows = [
        (item, [by_group.get(replace(item.group, kind="quarter", quarter=quarter)) for quarter in range(QUARTER_COUNT)])
        for item in variables
    ]
    return sorted(rows, key=lambda row: -max(abs(item.effect) for item in (row[0], *row[1]) if item))


def write_stay_explanation(explanation: StayExplanation, notices: list[str], output_directory: Path) -> None:
    """Write both files for one stay. `notices` are the warnings about the run and the data."""
    run, stay = explanation.run, explanation.stay
    record: dict[str, Any] = {
        "stay_id": stay.id,
        "hours": stay.cutoff if explanation.scores_by_hour else None,
        "label": run.task.outputs[explanation.output_index],
        run.task.score_name: explanation.score,
        "notices": notices,
        "cautions": explanation.cautions,
    }
    for key, attributions in _rank_by_json_key(explanation).items():
        record[key] = [_build_json_entry(item, explanation, shown=item.group.value_text) for item in attributions]
    record["over_time"] = [
        {"hours": hours, run.task.score_name: score, "trained": True}
        for hours, score in explanation.scores_by_hour.items()
    ]
    write_json(output_directory / JSON_FILE_NAME, record)

    context = _build_page_context(explanation, notices, is_signed=True)
    context["threshold"] = run.calibration.thresholds[explanation.output_index] if run.calibration.thresholds else None
    with style.context("default"):
        context["timeline"] = _render_timeline(explanation)
        context["score_history"] = _render_score_history(explanation, context["formatter"], context["threshold"])
        context["overlays"] = [build_overlay(item, stay.window_start) for item in explanation.attention_maps]
    write_page("explanation.html", output_directory / PAGE_FILE_NAME, title=f"Stay {stay.id}", **context)


def write_cohort_explanation(explanation: CohortExplanation, notices: list[str], output_directory: Path) -> None:
    """Write both files for a cohort. `notices` are the warnings about the run and the data."""
    run, output_index = explanation.run, explanation.output_index

    def build_entry(attribution: Attribution) -> dict[str, Any]:
        mean = float(explanation.mean_signed_effects[attribution.group][output_index])
        return _build_json_entry(attribution, explanation, mean_signed_effect=mean)

    record = {"label": run.task.outputs[output_index], "stays": explanation.stay_count, "among": explanation.population}
    entries = {key: list(map(build_entry, ranking)) for key, ranking in _rank_by_json_key(explanation).items()}
    write_json(
        output_directory / JSON_FILE_NAME, record | {"hours": explanation.cutoff_hours, "notices": notices} | entries
    )
    context = _build_page_context(explanation, notices, is_signed=False)
    write_page("explanation_cohort.html", output_directory / PAGE_FILE_NAME, title="Cohort explanation", **context)


def _render_score_history(
    explanation: StayExplanation, formatter: ExplanationFormatter, threshold: float | None
) -> Markup | None:
    """Return the figure of the scores over time, or None if there is only one."""
    if len(explanation.scores_by_hour) < 2:
        return None
    hours, scores = np.array(list(explanation.scores_by_hour.items()), float).T
    figure = Figure(figsize=(2.6, 1.7), facecolor="none")
    axes = figure.add_axes((0.19, 0.23, 0.77, 0.73))
    axes.plot(hours, scores, color="#0072b2", linewidth=1.2, marker="." * (len(hours) < 30), markersize=4)
    axes.plot(hours[-1:], scores[-1:], "o", color="#1b2430", markersize=4.5)
    if threshold is not None:
        axes.axhline(threshold, color="#6b7480", linestyle="--", linewidth=0.8)
    axes.update_datalim([(hours[-1], 0)])
    axes.yaxis.set_major_formatter(lambda value, _: format_number(value * formatter.task.effect_scale))
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.locator_params(nbins=4)
    axes.tick_params(labelsize=8, length=2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Hour of the cut-off", fontsize=8, labelpad=2)
    return render_inline_svg(figure)


def _render_timeline(explanation: StayExplanation) -> Markup | None:
    """An ensemble's models may have different modalities, so each is taken from the first model that has it."""
    modalities: dict[str, FittedModality] = {}
    images: dict[str, list[VisualInput]] = {}
    for model, sample in explanation.samples.items():
        for modality in model.spec.modalities:
            if modality.name in sample.images.keys() - modalities.keys():
                modalities[modality.name], images[modality.name] = modality, sample.images[modality.name]
    figure = build_timeline_figure(explanation.stay, list(modalities.values()), Sample({}, images, {}))
    return render_inline_svg(figure) if figure and explanation.scores_by_hour else None


def _rank_by_json_key(explanation: Explanation) -> dict[str, list[Attribution]]:
    effects, output_index = explanation.effects, explanation.output_index
    return {key: rank_attributions(effects, output_index, kind) for key, kind in _KIND_BY_JSON_KEY.items()}


def _get_window(explanation: Explanation) -> tuple[float, float]:
    """Return the length and the start of the time axis. It ends at 0 for a cohort whose cut-offs differ."""
    window = explanation.run.config.data.window
    cutoff_hours = explanation.stay.cutoff if isinstance(explanation, StayExplanation) else explanation.cutoff_hours
    return window, (cutoff_hours or 0.0) - window


def _build_json_entry(attribution: Attribution, explanation: Explanation, **extra_fields: object) -> dict[str, Any]:
    group = attribution.group
    start, end = group.get_hour_range(*_get_window(explanation))
    entry = {
        "modality": group.modality,
        "name": group.full_name,
        "kind": group.kind,
        "positions": list(group.positions),
    }
    return entry | {"start_hours": start, "end_hours": end, "effect": attribution.effect} | extra_fields


def _build_page_context(explanation: Explanation, notices: list[str], is_signed: bool) -> dict[str, Any]:
    """Return the template variables of both pages. They include a ranking under each of `_KIND_BY_JSON_KEY`."""
    run, rankings = explanation.run, _rank_by_json_key(explanation)
    max_effect = max((abs(attribution.effect) for attribution in rankings["attributions"]), default=0)
    formatter = ExplanationFormatter(
        run.task, explanation.output_index, *_get_window(explanation), max_effect, is_signed
    )
    rows = _build_variable_rows(rankings["variables"], rankings["attributions"])
    context = {"notices": notices, "explanation": explanation, "formatter": formatter, "variable_rows": rows}
    return context | rankings | {"divided_group_count": DIVIDED_GROUP_COUNT}
