"""Boosted trees with their featurizer, as an `Estimator`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from vitimm_core.data.concurrency import prefetch_chunks
from vitimm_core.modalities.samples import Sample, SampleDataset
from vitimm_core.models.common.device_context import Device
from vitimm_core.models.common.estimator import FUSED, Estimator
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.text_features import TextFeaturizer
from vitimm_core.models.trees.boosting import BOOSTERS_FILE, FoldBoosters, predict_held_out
from vitimm_core.models.trees.featurizer import TabularFeaturizer
from vitimm_core.models.trees.lightgbm_runtime import get_thread_count
from vitimm_core.tasks.splits import FOLD_COUNT, assign_group_folds

if TYPE_CHECKING:
    import torch
    from onnxscript import ir

    from vitimm_core.training.context import TrainContext


class GradientBoostingEstimator(Estimator):
    """Predicts the mean of the logits of all folds' boosters."""

    def __init__(self, featurizer: TabularFeaturizer, boosters: FoldBoosters) -> None:
        self.spec, self.featurizer, self.boosters = featurizer.spec, featurizer, boosters

    @classmethod
    def fit(cls, context: TrainContext) -> Self:
        spec, train = context.spec, context.train
        featurizer = TabularFeaturizer(spec, context.text_featurizer, load_pretrained=True)
        table, folds = featurizer.transform(train.samples, out_of_fold=True), assign_group_folds(train.patient_groups)
        seed, primary_mask = spec.config.training.seed, featurizer.build_primary_feature_mask(table.shape[1])
        boosters = FoldBoosters.fit(
            table, train.targets, folds, spec.task, seed, primary_mask, featurizer.has_several_cutoffs
        )
        return cls(featurizer, boosters)

    @classmethod
    def load(cls, directory: Path, spec: ModelSpec, device: Device) -> Self:
        text_featurizer = TextFeaturizer.load(directory, spec, device)
        featurizer = TabularFeaturizer(spec, text_featurizer, load_pretrained=False)
        if featurizer.image_encoders:
            from vitimm_core.models.common.weights import load_weights

            load_weights(featurizer.image_encoders, directory)
        return cls(featurizer, FoldBoosters.load(directory / BOOSTERS_FILE))

    def save(self, directory: Path) -> None:
        self.boosters.save(directory / BOOSTERS_FILE)
        if self.featurizer.image_encoders:
            from vitimm_core.models.common.weights import save_weights

            save_weights(self.featurizer.image_encoders, directory)
        if self.featurizer.text_modalities:
            self.featurizer.text_featurizer.save(directory)

    @classmethod
    def copy_for_sharing(cls, run_directory: Path, output_directory: Path) -> None:
        FoldBoosters.load(run_directory / BOOSTERS_FILE).remove_feature_ranges().save(output_directory / BOOSTERS_FILE)

    def compute_embeddings(self, samples: SampleDataset) -> dict[str, np.ndarray]:
        """Trees have no hidden layer, so the fused features are their table, and a modality's are its columns."""
        table, names = self.featurizer.transform(samples), self.featurizer.list_column_inputs(samples[0])
        embeddings = {name: table[:, names == name] for name in dict.fromkeys(names.tolist())}
        return embeddings | {FUSED: table}

    def predict_logits(self, samples: Sequence[Sample]) -> np.ndarray:
        logits, thread_count, tables = [], get_thread_count(), self.featurizer.iter_tables(samples)
        # Summarizing charts uses one core, and takes about as long as the trees.
        for table in prefetch_chunks(tables) if thread_count > 1 and not self.spec.needs_torch else tables:
            fold_logits = [self.boosters.predict_fold(table, fold, thread_count) for fold in range(FOLD_COUNT)]
            logits.append(np.mean(fold_logits, axis=0))
        return self.spec.task.combine_output_logits(np.concatenate(logits))

    def predict_out_of_fold(self, samples: Sequence[Sample], folds: np.ndarray) -> np.ndarray:
        table = self.featurizer.transform(samples, out_of_fold=True)
        logits = predict_held_out(self.boosters.predict_fold, table, folds)
        return self.spec.task.combine_output_logits(logits)

    def get_image_encoders(self) -> list[torch.nn.Module]:
        return []  # the featurizer encodes each distinct image once

    def build_onnx_inputs(self, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        from vitimm_core.models.trees.export import TABLE_INPUT

        return {TABLE_INPUT: self.featurizer.transform(samples)}

    def get_onnx_module(self) -> torch.nn.Module:
        from vitimm_core.models.trees.export import TreeEnsemblePlaceholder

        return TreeEnsemblePlaceholder(self.boosters, self.spec.task)

    def finalize_onnx_graph(self, graph: ir.Graph) -> None:
        from vitimm_core.models.trees.export import insert_trees

        insert_trees(graph, self.boosters)
