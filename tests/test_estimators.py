"""The boundary around the estimators, the names that they store, and the text feature cache."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from synthetic_data import FAST_SETTINGS, make_cohort, write_cohort
from tiny_models import make_cohort_with_radiographs, make_tiny_text_encoder, no_report  # noqa: F401
from training_helpers import CPU, build_seeded_network, make_train_context

import vitimm_core
from vitimm_core.config.parts import TextEncoderConfig
from vitimm_core.config.presets import read_model_presets
from vitimm_core.models.common.frozen_text import FrozenTextEncoder
from vitimm_core.models.common.text import TextEncoderLoader
from vitimm_core.storage.tensor_names import get_stored_name

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

CORE_DIRECTORY = Path(vitimm_core.__file__).parent
MODEL_NAMES = set(read_model_presets())
MODEL_PACKAGES = tuple(f"vitimm_core.models.{presets.package}" for presets in read_model_presets().values())


def find_model_specific_lines(source):
    """Return the lines that test for a model's name or import a model's own code, which a test of its class needs."""
    line_numbers = set()
    for node in ast.walk(ast.parse(source)):
        operands = []
        match node:
            case ast.Compare() | ast.MatchValue():
                operands = list(ast.walk(node))
            case ast.Dict(keys=keys):
                operands = keys
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if any((prefix + alias.name).startswith(MODEL_PACKAGES) for alias in aliases):
                    line_numbers.add(node.lineno)
        if any(isinstance(operand, ast.Constant) and operand.value in MODEL_NAMES for operand in operands):
            line_numbers.add(node.lineno)
    return sorted(line_numbers)


def list_imported_modules(script):
    command = [sys.executable, "-c", f"{script}\nimport sys\nprint(*sys.modules)"]
    return subprocess.check_output(command, text=True).splitlines()[-1].split()


@pytest.mark.parametrize(
    "source",
    [
        "name != 'trees'",
        "name in ('metra', 'medfuse')",
        "{'vitimm': 1}[name]",
        "from vitimm_core.models.fusion.network import FusionNetwork",
        "from vitimm_core.models import trees",
    ],
)
def test_the_search_finds_each_form_of_branch(source):
    assert find_model_specific_lines(source) == [1]


def test_only_a_models_own_subpackage_refers_to_its_name_or_classes():
    model_directories = {CORE_DIRECTORY / "models" / presets.package for presets in read_model_presets().values()}
    model_directories.add(CORE_DIRECTORY / "pretraining")  # of the fusion network's chart encoder
    paths = [path for path in CORE_DIRECTORY.rglob("*.py") if path.parent not in model_directories]
    line_numbers = {path: find_model_specific_lines(path.read_text(encoding="utf-8")) for path in paths}
    assert {path: numbers for path, numbers in line_numbers.items() if numbers} == {}


def test_the_registry_gives_every_definition_without_importing_torch():
    script = "from vitimm_core.models.registry import get_model_definition\n"
    modules = list_imported_modules(script + f"list(map(get_model_definition, {MODEL_NAMES}))")
    assert set(MODEL_PACKAGES) <= set(modules)
    assert "torch" not in modules


def test_prediction_imports_no_training_code_and_without_text_no_text_encoder(tmp_path):
    data = str(write_cohort(make_cohort(40, facts=True), tmp_path / "data"))
    script = "import vitimm_core\n"
    for model in MODEL_NAMES:
        run = vitimm_core.train(data, modality="clinical", model=model, out=tmp_path / model, **FAST_SETTINGS)
        script += f"vitimm_core.predict({str(run.folder)!r}, {data!r})\n"
        assert not (run.folder / "text").exists()
    modules = list_imported_modules(script)
    assert "transformers" not in modules
    assert {f"{package}.estimator" for package in MODEL_PACKAGES} <= set(modules)
    assert [name for name in modules if name.startswith("vitimm_core.") and "training" in name.split(".")] == []


def test_building_a_network_derives_a_new_spec_and_a_spec_cannot_be_mutated(tmp_path):
    text = make_tiny_text_encoder(tmp_path / "text")
    context = make_train_context(
        make_cohort(facts=True), tmp_path, modality="clinical", **FAST_SETTINGS | {"text": text}
    )
    assert (build_seeded_network(context).spec.text_feature_count, context.spec.text_feature_count) == (8, 0)
    with pytest.raises(ValidationError, match="frozen"):
        context.spec.text_feature_count = 8


def test_the_fine_tune_factor_applies_to_pretrained_encoders_and_to_the_text_model_with_its_projection(tmp_path):
    settings = FAST_SETTINGS | {"text": make_tiny_text_encoder(tmp_path / "text") | {"frozen": False}}
    frames = make_cohort_with_radiographs(tmp_path, facts=True)
    network = build_seeded_network(make_train_context(frames, tmp_path, modality=["clinical", "cxr"], **settings))
    groups = network.get_parameter_groups(0.25)
    assert [group["learning_rate_factor"] for group in groups] == [1, 0.25]
    names = {parameter: name for name, parameter in network.named_parameters()}
    prefixes = ("image_encoders.cxr-image.backbone.", "text_model.", "projection.text_model.")
    prefixes += ("image_encoders.clinical-image.transformer.", "image_encoders.clinical-image.readout.")
    assert [names[parameter] for parameter in groups[0]["params"]] == [
        name for name in names.values() if not name.startswith(prefixes)
    ]
    assert [names[parameter] for parameter in groups[1]["params"]] == [
        name for name in names.values() if name.startswith(prefixes)
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("image_encoders.my-image-image.head.feature_layer.weight", "pictures.my-image-picture.head.keep.weight"),
        ("projection.text_model.weight", "projection.language.weight"),
        ("text_model.bottleneck.position_embedding", "language.bottleneck.position_embedding"),
        ("image_encoder.backbone.model.bottleneck.std", "image.backbone.model.bottleneck.std"),
    ],
)
def test_our_attributes_are_stored_under_their_old_names_and_a_librarys_are_not_translated(name, expected):
    assert get_stored_name(name) == expected


def test_a_cached_text_is_not_encoded_again_in_another_cohort(tmp_path, monkeypatch):
    config = TextEncoderConfig(**make_tiny_text_encoder(tmp_path))
    compute_features, encoded_texts = FrozenTextEncoder._compute_features, []

    def record_texts(encoder, texts):
        encoded_texts.append(texts)
        return compute_features(encoder, texts)

    monkeypatch.setattr(FrozenTextEncoder, "_compute_features", record_texts)
    encoders = [FrozenTextEncoder(TextEncoderLoader(config), CPU) for _ in range(3)]
    for encoder, texts in zip(
        encoders, (["age 70", "age 80"], ["age 80", "age 90"], ["age 70", "age 90"]), strict=True
    ):
        encoder.preload(texts)
    assert (encoders[2].encode(["age 70"]) == encoders[0].encode(["age 70"])).all()
    assert (encoders[2].encode(["age 90"]) == encoders[1].encode(["age 90"])).all()
    assert encoded_texts == [["", "age 70", "age 80"], ["age 90"]]
    assert "model" not in vars(encoders[2])
    assert not torch.equal(*torch.from_numpy(encoders[2].encode(["age 70", "age 90"])))
