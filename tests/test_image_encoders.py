"""Image encoders in transformers' format, frozen encoders, and the `build_encoder` hook."""

import json
import shutil
import signal
from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from synthetic_data import make_cohort
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import UserError
from vitimm_core.config.train import resolve_config
from vitimm_core.config.vision import VisionConfig
from vitimm_core.errors import TrainingInterrupted
from vitimm_core.explanation.attention import compute_attention_maps
from vitimm_core.modalities.fitted_modality import FittedModality, fit_modality
from vitimm_core.modalities.modality import Modality
from vitimm_core.models.common.encoder_files import fetch_architectures
from vitimm_core.models.common.frozen_images import FrozenImageEncoder
from vitimm_core.models.common.plugin_backbone import PluginBackbone
from vitimm_core.models.common.transformers_models import TransformersBackbone
from vitimm_core.models.common.weights import read_tensors
from vitimm_core.runs.export.inputs import make_synthetic_samples
from vitimm_core.storage.csv import read_csv
from vitimm_core.training import loop

VIT_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
TEXT_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
MLP_SIZE = {"intermediate_size": 16}
SETTINGS = {"members": 2, "hidden": 16, "teacher": 0, "epochs": 3, "batch_size": 16, "device": "cpu", "workers": 0}

# A bright square, at a random position, marks the stays whose lactate is high. Every fifth stay has no image.
SCAN_PLUGIN = """
import numpy as np
from vitimm_core import hookimpl

@hookimpl
def load(stay):
    lactate = stay.events[stay.events["variable"] == "Lactate"]["value"]
    return None if int(stay.id) % 5 == 0 else (int(stay.id), bool(lactate.iloc[-3:].mean() > 12))

@hookimpl
def render(data):
    rng = np.random.default_rng(data[0])
    pixels, (row, column) = rng.integers(0, 100, (32, 48), np.uint8), rng.integers(0, 20, 2)
    pixels[row : row + 12, column : column + 12] += np.uint8(150 * data[1])
    return pixels
"""
ENCODER_HOOK = """
from torch import nn

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm, self.unused = nn.Conv2d(3, 7, 5, 2), nn.LazyBatchNorm1d(), nn.Linear(2, 2)
        self.tied = self.convolution

    def forward(self, images):
        assert images.shape[1:] == (3, 32, 48)
        # input check
        return self.norm(self.convolution(images).relu().view(images.shape[0], 7, -1).amax(2))

@hookimpl
def build_encoder(options):
    return Encoder()
"""
FIGURE_HOOK = """
from matplotlib.figure import Figure

@hookimpl
def render():
    return Figure(figsize=(1, 1))
"""
LIST_HOOK = "@hookimpl\ndef render():\n    return [np.zeros((8, 8))]\n"
CXR_PRESETS = "from vitimm_cxr import PRESETS\n"
DINOV2, VIT_TINY = "facebook/dinov2-small", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.fixture(scope="module")
def frames():
    return make_cohort(100)


def write_plugin(directory, encoder_hook=""):
    (directory / "scan.py").write_text(SCAN_PLUGIN + encoder_hook)
    return f"scan={directory / 'scan.py'}"


def save_model(directory, model):
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}')
    return directory


def save_dinov2(directory):
    torch.manual_seed(0)
    return save_model(directory, transformers.Dinov2Model(transformers.Dinov2Config(**VIT_SIZES)))


def make_modality(**settings):
    config = VisionConfig(size=(48, 32), **settings)
    return FittedModality.model_construct(name="scan", size=48, vision_config=config, layout=None)


def load_backbone(name):
    architecture = fetch_architectures([str(name)])[str(name)]
    return TransformersBackbone(make_modality(encoder=str(name)), architecture, pretrained=True, drop_path=0).eval()


def read_tensor(path, name_suffix):
    return next(tensor for name, tensor in read_tensors(path)[0].items() if name.endswith(name_suffix))


def read_probabilities(run_directory):
    return read_csv(run_directory / "predictions.csv").set_index("stay_id")["probability"].astype(float)


def assert_predictions_match_training(run_directory, frames, plugin):
    expected = read_probabilities(run_directory)
    actual = vitimm_core.predict(run_directory, frames, modality=plugin).set_index("stay_id")["probability"].dropna()
    assert len(actual) >= 80 and actual.nunique() > 5
    assert actual.to_numpy() == pytest.approx(expected[actual.index].to_numpy(), abs=1e-5)


def compute_held_out_auroc(run_directory):
    """Return the AUROC over the validation and test stays that have an image."""
    from sklearn.metrics import roc_auc_score

    table = pd.read_csv(run_directory / "predictions.csv").query("split != 'train' and stay_id % 5 > 0")
    return roc_auc_score(table["label"], table["probability"])


def get_attention_method_and_shape(run):
    model = run.reference_model
    (sample,) = make_synthetic_samples(model.spec, 1)
    (attention_map,) = compute_attention_maps(model, sample, 0)
    assert attention_map.heatmap.max() == 1
    return attention_map.method, attention_map.heatmap.shape


@pytest.fixture
def encoded_counts(monkeypatch):
    """The number of images in each call of a frozen encoder that the cache did not serve."""
    counts, encode = [], FrozenImageEncoder._encode_uncached

    def count_and_encode(self, images):
        counts.append(len(features := encode(self, images)))
        return features

    monkeypatch.setattr(FrozenImageEncoder, "_encode_uncached", count_and_encode)
    return counts


@pytest.mark.parametrize(
    ("class_name", "config_values", "grid_shape"),
    [
        ("ViTForImageClassification", VIT_SIZES | MLP_SIZE, (4, 6)),
        ("Dinov2WithRegistersModel", VIT_SIZES, (4, 6)),
        ("ViTMAEModel", VIT_SIZES | MLP_SIZE, (4, 6)),
        ("ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, (4, 6)),
        ("SwinModel", {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}, (4, 6)),
        ("CLIPModel", {"vision_config": VIT_SIZES | MLP_SIZE, "text_config": TEXT_SIZES | MLP_SIZE}, (4, 6)),
        ("SiglipModel", {"vision_config": VIT_SIZES | MLP_SIZE, "text_config": TEXT_SIZES | MLP_SIZE}, (4, 6)),
    ],
)
def test_a_transformers_model_gives_its_own_features_of_a_non_square_image(
    tmp_path, class_name, config_values, grid_shape
):
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**config_values)).eval()
    backbone = load_backbone(save_model(tmp_path, model))
    pixels = torch.randint(256, (2, 32, 48, 3), dtype=torch.uint8)
    images = (pixels.permute(0, 3, 1, 2) / 255 - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5
    arguments = {} if class_name.startswith(("ResNet", "Dinov2")) else {"interpolate_pos_encoding": True}
    if class_name == "ViTMAEModel":
        model.config.mask_ratio, arguments["noise"] = 0.0, torch.arange(24.0).expand(2, -1)
    states = getattr(model, "vision_model", model.base_model)(images, **arguments).last_hidden_state
    expected = states.permute(0, 2, 3, 1) if states.ndim == 4 else states[:, -24:].unflatten(1, grid_shape)
    torch.testing.assert_close(backbone.compute_feature_map(pixels), expected, atol=1e-4, rtol=1e-4)
    assert backbone(pixels).shape == (2, 16)


@pytest.mark.parametrize(
    ("config_values", "message"),
    [
        ({"model_type": "bert"}, "reads input_ids, not images"),
        ({"model_type": "custom", "auto_map": {"AutoModel": "code.Model"}}, "runs no code from a repository"),
        ({"model_type": "detr", "is_encoder_decoder": True}, "a decoder or a task head"),
        ({"model_type": "videomae"}, "reads videos"),
        ({"quantization_config": {}}, "quantised"),
        ({"num_hidden_layers": 3, "out_features": None, "out_indices": None, "stage_names": None}, r"lack \d+ tensors"),
    ],
)
def test_an_unusable_transformers_model_is_refused_with_the_cause(tmp_path, config_values, message):
    config_path = save_dinov2(tmp_path) / "config.json"
    config = {} if "model_type" in config_values else json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | config_values))
    with pytest.raises(UserError, match=message):
        load_backbone(f"local-dir:{tmp_path}")


def test_an_encoder_without_safetensors_or_without_a_config_is_refused(tmp_path):
    (save_dinov2(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="no weights in safetensors"):
        load_backbone(tmp_path)
    with pytest.raises(UserError, match=r"has no file .*absent/config\.json"):
        load_backbone(tmp_path / "absent")


def test_a_fine_tuned_transformers_model_is_stored_shows_its_attention_and_can_be_frozen_by_init(frames, tmp_path):
    plugin, scan = write_plugin(tmp_path), {"encoder": str(save_dinov2(tmp_path / "encoder")), "size": [48, 32]}
    run = vitimm_core.train(frames, modality=plugin, scan=scan | {"blocks": 1}, out=tmp_path / "run", **SETTINGS)
    shutil.rmtree(tmp_path / "encoder")
    assert_predictions_match_training(tmp_path / "run", frames, plugin)
    assert not [name for name in read_tensors(tmp_path / "run/weights.safetensors")[0] if ".layer.1." in name]
    assert get_attention_method_and_shape(run) == ("class token", (4, 6))

    save_dinov2(tmp_path / "encoder")
    settings = SETTINGS | {"modality": plugin, "scan": {"frozen": True}, "epochs": 1}
    vitimm_core.train(frames, init=run, out=tmp_path / "frozen", **settings)
    paths = ("encoder/model.safetensors", "run/weights.safetensors", "frozen/weights.safetensors")
    pretrained, fine_tuned, frozen = (read_tensor(tmp_path / path, "layernorm.weight") for path in paths)
    assert torch.equal(frozen, fine_tuned) and not torch.equal(frozen, pretrained)


def test_a_frozen_encoder_encodes_each_image_once_for_all_runs_and_keeps_its_weights(frames, tmp_path, encoded_counts):
    plugin, encoder_directory = write_plugin(tmp_path), save_dinov2(tmp_path / "encoder")
    scan = {"encoder": str(encoder_directory), "size": [48, 32], "frozen": True}
    settings = SETTINGS | {"modality": plugin, "scan": scan}
    run = vitimm_core.train(frames, out=tmp_path / "network", **settings | {"teacher": 0.6})
    vitimm_core.train(frames, out=tmp_path / "trees", model="trees", **settings)
    pretrained = read_tensor(encoder_directory / "model.safetensors", "layernorm.weight")
    shutil.rmtree(encoder_directory)
    for name in ("network", "trees"):
        assert_predictions_match_training(tmp_path / name, frames, plugin)
        assert compute_held_out_auroc(tmp_path / name) > 0.9
        assert torch.equal(read_tensor(tmp_path / name / "weights.safetensors", "layernorm.weight"), pretrained)
    assert sum(encoded_counts) == 80
    assert get_attention_method_and_shape(run) == ("gradient", (4, 6))

    if find_spec("onnxruntime"):  # `export` raises unless the graph, from pixels, reproduces the run's scores
        vitimm_core.export(tmp_path / "network", out=tmp_path / "exported")
        inputs = json.loads((tmp_path / "exported/model.json").read_text())["inputs"]
        assert inputs["scan.pixels"]["shape"] == ["stays", 32, 48, 3]


def test_a_frozen_encoder_reads_a_chart_by_panel(frames, tmp_path):
    chart = {"encoder": str(save_dinov2(tmp_path / "encoder")), "frozen": True, "size": [64, 32]}
    vitimm_core.train(frames, modality="clinical", chart=chart, out=tmp_path / "run", **SETTINGS)
    assert_predictions_match_training(tmp_path / "run", frames, ())


def test_a_plugins_encoder_learns_from_scratch_and_replaces_the_encoder_settings(frames, tmp_path, capsys):
    plugin = write_plugin(tmp_path, ENCODER_HOOK)
    scan = {"size": [48, 32], "encoder": "absent/never-fetched", "blocks": 2}
    vitimm_core.train(
        frames, modality=plugin, scan=scan, fine_tune=0.0, out=tmp_path / "run", **SETTINGS | {"epochs": 8}
    )
    assert "with these modalities: fine_tune, scan.encoder, scan.blocks." in capsys.readouterr().out
    assert compute_held_out_auroc(tmp_path / "run") > 0.95
    assert_predictions_match_training(tmp_path / "run", frames, plugin)

    if find_spec("onnxruntime"):
        write_plugin(tmp_path, ENCODER_HOOK.replace("# input check", "if images.max() > 1: raise ValueError"))
        with pytest.raises(UserError, match="includes the module from build_encoder of: scan"):
            vitimm_core.export(tmp_path / "run", modality=plugin, out=tmp_path / "exported")

    write_plugin(tmp_path)
    with pytest.raises(UserError, match="build_encoder hook, which the plugin no longer has"):
        vitimm_core.predict(tmp_path / "run", frames, modality=plugin)


def test_a_frozen_plugin_encoder_resumes_with_its_first_weights_and_loads_without_pretrained(
    frames, tmp_path, monkeypatch
):
    hook = f"""
from torch import from_numpy, nn

@hookimpl
def build_encoder(pretrained):
    with open({str(tmp_path / "calls.txt")!r}, "a") as file:
        print(pretrained, file=file)
    model = nn.Sequential(nn.Conv2d(3, 4, 5, 2), nn.BatchNorm2d(4), nn.Dropout(0.5))
    model[0].bias.data += from_numpy(np.load({str(tmp_path / "offset.npy")!r}))
    return model
"""
    plugin = write_plugin(tmp_path, hook)
    settings = SETTINGS | {"modality": plugin, "scan": {"size": 32, "frozen": True}, "resume": True}
    np.save(tmp_path / "offset.npy", np.zeros(4, "f4"))
    vitimm_core.train(frames, out=tmp_path / "uninterrupted", **settings)
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        patch.setattr(loop, "defer_signals", lambda: nullcontext([signal.SIGTERM]))
        vitimm_core.train(frames, out=tmp_path / "resumed", **settings)
    assert not [
        name for name in read_tensors(tmp_path / "resumed/checkpoints/model.safetensors")[0] if "backbone" in name
    ]
    np.save(tmp_path / "offset.npy", np.ones(4, "f4"))
    vitimm_core.train(frames, out=tmp_path / "resumed", **settings)
    assert read_probabilities(tmp_path / "resumed").equals(read_probabilities(tmp_path / "uninterrupted"))
    assert_predictions_match_training(tmp_path / "resumed", frames, plugin)
    calls = (tmp_path / "calls.txt").read_text().split()
    assert calls[:3] == ["True"] * 3 and calls[-1] == "False"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("None", "it returned None. Return an instance of torch.nn.Module"),
        ("nn.Flatten", "it returned the class Flatten"),
        ("nn.Flatten(0)", r"returned a torch.float32 tensor of shape \(9216,\)"),
        ("nn.AdaptiveMaxPool2d(1, return_indices=True)", "returned a tuple"),
        ("nn.Conv2d(1, 4, 3)", r"images of shape \(2, 3, 32, 48\), its module raised RuntimeError"),
        ("nn.BatchNorm2d(3, track_running_stats=False)", "depend on the other images of the batch"),
    ],
)
def test_a_wrong_plugin_encoder_is_refused_with_the_cause(tmp_path, expression, message):
    plugin = write_plugin(tmp_path, f"from torch import nn\n@hookimpl\ndef build_encoder():\n    return {expression}")
    with pytest.raises(UserError, match=f"The plugin 'scan' failed in build_encoder: .*{message}"):
        PluginBackbone(make_modality(), Modality(plugin), pretrained=True)


@pytest.mark.parametrize(
    ("hooks", "settings", "values", "expected"),
    [
        (SCAN_PLUGIN, {}, {}, (VIT_TINY, False, 128)),
        (SCAN_PLUGIN, {}, {"frozen": True, "blocks": 4}, (DINOV2, True, 224)),
        (SCAN_PLUGIN + LIST_HOOK, {}, {}, (DINOV2, True, 224)),
        (SCAN_PLUGIN + LIST_HOOK, {}, {"size": 112}, (DINOV2, True, 112)),
        (SCAN_PLUGIN + LIST_HOOK, {}, {"frozen": False}, (VIT_TINY, False, 128)),
        (SCAN_PLUGIN + LIST_HOOK, {}, {"encoder": "resnet18"}, ("resnet18", False, 128)),
        (SCAN_PLUGIN + LIST_HOOK + ENCODER_HOOK, {}, {}, (VIT_TINY, False, 128)),
        (SCAN_PLUGIN + FIGURE_HOOK, {}, {}, (VIT_TINY, False, 128)),
        (SCAN_PLUGIN + CXR_PRESETS, {}, {}, (DINOV2, True, 224)),
        (SCAN_PLUGIN + CXR_PRESETS, {}, {"blocks": 4}, (VIT_TINY, False, 128)),
        (SCAN_PLUGIN + CXR_PRESETS, {}, {"pretrained": False}, (VIT_TINY, False, 128)),
        (SCAN_PLUGIN + CXR_PRESETS, {"legacy_plugins": True}, {}, (VIT_TINY, False, 128)),
    ],
    ids=lambda value: "plugin" if isinstance(value, str) else str(value),
)
def test_the_default_encoder_is_frozen_for_lists_and_radiographs_unless_a_setting_chooses_one(
    tmp_path, hooks, settings, values, expected
):
    (tmp_path / "scan.py").write_text(hooks)
    config = resolve_config({"modality": f"scan={tmp_path / 'scan.py'}", "scan": values, **settings})
    (plugin,) = Modality.list_from_config(config)
    fitted = fit_modality(plugin, lambda: [("1", (1, True))], config)
    assert (fitted.vision_config.encoder, fitted.is_frozen, fitted.size) == expected


def test_a_plugin_encoder_that_is_shared_between_calls_is_refused(tmp_path):
    hook = "from torch import nn\nMODEL = nn.Conv2d(3, 4, 3)\n@hookimpl\ndef build_encoder():\n    return MODEL"
    plugin = Modality(write_plugin(tmp_path, hook))
    PluginBackbone(make_modality(), plugin, pretrained=True)
    with pytest.raises(UserError, match="Create the module inside the hook"):
        PluginBackbone(make_modality(), plugin, pretrained=True)
