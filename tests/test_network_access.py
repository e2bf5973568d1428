"""Encoders are downloaded once. After that, no command connects to anything or runs remote code."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from fake_hub import serve_hub
from synthetic_data import write_cohort
from tiny_models import make_cohort_with_radiographs, make_tiny_text_encoder

from vitimm_core.config.parts import TextEncoderConfig
from vitimm_core.models.common.text import TextEncoderLoader

DOWNLOAD_SCRIPT = """
from vitimm_core import UserError
from vitimm_core.models.common.text import TextEncoderLoader
from vitimm_core.models.common.encoder_files import fetch_architectures
from vitimm_core.models.common.timm_models import create_encoder
from vitimm_core.config.parts import TextEncoderConfig

loader = TextEncoderLoader(TextEncoderConfig(encoder="test/text"))
loader.load_model(), loader.tokenizer
for name in ("hf-hub:test/image", "hf-hub:test/absent", "hf-hub:test/no-weights"):
    try:
        create_encoder(name, True, fetch_architectures([name]), (32, 32), drop_path=0)
    except UserError as error:
        print(repr(error))
"""
TRAIN_SCRIPT = """
import vitimm_core
from importlib.util import find_spec

run = vitimm_core.train(
    "data", modality="cxr", out="run", epochs=1, teacher=0, members=2, device="cpu",
    image={"encoder": "hf-hub:test/image", "size": 32, "blocks": None},
    text={"encoder": "test/text", "tokens": 16, "facts": True},
)
vitimm_core.predict(run, "data")
if find_spec("onnxruntime"):
    vitimm_core.export(run, out="exported")
"""
NETWORK_CALLS = "connect,sendto,sendmsg,sendmmsg"


def save_text_encoder(directory):
    from transformers import BertConfig, BertModel

    make_tiny_text_encoder(directory)
    BertModel(BertConfig.from_pretrained(directory)).save_pretrained(directory)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    import timm
    from transformers import AutoTokenizer

    root_directory = tmp_path_factory.mktemp("hub")
    timm.models.save_for_hf(timm.create_model("test_resnet"), root_directory / "test/image", safe_serialization=True)
    shutil.copytree(root_directory / "test/image", root_directory / "test/no-weights")
    (root_directory / "test/no-weights/model.safetensors").unlink()
    save_text_encoder(text_directory := root_directory / "test/text")
    # Like many clinical BERT models, it has a vocab.txt and no tokenizer.json.
    vocabulary = AutoTokenizer.from_pretrained(text_directory).get_vocab()
    (text_directory / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    (text_directory / "tokenizer.json").unlink()
    with serve_hub(root_directory) as server:
        yield server


@pytest.fixture(scope="module")
def fresh_user(hub, tmp_path_factory):
    """A user with an empty home directory, no opt-out variables, and the huge timeouts of some mirrors."""
    directory = tmp_path_factory.mktemp("machine")
    write_cohort(make_cohort_with_radiographs(directory, facts=True), directory / "data")
    (directory / "home").mkdir()
    removed_names = re.compile(
        r"(HF|ORT|XDG|VITIMM|TRANSFORMERS|USE_HUB|DISABLE)_\w+|\w+_proxy|CI|GITHUB_ACTIONS", re.I
    )
    environment = {name: value for name, value in os.environ.items() if not removed_names.fullmatch(name)}
    environment |= {"HOME": str(directory / "home"), "HF_ENDPOINT": hub.url}
    environment |= dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")

    def run_command(*command):
        return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)

    return SimpleNamespace(directory=directory, run_command=run_command)


@pytest.fixture(scope="module")
def download_result(fresh_user):
    return fresh_user.run_command(sys.executable, "-c", DOWNLOAD_SCRIPT)


def test_encoders_download_under_a_huge_timeout_and_a_failure_names_its_cause(fresh_user, download_result):
    assert download_result.returncode == 0, download_result.stderr
    assert len(list(fresh_user.directory.glob("home/**/snapshots/*/model.safetensors"))) == 2
    absent_message, no_weights_message = download_result.stdout.splitlines()
    assert "Cannot download" in absent_message and "safetensors" not in absent_message
    assert "no weights in safetensors" in no_weights_message


@pytest.mark.usefixtures("download_result")
def test_training_prediction_and_export_attempt_no_connection_after_the_download(hub, fresh_user):
    hub.request_paths.clear()
    # strace also sees native code. It makes each of these calls fail, so nothing could leave.
    tracer = ["strace", "-f", "-qq", "--seccomp-bpf", "-o", "calls.log", f"--trace={NETWORK_CALLS}"]
    tracer += [f"--inject={NETWORK_CALLS}:error=ENETUNREACH"]
    can_trace = shutil.which("strace") and fresh_user.run_command(*tracer, "true").returncode == 0
    command = [*(tracer if can_trace else []), sys.executable, "-c", TRAIN_SCRIPT]
    result = fresh_user.run_command(*command)
    assert result.returncode == 0, result.stderr
    assert (fresh_user.directory / "exported/model.onnx").exists() == bool(find_spec("onnxruntime"))
    assert hub.request_paths == []
    # ONNX Runtime's telemetry stores a device id and an event queue before it uploads anything.
    assert not [path for path in (fresh_user.directory / "home").rglob("*") if "onnxruntime" in path.name.lower()]
    if not can_trace:
        pytest.skip("checking native code needs strace")
    assert "AF_INET" not in (fresh_user.directory / "calls.log").read_text()


def test_a_text_encoder_never_asks_for_hub_kernels(tmp_path, monkeypatch):
    from transformers import PreTrainedModel

    save_text_encoder(tmp_path)
    requested_values = []
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, value, *__, **___: requested_values.append(value))
    TextEncoderLoader(TextEncoderConfig(encoder=str(tmp_path), frozen=False)).load_model()
    assert requested_values == [False]
