"""Exporting LightGBM boosters as ONNX's TreeEnsembleRegressor operator."""

from __future__ import annotations

from collections import defaultdict
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from vitimm_core.models.trees.boosting import FoldBoosters
from vitimm_core.tasks.base import Task

if TYPE_CHECKING:
    from onnxscript import ir

TABLE_INPUT = "table"
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class TreeEnsemblePlaceholder(nn.Module):
    """Traces as an operator without trees, which `insert_trees` fills in. Tracing their attributes is very slow."""

    def __init__(self, boosters: FoldBoosters, task: Task) -> None:
        super().__init__()
        self.attributes, self.task = {"boosters_id": str(id(boosters))}, task

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor]:
        table, operator = batch[TABLE_INPUT], "ai.onnx.ml::TreeEnsembleRegressor"
        shape = (table.shape[0], len(self.task.outputs))
        logits = torch.onnx.ops.symbolic(
            operator, [table], {**self.attributes}, dtype=table.dtype, shape=shape, version=3
        )
        return (self.task.combine_output_tensor(logits),)


def insert_trees(graph: ir.Graph, boosters: FoldBoosters) -> None:
    """Give the placeholder of `boosters` in `graph` its trees."""
    from onnxscript import ir

    for node in graph:
        if "boosters_id" in node.attributes and node.attributes["boosters_id"].value == str(id(boosters)):
            del node.attributes["boosters_id"]
            for attribute in ir.convenience.convert_attributes(build_ensemble_attributes(boosters)):
                node.attributes[attribute.name] = attribute


def build_ensemble_attributes(fold_boosters: FoldBoosters) -> dict[str, Any]:
    """Return the operator's attributes. It has one target per output: the mean of that output's boosters."""
    attributes: dict[str, list[Any]] = defaultdict(list)
    tree_ids = count()
    _add_tree(attributes, next(tree_ids), {"leaf_value": 0.0}, 0, 1)  # the operator needs at least one tree
    for output_index, boosters in enumerate(fold_boosters.boosters):
        for booster in boosters:
            for tree in booster.dump_model()["tree_info"]:
                _add_tree(attributes, next(tree_ids), tree["tree_structure"], output_index, len(boosters))
    thresholds = _round_down_to_float32(attributes["nodes_values"])
    return {**attributes, "nodes_values": thresholds, "n_targets": len(fold_boosters.boosters)}


def _add_tree(
    attributes: dict[str, list[Any]], tree_id: int, root: dict[str, Any], output_index: int, booster_count: int
) -> None:
    nodes = [root]  # grows during the loop, which is a breadth-first traversal
    for node_id, node in enumerate(nodes):
        is_leaf = "leaf_value" in node
        values = {
            "nodes_treeids": tree_id,
            "nodes_nodeids": node_id,
            "nodes_modes": "LEAF" if is_leaf else "BRANCH_LEQ",
            "nodes_featureids": node.get("split_feature", 0),
            "nodes_values": node.get("threshold", 0.0),
            "nodes_truenodeids": 0 if is_leaf else len(nodes),
            "nodes_falsenodeids": 0 if is_leaf else len(nodes) + 1,
            "nodes_missing_value_tracks_true": int(not is_leaf and _routes_nan_left(node)),
        }
        if is_leaf:
            values |= {"target_treeids": tree_id, "target_nodeids": node_id, "target_ids": output_index}
            values["target_weights"] = node["leaf_value"] / booster_count
        else:
            nodes += [node["left_child"], node["right_child"]]
        for name, value in values.items():
            attributes[name].append(value)


def _routes_nan_left(node: dict[str, Any]) -> bool:
    """In a column that had no NaN in training, LightGBM treats NaN as zero and ignores `default_left`."""
    return node["default_left"] if node["missing_type"] == "NaN" else node["threshold"] >= 0


def _round_down_to_float32(thresholds: list[float]) -> list[float]:
    """Rounding to the nearest float32 could raise a threshold, and send an input that equals the result left."""
    exact = np.clip(thresholds, -_FLOAT32_MAX, _FLOAT32_MAX)
    rounded = exact.astype(np.float32)
    is_above = rounded > exact
    rounded[is_above] = np.nextafter(rounded[is_above], np.float32(-np.inf))
    return rounded.tolist()
