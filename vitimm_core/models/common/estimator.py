"""The interface through which the rest of the core trains, stores and runs a model. It imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np

from vitimm_core.modalities.samples import Sample, SampleDataset
from vitimm_core.models.common.device_context import Device
from vitimm_core.models.common.spec import ModelSpec

if TYPE_CHECKING:
    import torch
    from onnxscript import ir

    from vitimm_core.training.context import TrainContext

FUSED = "fused"
"""The key of the features of all inputs, among those of each modality."""

AttentionMethod = Literal["class token", "patches", "windows", "gradient"]
type ImageKey = tuple[str, int]
"""A modality's name, and an index into its list in `Sample.images`."""


class Estimator(Protocol):
    """A fitted model. The flags of `spec.definition` say which of the last three methods it implements."""

    spec: ModelSpec
    """The spec to store with the run: the experiment's, plus what `fit` learned about the encoders."""

    @classmethod
    def fit(cls, context: TrainContext) -> Self:
        """Train on `context.train`. Only this method imports training code, so that prediction does not."""

    @classmethod
    def load(cls, directory: Path, spec: ModelSpec, device: Device) -> Self:
        """Load the files that `save` wrote to the run directory. Nothing is downloaded."""

    def save(self, directory: Path) -> None:
        """Write the weights, and the text encoder if there is one, to the run directory."""

    @classmethod
    def copy_for_sharing(cls, run_directory: Path, output_directory: Path) -> None:
        """Copy what `save` wrote besides tensors and the text encoder, without any single patient's values."""
        return

    def compute_embeddings(self, samples: SampleDataset) -> dict[str, np.ndarray]:
        """Return samples × features for each modality, for `FACTS` and for `FUSED`. An absent input has NaN."""

    def predict_logits(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return uncalibrated logits, or standardized values for regression, as samples × outputs."""

    def get_image_encoders(self) -> list[torch.nn.Module]:
        """Return the modules that run a backbone on every image of a batch, which is the first argument of each."""

    def build_onnx_inputs(self, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        """Return the exported model's inputs. Each array has one row per sample."""

    def get_onnx_module(self) -> torch.nn.Module:
        """Return the module to trace. It maps those inputs to a tuple whose first item is the logits."""

    def finalize_onnx_graph(self, graph: ir.Graph) -> None:
        """Add to the traced `graph` whatever `get_onnx_module` left out."""
        return

    def predict_out_of_fold(self, samples: Sequence[Sample], folds: np.ndarray) -> np.ndarray:
        """Like `predict_logits`, for the training samples, each by the models fitted without its fold in `folds`."""
        raise NotImplementedError

    def compute_image_attention(
        self, sample: Sample, image_keys: Sequence[ImageKey], output_index: int
    ) -> list[tuple[AttentionMethod, np.ndarray]]:
        """Return, for each of `image_keys`, the method and a heatmap (rows × columns, from 0 to 1) that covers it."""
        raise NotImplementedError

    def compute_text_attention(self, sample: Sample) -> list[tuple[str, np.ndarray]]:
        """Return each text as the encoder reads it, with each token's attention at the index of its last character."""
        raise NotImplementedError
