"""Starting a fusion network's chart encoders from pretrained weights."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vitimm_core.console import print_message
from vitimm_core.errors import BadFile
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.initial_scales import match_pretrained_panels
from vitimm_core.modalities.pretraining_manifest import PretrainingManifest
from vitimm_core.modalities.samples import SampleDataset
from vitimm_core.models.common.device_context import disable_tf32
from vitimm_core.models.common.weights import WEIGHTS_FILE, read_tensors
from vitimm_core.models.fusion.chart_encoder import ChartEncoder
from vitimm_core.models.fusion.linear_probe import ProbeColumns, fit_probe
from vitimm_core.models.fusion.network import FusionNetwork
from vitimm_core.tasks.splits import assign_group_folds
from vitimm_core.tasks.subsampling import select_evenly
from vitimm_core.training.context import TrainContext

_BATCH_SIZE = 128
_MAX_PROBE_SAMPLE_COUNT = 12_000
_PANEL_TENSORS = ("panel_gain", "panel_embedding")


@dataclass
class _PretrainedChart:
    """One chart's encoder, and the heads of pretraining, whose first axis is that of the copies.

    Its features are the heads' outputs: the outcomes, the pooled forecasts, and then each panel's.
    """

    modality: FittedModality
    encoder: ChartEncoder
    is_pretrained: np.ndarray
    """A mask of the grid's cells. The shared layers also read the other panels."""
    pooled_weight: Tensor
    pooled_bias: Tensor
    panel_weight: Tensor
    outcome_count: int

    @property
    def panel_columns(self) -> np.ndarray:
        """The indices of the panels' features, as panels × features."""
        indices = np.arange(len(self.is_pretrained) * self.panel_weight.shape[2])
        return self.pooled_weight.shape[2] + indices.reshape(len(self.is_pretrained), -1)

    def compute_features(self, samples: SampleDataset, context: Tensor) -> np.ndarray:
        """Return samples × features, averaged over the copies. A sample without this chart gets the others' mean."""
        table = np.full((len(samples), self.panel_columns.max() + 1), np.nan, np.float32)
        for start in range(0, len(samples), _BATCH_SIZE):
            images = [sample.images.get(self.modality.name) for sample in samples[start : start + _BATCH_SIZE]]
            if indices := [start + index for index, items in enumerate(images) if items]:
                pixels = self.modality.rasterize_inputs([items[0] for items in images if items])
                states = self.encoder.compute_states(torch.from_numpy(pixels).to(context.device), context[indices])
                panel_outputs = (states.panels @ self.panel_weight[:, None]).flatten(2)
                outputs = torch.cat([states.pooled @ self.pooled_weight + self.pooled_bias, panel_outputs], 2)
                table[indices] = outputs.mean(0).cpu().numpy()
        is_absent = np.isnan(table[:, 0])
        table[is_absent] = 0 if is_absent.all() else table[~is_absent].mean(0)
        return table

    def set_readout(self, coefficients: np.ndarray, mean: np.ndarray) -> None:
        """Make the readout the product of `coefficients` (features × outputs) and the features minus `mean`."""
        readout, weight = self.encoder.readout, self.pooled_weight.new_tensor(coefficients)
        assert readout
        pooled_weight = weight[: self.pooled_weight.shape[2]]
        readout.pooled_weight.copy_(self.pooled_weight @ pooled_weight)
        readout.panel_weight.copy_(
            self.panel_weight[:, None] @ weight[len(pooled_weight) :].unflatten(0, self.panel_columns.shape)
        )
        readout.bias.copy_(self.pooled_bias @ pooled_weight - weight.new_tensor(mean @ coefficients))


@torch.no_grad()
def start_from_pretrained(network: FusionNetwork, context: TrainContext, names: list[str]) -> np.ndarray:
    """Load the pretrained weights of the charts `names`, and make the network equal to their linear probe.

    Return the probe's logits for the training samples (samples × outputs), each from a fit without its patient.
    They are NaN for the samples beyond `_MAX_PROBE_SAMPLE_COUNT`.
    """
    assert context.pretraining_directory
    train, spec, device = context.train, context.spec, context.device_context.device
    charts = [_load_chart(network.to(device), name, context.pretraining_directory) for name in names]
    indices = select_evenly(np.arange(len(train.samples)), _MAX_PROBE_SAMPLE_COUNT)
    samples, groups = train.samples.select_samples(indices), train.patient_groups[indices]
    facts = np.array([spec.fact_encoder.encode(values) for values in samples.get_facts()], np.float32)
    with disable_tf32():
        patient_context = network.patient_context(torch.from_numpy(facts).to(device))
        tables = [chart.compute_features(samples, patient_context) for chart in charts]
    starts = np.cumsum([0, *(table.shape[1] for table in tables)])
    fact_names = [name for name, _ in spec.fact_encoder.list_features()] if network.fact_readout else []
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    weights = group_sizes[group_indices] ** -0.5  # a patient's samples are not independent
    table, columns = np.hstack([*tables, facts[:, : len(fact_names)]]), _assign_columns(charts, starts, fact_names)
    probe = fit_probe(table, columns, train.targets[indices], weights, assign_group_folds(groups), spec.task)

    for chart, (start, stop) in zip(charts, pairwise(starts), strict=True):
        chart.set_readout(probe.coefficients[start:stop], probe.mean[start:stop])
    fact_coefficients = probe.coefficients[starts[-1] :]
    if network.fact_readout:
        network.fact_readout.weight.copy_(torch.from_numpy(fact_coefficients))
    assert network.output.bias is not None
    network.output.weight.zero_()
    network.output.bias.copy_(torch.from_numpy(probe.intercepts - probe.mean[starts[-1] :] @ fact_coefficients))
    logits = np.full(train.targets.shape, np.nan)
    logits[indices] = spec.task.combine_output_logits(probe.held_out_logits)
    return logits


def _assign_columns(charts: list[_PretrainedChart], starts: np.ndarray, fact_names: list[str]) -> ProbeColumns:
    """`starts` has the first column of each chart's features, and then of the facts' features `fact_names`."""
    fact_columns = starts[-1] + np.arange(len(fact_names))
    variables = [fact_columns[np.array(fact_names) == name] for name in dict.fromkeys(fact_names)]
    outcomes, pooled, pretrained, others = [], [], [], [fact_columns]
    for chart, start in zip(charts, starts, strict=False):
        outcomes.append(start + np.arange(chart.outcome_count))
        pooled.append(start + np.arange(chart.outcome_count, chart.pooled_weight.shape[2]))
        pretrained.append(start + chart.panel_columns[chart.is_pretrained].ravel())
        others.append(start + chart.panel_columns[~chart.is_pretrained].ravel())
        variables += list(start + chart.panel_columns)
    return ProbeColumns(np.concatenate(outcomes), list(map(np.concatenate, (pooled, pretrained, others))), variables)


def _load_chart(network: FusionNetwork, name: str, directory: Path) -> _PretrainedChart:
    modality, encoder = (
        next(item for item in network.spec.modalities if item.name == name),
        network.get_chart_encoder(name),
    )
    assert modality.layout
    manifest, copy_count = PretrainingManifest.load(directory), encoder.transformer.copy_count
    matches, state = match_pretrained_panels(modality.layout, manifest.layout), encoder.transformer.state_dict()
    stored = read_tensors(directory / WEIGHTS_FILE)[0]
    tensors = {key: tensor[:copy_count].to(network.output.weight.device) for key, tensor in stored.items()}
    try:
        for key in state.keys() - {"panel_bias"}:
            tensor = tensors[f"transformer.{key}"]
            if key in _PANEL_TENSORS:
                state[key] += tensor.mean(1, keepdim=True)
                state[key][:, list(matches)] = tensor[:, list(matches.values())]
            else:
                state[key].copy_(tensor)
        pooled_weight, pooled_bias = (
            torch.cat([tensors[f"outcome_head.{kind}"], tensors[f"pooled_head.{kind}"]], 2)
            for kind in ("weight", "bias")
        )
    except (KeyError, IndexError, RuntimeError) as error:
        raise BadFile(
            directory / WEIGHTS_FILE, "it does not match its manifest. Restore it, or pretrain again."
        ) from error
    print_message(f"{name}: {len(matches)} of {len(modality.layout.panels)} panels start from pretrained weights.")
    is_pretrained = np.isin(np.arange(len(state["panel_bias"])), list(matches))
    heads = pooled_weight, pooled_bias, tensors["panel_head.weight"]
    return _PretrainedChart(modality, encoder, is_pretrained, *heads, len(manifest.outcomes))
