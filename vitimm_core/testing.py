"""Test utilities for plugin authors: the contract checks, and a plugin's exact pixels, text and features.

A `plugin` is an installed name, NAME=FILE.py or a module. Further keyword arguments are its options.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from vitimm_core.chart import Chart
from vitimm_core.concepts.units import are_units_equivalent
from vitimm_core.config.train import TrainConfig, resolve_config
from vitimm_core.console import print_message
from vitimm_core.errors import UserError
from vitimm_core.modalities.codec import UnsupportedValueError, decode_value, encode_value
from vitimm_core.modalities.fitted_modality import FittedModality, fit_modality
from vitimm_core.modalities.modality import Modality
from vitimm_core.rendering.scaled_chart import ChartMismatches
from vitimm_core.stay import Stay

type Plugin = str | ModuleType

CHECKS_WITHOUT_DATA = ["signatures", "absent data"]
_DATA_CHECKS = ["image size and type", "input unchanged", "equal pixels", "fixed axes", "no figure left open", "worker"]
_FEATURE_CHECKS = ["feature size and values", "equal features"]
_ENCODER_IMAGE_COUNT = 4


class _PluginOutput(NamedTuple):
    pixels: np.ndarray | None
    text: str
    features: np.ndarray | None


def draw(
    plugin: Plugin, stay: Stay, train: Sequence[Stay] = (), preset: str = "small", **options: Any
) -> np.ndarray | None:
    """Return the model's uint8 pixels for `stay`, with shape (height, width, 3), or None if there is no image.

    If `render` returns lists, the shape is (image_count, height, width, 3).
    The statistics are fitted on the stays `train`, or by default on `stay` itself.
    """
    return _fit_and_run(plugin, stay, train, preset, options).pixels


def tell(plugin: Plugin, stay: Stay, train: Sequence[Stay] = (), preset: str = "small", **options: Any) -> str:
    """Return the plugin's text for `stay`, or "". The parameters are those of `draw`."""
    return _fit_and_run(plugin, stay, train, preset, options).text


def compute_features(
    plugin: Plugin, stay: Stay, train: Sequence[Stay] = (), preset: str = "small", **options: Any
) -> np.ndarray | None:
    """Return the float32 vectors of `encode_features`, with shape (vector_count, feature_count), or None.

    The parameters are those of `draw`.
    """
    return _fit_and_run(plugin, stay, train, preset, options).features


def check_modality(
    plugin: Plugin, stays: Sequence[Stay] | None = None, preset: str = "small", **options: Any
) -> list[str]:
    """Run the contract checks, and return the names of those that passed. A failure raises `UserError`.

    `stays` defaults to a few stays of the synthetic cohort. If none of them has the modality, only the checks in
    `CHECKS_WITHOUT_DATA` run.
    """
    modality, config = _import_modality(plugin, preset, options)
    passed = run_contract_checks(modality, config, _select_synthetic_stays(modality) if stays is None else stays)
    if passed == CHECKS_WITHOUT_DATA:
        print_message(f"No stay has '{modality.name}', so only {' and '.join(passed)} were checked. Pass `stays`.")
    return passed


def run_contract_checks(modality: Modality, config: TrainConfig, stays: Sequence[Stay]) -> list[str]:
    """Like `check_modality`, for a plugin that is already imported."""
    from joblib.externals.loky import ProcessPoolExecutor

    def check(condition: bool, message: str, stay: Stay) -> None:
        if not condition:
            raise UserError(f"The plugin '{modality.name}' violates the contract on stay {stay.id}: {message}.")

    initial_figures, empty_stay = _get_open_figures(), Stay("with no data")
    check(modality.load(empty_stay) is None, "load must return None when a stay lacks the modality", empty_stay)
    if (fitted := _fit_on_stays(modality, config, stays)) is None:
        return list(CHECKS_WITHOUT_DATA)

    outputs = []
    output_hooks = "render, describe or encode_features" if fitted.feature_count else "render or describe"
    for stay in stays:
        data = modality.load(copy := deepcopy(stay))
        is_unchanged = copy.events.equals(stay.events) and (copy.studies, copy.facts) == (stay.studies, stay.facts)
        check(is_unchanged, "load changed its input", stay)
        snapshot = _encode_if_supported(data)
        outputs.append(_transform_data(modality, fitted, data, stay))
        check(_encode_if_supported(data) == snapshot, f"{output_hooks} changed its input", stay)
        difference = _find_difference(outputs[-1], *_run_hooks(modality, fitted, [stay]))
        check(not difference, f"its {difference} differs for equal input", stay)
        check(_has_fixed_axes(modality, fitted, data, stay), "a panel's limits or guides vary by stay", stay)
        check(_get_open_figures() <= initial_figures, "render left a matplotlib figure open", stay)
    passed = CHECKS_WITHOUT_DATA + _DATA_CHECKS + (_FEATURE_CHECKS if fitted.feature_count else [])
    if fitted.has_encoder_hook and (pixels := [output.pixels for output in outputs if output.pixels is not None]):
        _check_encoder(modality, fitted, pixels)
        passed.append("encoder")
    with ProcessPoolExecutor(1) as executor:
        worker_outputs = executor.submit(_run_hooks, modality, fitted, stays).result()
    for stay, output, worker_output in zip(stays, outputs, worker_outputs, strict=True):
        difference = _find_difference(output, worker_output)
        check(not difference, f"its {difference} differs in a worker process", stay)
    return passed


def _check_encoder(modality: Modality, fitted: FittedModality, stay_pixels: Sequence[np.ndarray]) -> None:
    """Run the module of `build_encoder` on the plugin's own images, and build it again as loading a run does."""
    import torch

    from vitimm_core.models.common.plugin_backbone import PluginBackbone

    assert fitted.vision_config
    images = [image for pixels in stay_pixels for image in (pixels if fitted.is_list else [pixels])]
    batch = torch.from_numpy(np.stack(images[:_ENCODER_IMAGE_COUNT]))
    encoder, reloaded = (PluginBackbone(fitted, modality, flag) for flag in (fitted.vision_config.pretrained, False))
    with modality.wrap_hook_errors("build_encoder"), torch.no_grad():
        if not (features := encoder.eval()(batch)).isfinite().all():
            raise UserError("its module returned NaN or infinite features for the plugin's own images.")
        reloaded.load_state_dict(encoder.state_dict())
        if not _are_features_close(features.numpy(), reloaded.eval()(batch).numpy()):
            raise UserError(
                "with pretrained=False and the same state dict, its module returns other features, so a stored run "
                "would predict differently. Let `pretrained` change only parameters and buffers."
            )


def _import_modality(plugin: Plugin, preset: str, options: dict[str, Any]) -> tuple[Modality, TrainConfig]:
    if isinstance(plugin, ModuleType):
        target = plugin.__name__ if plugin.__package__ else plugin.__file__
        plugin = f"{plugin.__name__.rpartition('.')[2].strip('_')}={target}"
    config = resolve_config({"modality": [plugin], "preset": preset, plugin.partition("=")[0]: options})
    return Modality.from_config(plugin, config), config


def _fit_on_stays(modality: Modality, config: TrainConfig, stays: Sequence[Stay]) -> FittedModality | None:
    pairs = [(stay, data) for stay in stays if (data := modality.load(deepcopy(stay))) is not None]
    if not pairs:
        return None
    loaded, hours = [(stay.id, data) for stay, data in pairs], [stay.cutoff for stay, _ in pairs]
    if not config.data.is_sliding:
        config, hours = config.replace_settings(hours=stays[0].window), [max(hour, stays[0].window) for hour in hours]
    return fit_modality(modality, lambda: loaded, config, sample_hours=hours)


def _fit_and_run(
    plugin: Plugin, stay: Stay, train: Sequence[Stay], preset: str, options: dict[str, Any]
) -> _PluginOutput:
    modality, config = _import_modality(plugin, preset, options)
    fitted = _fit_on_stays(modality, config, train or [stay])
    return _run_hooks(modality, fitted, [stay])[0] if fitted else _PluginOutput(None, "", None)


def _run_hooks(modality: Modality, fitted: FittedModality, stays: Sequence[Stay]) -> list[_PluginOutput]:
    """Pass the loaded data through the cache's codec, so that it is read-only as in training."""
    outputs = []
    for stay in stays:
        data = modality.load(deepcopy(stay))
        if encoded := _encode_if_supported(data):
            data = decode_value(memoryview(encoded))
        outputs.append(_transform_data(modality, fitted, data, stay))
    return outputs


def _transform_data(modality: Modality, fitted: FittedModality, data: Any, stay: Stay) -> _PluginOutput:
    mismatches = ChartMismatches()
    images, features, text = fitted.transform(modality, data, stay.id, stay.cutoff, stay.window, mismatches)
    for index, unit in mismatches.units:
        if fitted.layout and not are_units_equivalent(unit, (series := fitted.layout.series[index]).unit, series.name):
            raise UserError(
                f"The plugin '{modality.name}' failed in render on stay {stay.id}: '{series.name}' is in {unit} here, "
                f"and in {series.unit} in the training stays. Convert the values to one unit."
            )
    pixels = np.stack([fitted.rasterize_input(image) for image in images]) if images else None
    return _PluginOutput(pixels if pixels is None or fitted.is_list else pixels[0], text, features)


def _has_fixed_axes(modality: Modality, fitted: FittedModality, data: Any, stay: Stay) -> bool:
    """The layout takes a panel's axes from the first training stay, and would silently ignore other values."""
    layout = fitted.layout
    if not layout or data is None:
        return True
    charts = modality.render(data, fitted.render_shape, fitted.stats, stay.id).items
    expected_axes = {}
    for series in layout.series:
        fixed = layout.panels[series.panel]
        expected_axes[fixed.name.casefold()] = (series.values, fixed.x_limits, fixed.guides)
    return all(
        actual is None or list(actual) == list(expected)
        for chart in charts
        if isinstance(chart, Chart)
        for panel in chart.panels
        if (axes := expected_axes.get(panel.name.casefold()))
        for actual, expected in zip((panel.limits, panel.x_limits, panel.guides), axes, strict=True)
    )


def _find_difference(first: _PluginOutput, second: _PluginOutput) -> str:
    """Return the name of the first part in which the outputs differ, or ""."""
    are_equal = {
        "image": np.array_equal(np.asarray(first.pixels), np.asarray(second.pixels)),
        "text": first.text == second.text,
        "feature vector": _are_features_close(first.features, second.features),
    }
    return next((name for name, is_equal in are_equal.items() if not is_equal), "")


def _are_features_close(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    """Allow for rounding: a model's sums depend on the thread count, which may differ in a worker process."""
    if first is None or second is None or first.shape != second.shape:
        return first is second
    return np.allclose(first, second, rtol=1e-4, atol=1e-5 * np.nanmean(np.abs(first)), equal_nan=True)


def _encode_if_supported(data: Any) -> bytes | None:
    """Unsupported data is not cached, so each hook gets a newly loaded copy and may modify it."""
    with suppress(UnsupportedValueError):
        return encode_value(data)
    return None


def _get_open_figures() -> set[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return set(pyplot.get_fignums()) if pyplot else set()


def _select_synthetic_stays(modality: Modality) -> list[Stay]:
    from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
    from vitimm_core.sources.preparation import DataSpec, open_data

    dataset = open_data(DataSpec())
    stays = iter_visible_stays(dataset, range(len(dataset.stays)), Cutoff(facts=tuple(dataset.fact_names)))
    return [next(stays), *islice(modality.filter_present_stays(stays), 8)]
