"""The names under which weights files and checkpoints store tensors. They stay fixed when an attribute is renamed."""

from collections.abc import Iterable, Mapping

# From an attribute of one of our `nn.Module`s to its stored spelling. Any other is stored as it is.
_STORED_ATTRIBUTES = {
    "auxiliary_layer": "read",
    "bottleneck": "narrow",
    "fact_mlp": "facts",
    "feature_layer": "keep",
    "feature_mean": "centre",
    "feature_scale": "spread",
    "hidden_layer": "mix",
    "image_encoder": "image",
    "image_encoders": "pictures",
    "input_embedding": "embed",
    "output_projection": "merge",
    "panel_position_embedding": "places",
    "position_embedding": "positions",
    "series_encoder": "series",
    "std": "sd",
    "text_adapters": "texts",
    "text_model": "language",
}
# These hold a timm or transformers model, whose own tensor names are never translated.
_LIBRARY_ATTRIBUTES = ("model", "text_model")


def get_stored_name(name: str) -> str:
    """Return the stored spelling of a `state_dict` key.

    >>> get_stored_name("image_encoders.cxr-image.backbone.std")
    'pictures.cxr-picture.backbone.sd'
    """
    attribute, dot, remainder = name.partition(".")
    if remainder and attribute not in _LIBRARY_ATTRIBUTES:
        remainder = get_stored_name(remainder)
    if attribute.endswith("-image"):  # a modality's key in a `ModuleDict`
        attribute = attribute.removesuffix("image") + "picture"
    return _STORED_ATTRIBUTES.get(attribute, attribute) + dot + remainder


def rename_to_stored[Value](state_dict: Mapping[str, Value]) -> dict[str, Value]:
    """Return `state_dict` with stored names as its keys."""
    return {get_stored_name(name): tensor for name, tensor in state_dict.items()}


def rename_from_stored[Value](tensors: Mapping[str, Value], state_dict_keys: Iterable[str]) -> dict[str, Value]:
    """Return `tensors` keyed by `state_dict_keys`. A stored name that matches none of them is kept as it is."""
    keys_by_stored_name = {get_stored_name(key): key for key in state_dict_keys}
    return {keys_by_stored_name.get(name, name): tensor for name, tensor in tensors.items()}
