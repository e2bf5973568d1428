"""How one modality is rendered and encoded."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt

PANEL_VIT = "panel_vit"
"""The name of the default chart encoder."""
PANEL_MLP = "panels"
"""The name of the chart encoder of format 1."""
CHART_ENCODERS = (PANEL_VIT, PANEL_MLP)
"""Any other name is that of a timm or a transformers model."""
PRETRAINED_PANEL_SIZE = (16, 16)

Side = Annotated[int, Field(ge=16, le=4096)]


class VisionConfig(BaseModel, extra="forbid", frozen=True):
    """Set for all charts with `chart.KEY`, all other images with `image.KEY`, or one modality with `MODALITY.KEY`."""

    encoder: str = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    pretrained: bool = True
    frozen: bool = False
    """Whether the encoder keeps its weights, so that each image's features are computed once and cached."""
    blocks: PositiveInt | None = None
    """The number of ViT blocks to keep. For a chart with no explicit `encoder`, it selects ViT-tiny."""
    width: int = Field(default=64, ge=8, le=1024, multiple_of=4)
    depth: int = Field(default=2, ge=1, le=24)
    copies: int = Field(default=2, ge=1, le=64)
    """The panel transformer's channels, its blocks, and how many independent copies of it the sub-networks share."""
    size: Side | tuple[Side, Side] | None = None
    """The side of a square image, or (width, height), in pixels. If None, a chart's follows from its panels."""
    panel: tuple[PositiveInt, PositiveInt] | None = None
    """A panel's width and height, in pixels. If None, charts with fewer panels get larger ones."""
    style: Literal["filled", "lines"] = "filled"
    scale: Literal["rank", "zscore"] = "rank"
    pooling: Literal["panels", "mean"] = "panels"
    waveform_panels: bool = True
    """Whether the core adds panels of each waveform's rhythm and spectrum."""

    @property
    def shape(self) -> tuple[int, int] | None:
        """`size` as (height, width)."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size and self.size[::-1]
