"""Measure the faithfulness and the speed of explanations: `python benchmarks/faithfulness.py RUN DATA`.

For each test stay, k quarters of variables are ablated together: those with the largest attributions, those with
the most attention, and random ones. The table gives the mean absolute change in the prediction. For k = 1 the
attributions win by construction, so only the rows with a larger k are informative.
"""

import argparse
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from vitimm_core import Run, explain
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.api.inference import build_inputs, select_cohort
from vitimm_core.explanation.ablation import (
    SamplesByModel,
    compute_ablation_effects,
    rank_attributions,
    score_ablations,
)
from vitimm_core.explanation.attention import AttentionMap, compute_attention_maps, find_attention_model
from vitimm_core.explanation.cohort import select_held_out_stays
from vitimm_core.explanation.feature_groups import QUARTER_COUNT, FeatureGroup
from vitimm_core.sources.preparation import open_data

ABLATION_SIZES = (1, 3, 5, 10)
RANDOM_RANKING_COUNT = 10
TIMED_STAY_COUNT = 5


def compute_quarter_attention(attention_map: AttentionMap, groups: list[FeatureGroup]) -> dict[FeatureGroup, float]:
    """Return the mean attention on each of the quarters `groups` that is in the chart of `attention_map`."""
    modality = attention_map.modality
    if not (layout := modality.layout):
        return {}
    width, height = modality.renderer.panel_size
    heatmap = attention_map.upsample_heatmap()[: layout.row_count * height, : layout.column_count * width]
    grid_shape = (layout.row_count, layout.column_count * QUARTER_COUNT)
    means = adaptive_avg_pool2d(torch.from_numpy(heatmap)[None], grid_shape).reshape(-1, QUARTER_COUNT)
    panel_indices = {key: layout.series[index].panel for key, index in layout.series_indices.items()}
    return {
        group: float(means[panel_indices[group.key[0], group.key[1]], group.quarter])
        for group in groups
        if group.modality == modality.name and group.key in panel_indices
    }


def rank_by_attention(
    run: Run, samples: SamplesByModel, output_index: int, groups: list[FeatureGroup]
) -> list[FeatureGroup] | None:
    """Sort `groups` by descending attention, or return None if `run` has none.

    Ties keep the order of `groups`. They are common, as a panel of one patch has equal attention in all quarters.
    """
    if not (model := find_attention_model(run)):
        return None
    attention: dict[FeatureGroup, float] = {}
    for attention_map in compute_attention_maps(model, samples[model], output_index):
        attention |= compute_quarter_attention(attention_map, groups)
    return sorted(groups, key=lambda group: -round(attention.get(group, 0), 5))


def measure_score_changes(run: Run, samples: SamplesByModel, rng: np.random.Generator) -> dict[str, np.ndarray] | None:
    """Return each ranking method's absolute change for each of `ABLATION_SIZES`, or None for too few quarters."""
    scores, effects = compute_ablation_effects(run, samples)
    output_index = run.task.select_top_output(scores)
    groups = [attribution.group for attribution in rank_attributions(effects, output_index, "quarter")]
    if len(groups) <= max(ABLATION_SIZES):
        return None
    random_rankings = [[groups[index] for index in rng.permutation(len(groups))] for _ in range(RANDOM_RANKING_COUNT)]
    rankings_by_method = {"attributions": [groups], "random": random_rankings}
    if attention_ranking := rank_by_attention(run, samples, output_index, random_rankings[0]):
        rankings_by_method["attention"] = [attention_ranking]
    changes = {}
    for method, rankings in rankings_by_method.items():
        ablations = [ranking[:size] for ranking in rankings for size in ABLATION_SIZES]
        ablated_scores = score_ablations(run, samples, ablations)[:, output_index]
        changes[method] = np.abs(scores[output_index] - ablated_scores).reshape(len(rankings), -1).mean(0)
    return changes


def print_table(results: list[dict[str, np.ndarray]], scale: float) -> None:
    columns = {name: scale * np.array([result[name] for result in results]) for name in results[0]}
    columns |= {f"attributions − {name}": columns["attributions"] - columns[name] for name in list(columns)[1:]}
    print("| Removed | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 1) + "|")
    for index, size in enumerate(ABLATION_SIZES):
        row = [column[:, index] for column in columns.values()]
        cells = [f"{values.mean():.2f} ± {values.std(ddof=1) / len(values) ** 0.5:.2f}" for values in row]
        print(f"| {size} | " + " | ".join(cells) + " |")


def print_explain_times(run: Run, data_path: Path, stay_ids: list[str]) -> None:
    seconds = []
    for stay_id in stay_ids:
        with tempfile.TemporaryDirectory() as directory:
            start_time = perf_counter()
            explain(run, data_path, stay=stay_id, out=Path(directory) / "out")
            seconds.append(perf_counter() - start_time)
    print(
        f"One stay, from the data to the page, with the run loaded: median {np.median(seconds):.1f} s, "
        f"maximum {max(seconds):.1f} s ({len(stay_ids)} stays; threads: {torch.get_num_threads()})."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--stays", type=int, default=100)
    arguments = parser.parse_args()

    run, rng = Run(arguments.run), np.random.default_rng(0)
    dataset = open_data(CommandArguments.parse(data=arguments.data).build_data_spec(run.config.data.hours))
    inputs = build_inputs(run, select_cohort(run, dataset))
    indices, population = select_held_out_stays(run, inputs[run.reference_model])
    indices = rng.permutation(indices)[: arguments.stays]
    stay_samples = ({model: inputs[model].samples[index] for model in run.models} for index in indices)
    results = [changes for samples in stay_samples if (changes := measure_score_changes(run, samples, rng))]
    print(
        f"Mean absolute change in {run.task.effect_unit.format(subject='the label')} ± standard error, over "
        f"{len(results)} random stays of {population} ({len(indices) - len(results)} more had too few values).\n"
    )
    print_table(results, run.task.effect_scale)
    print()
    stay_ids = inputs[run.reference_model].cohort.stays["stay_id"].iloc[indices[:TIMED_STAY_COUNT]].tolist()
    print_explain_times(run, arguments.data, stay_ids)


if __name__ == "__main__":
    main()
