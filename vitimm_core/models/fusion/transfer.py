"""Which tensors of a fusion network have an axis of panels, facts or outputs, for `--init`."""

from collections import defaultdict

from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.models.common.backbone import make_image_key
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.transfer import AxisMap, expand_pairs, match_keys, match_outputs
from vitimm_core.models.fusion.chart_encoder import ChartEncoder
from vitimm_core.models.fusion.network import FusionNetwork
from vitimm_core.models.fusion.panel_head import FEATURES_PER_PANEL
from vitimm_core.rendering.series_matching import match_panels


def build_axis_maps(network: FusionNetwork, init_spec: ModelSpec) -> dict[str, list[AxisMap]]:
    """Return the argument of `load_matching_weights`. It may name tensors that `network` lacks."""
    spec, maps = network.spec, defaultdict[str, list[AxisMap]](list)
    outputs = match_outputs(spec, init_spec)
    for name in ("output.weight", "output.bias"):
        maps[name].append(AxisMap(2, outputs))
    facts = match_keys(
        *([(name.casefold(), kind) for name, kind in item.fact_encoder.list_features()] for item in (spec, init_spec))
    )
    maps["fact_readout.weight"] = [AxisMap(1, facts), AxisMap(2, outputs)]
    maps["fact_mlp.0.weight"].append(AxisMap(1, facts, clears_others=True))
    init_modalities = {modality.name: modality for modality in init_spec.modalities}
    for modality in spec.visual_modalities:
        encoder_name = f"image_encoders.{make_image_key(modality.name)}"
        for name, axis in (("pooled_weight", 2), ("panel_weight", 3), ("bias", 2)):
            maps[f"{encoder_name}.readout.{name}"].append(AxisMap(axis, outputs))
        if modality.name in init_modalities:
            for name, axis_map in _map_panel_axes(network, modality, init_modalities[modality.name]).items():
                maps[name].append(axis_map)
    return maps


def _map_panel_axes(network: FusionNetwork, modality: FittedModality, init: FittedModality) -> dict[str, AxisMap]:
    key = make_image_key(modality.name)
    encoder, prefix = network.image_encoders[key], f"image_encoders.{key}"
    if not (modality.layout and init.layout and hasattr(encoder, "head")):
        return {}
    layouts = modality.layout, init.layout
    empty_cells = (range(len(layout.panels), layout.row_count * layout.column_count) for layout in layouts)
    panels = match_panels(*layouts) | dict(zip(*empty_cells, strict=False))
    maps = {
        f"{prefix}.panel_position_embedding": AxisMap(2, panels),
        f"{prefix}.transformer.panel_gain": AxisMap(1, panels),
        f"{prefix}.transformer.panel_embedding": AxisMap(1, panels),
        f"{prefix}.transformer.panel_bias": AxisMap(0, panels),
        f"{prefix}.readout.panel_weight": AxisMap(1, panels),
    }
    is_same_grid = len(modality.layout.panels) == len(init.layout.panels) and all(
        new == old for new, old in panels.items()
    )
    if modality.is_list or modality.is_frozen:  # their further layers mix or standardize all panels' features
        unmatched = [
            name
            for name in network.state_dict()
            if name.startswith((f"poolings.{key}.", f"projection.{key}.", f"{prefix}.standardization."))
        ]
        return maps | ({} if is_same_grid else dict.fromkeys(unmatched, AxisMap(0, {})))
    features = expand_pairs(panels, FEATURES_PER_PANEL)
    if isinstance(encoder, ChartEncoder):
        features |= {index: index for index in range(-2 * encoder.transformer.width, 0)}
    is_same_encoder = modality.uses_panel_transformer == init.uses_panel_transformer
    return maps | {f"projection.{key}.weight": AxisMap(1, features if is_same_encoder else {}, clears_others=True)}
