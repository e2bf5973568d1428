import os
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import synthetic_data
from loose_plugins import LOAD_HOOK, PLUGIN_IMPORTS, format_hook, write_plugin_file
from PIL import Image

import vitimm_core
from vitimm_core import UserError, preview
from vitimm_core.models.fusion.collator import FusionCollator


def read_pixels(path):
    return np.asarray(Image.open(path))


def test_the_pixels_are_those_that_training_gives_the_model(tmp_path, monkeypatch):
    data = synthetic_data.make_cohort(60)
    data["stays"]["died"] = data["stays"]["died"].where(np.arange(60) % 4 > 0)
    data["stays"]["end"] = np.where(np.arange(60) % 7, 100, 30)
    pd.DataFrame({"stay_id": range(50), "fold": ["train"] * 40 + ["test"] * 10}).to_csv(tmp_path / "s.csv", index=False)
    flags = {"modality": ["clinical", write_plugin_file(tmp_path)], "splits": f"{tmp_path / 's.csv'}:fold", "hours": 40}
    training_pixels, collate = {"clinical": set(), "mine": set()}, FusionCollator.__call__

    def record_pixels(self, samples, rngs=None):
        batch = collate(self, samples, rngs)
        for name in training_pixels:
            training_pixels[name].update(
                image.numpy().tobytes() for image in batch.get(f"{name}.pixels", ()) if not rngs
            )
        return batch

    monkeypatch.setattr(FusionCollator, "__call__", record_pixels)
    preview(data, stay="41", out=tmp_path / "preview", **flags, **synthetic_data.FAST_SETTINGS)
    run = vitimm_core.train(data, out=tmp_path / "run", **flags, **synthetic_data.FAST_SETTINGS)
    preview(data, stay="41", out=tmp_path / "from-run", run=run.folder, modality=flags["modality"][1])
    for name in training_pixels:
        assert read_pixels(tmp_path / "preview" / f"{name}.png").tobytes() in training_pixels[name]
        assert np.array_equal(
            *(read_pixels(tmp_path / directory / f"{name}.png") for directory in ("preview", "from-run"))
        )
    with pytest.raises(UserError, match="takes 'hours' from the run"):
        preview(data, stay="41", out=tmp_path / "from-run", run=run.folder, hours=24)


@pytest.mark.parametrize("watch", [False, True])
def test_a_list_is_one_contact_sheet_and_vectors_are_summarized(data_directory, tmp_path, monkeypatch, watch):
    def interrupt_watcher(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(time, "sleep", interrupt_watcher)
    render = format_hook("render()", "return [np.full((4, 4, 3), (red, 0, 9), np.uint8) for red in range(5)]")
    encode = format_hook("encode_features()", "return [[-2, np.nan, 1], [0, 0, 7.5]]")
    charts = format_hook("render(data)", "return [Chart([Panel('a', [Series('a', [x], data[:1])])]) for x in (1, 30)]")
    plugins = [
        write_plugin_file(tmp_path, LOAD_HOOK, render, encode),
        write_plugin_file(tmp_path, LOAD_HOOK, charts, name="charts"),
    ]
    page = preview(
        data_directory, modality=plugins, stay="1", out=tmp_path / "out", watch=watch, mine={"size": [40, 20]}
    )
    sheet = read_pixels(tmp_path / "out" / "mine.png")
    tiles = [np.argwhere((sheet == (red, 0, 9)).all(2)) for red in range(5)]
    corners = [tuple(tile[0]) for tile in tiles]
    assert corners == sorted(corners) and [tuple(np.ptp(tile, 0) + 1) for tile in tiles] == [(20, 40)] * 5
    assert len({sheet[top - 15 : top, left : left + 20].tobytes() for top, left in corners}) == 5  # the numbers
    for phrase in ("a list of 5", "mine: 2 vectors of 3 features, range -2 to 7.5, with 1 missing.", "chart, number 2"):
        assert phrase in page.read_text()


def test_one_unlabelled_stay_outside_the_cohort_is_shown(tmp_path):
    data = synthetic_data.make_cohort(1)
    data["stays"] = pd.DataFrame({"stay_id": ["0"], "end": [30]})
    page = preview(data, modality="clinical", stay=0, out=tmp_path).read_text()
    assert "Not in the cohort" in page and "No training stay has" in page
    assert read_pixels(tmp_path / "clinical.png").std() > 0


def test_an_absent_modality_has_no_image_and_stale_images_are_removed(data_directory, tmp_path):
    load_hook = format_hook("load(stay)", "return np.ones((2, 2)) if stay.id == '1' else None")
    plugin, out = (
        write_plugin_file(tmp_path, load_hook, format_hook("render(data)", "return data")),
        tmp_path / "preview",
    )
    preview(data_directory, modality=[plugin, "clinical"], stay="1", out=out)
    assert {file.name for file in out.glob("*.png")} == {"mine.png", "clinical.png"}
    (out / "user.png").touch()
    page = preview(data_directory, modality=[plugin, "ecg"], stay="2", out=out).read_text()
    assert {file.name for file in out.glob("*.png")} == {"user.png"}
    assert "It has no mine, ecg." in page and "No stay has &#39;ecg&#39;" in page


def test_the_page_has_the_text_its_token_count_the_dropped_counts_and_the_notices(vitimm, data_directory, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    load = format_hook("load(stay)", "stay.count_dropped('invalid rows', 7)", "return 1")
    plugin = write_plugin_file(tmp_path, load, format_hook("describe()", "return '<script> ' + 'word ' * 9"))
    flags = ["--modality", plugin, "--modality", "clinical", "--known", "charttime", "--stay", "3"]
    overrides = ["--set", f"text.encoder={tmp_path}", "--set", "text.tokens=8", "--set", "text.legacy=true"]
    assert vitimm("preview", "--data", data_directory, *flags, *overrides, "--out", tmp_path / "preview").status == 0
    page = (tmp_path / "preview" / "preview.html").read_text()
    assert (tmp_path / "preview" / "text.txt").read_text() == "<script>" + " word" * 9 + "\n"
    for phrase in ("10 tokens", "only the first 8 of mine", "mine: invalid rows", "Looser cut-off", "Patient timeline"):
        assert phrase in page
    assert "<script>" not in page and 'http-equiv="refresh"' not in page


def test_a_gallery_keeps_any_id_inside_a_private_directory(tmp_path):
    ids = ["../up", "..", "/root", "a b#?", "x" * 300]
    events = pd.DataFrame({"stay_id": ids, "time": 1, "variable": "Lactate", "value": range(5)})
    data, out = {"stays": events[["stay_id"]], "events": events}, tmp_path / "deep" / "preview"
    plugin = write_plugin_file(tmp_path)
    page = preview(data, modality=plugin, out=out).read_text()
    assert len(list(out.glob("stay-*/mine.png"))) == len(list(tmp_path.rglob("*.png"))) == 5
    assert 'href="stay-..%252Fup/preview.html"' in page
    assert not any(path.stat().st_mode & 0o077 for path in [out, *out.rglob("*")])
    preview(data, modality=plugin, stay=ids[:2], out=out)
    assert len(list(out.glob("stay-*"))) == 2


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [(["--modality", "clinical", "--stay", "nobody"], "no stay 'nobody'"), ([], "Choose one modality")],
)
def test_an_invalid_flag_is_named_in_the_error(vitimm, data_directory, tmp_path, flags, phrase):
    result = vitimm("preview", "--data", data_directory, "--out", tmp_path / "preview", *flags)
    assert result.status == 2 and phrase in result.err and not (tmp_path / "preview").exists()


def test_preview_needs_neither_torch_nor_a_network_nor_a_model_cache(tmp_path):
    data = synthetic_data.write_cohort(synthetic_data.make_cohort(5, facts=True), tmp_path / "icu")
    code = (
        "import sys, vitimm_core\n"
        "vitimm_core.preview(sys.argv[1], modality='clinical', preset='small', stay='1', out=sys.argv[2],\n"
        "    text={'facts': True})\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", code, data, tmp_path], env=offline, check=True)
    assert "token count is unavailable" in (tmp_path / "preview.html").read_text()


@pytest.mark.parametrize("is_installed", [False, True])
def test_watch_renders_on_each_save_and_survives_invalid_code(
    data_directory, tmp_path, monkeypatch, register_plugin, is_installed
):
    def format_source(grey):
        options = "from pydantic import BaseModel\nclass Options(BaseModel):\n    add: int = 0\n"
        return (
            PLUGIN_IMPORTS
            + options
            + LOAD_HOOK
            + format_hook("render(options)", f"return np.full((2, 2), {grey} + options.add)")
        )

    file = register_plugin("vitimm_mine", "mine = vitimm_mine") if is_installed else tmp_path / "mine.py"
    config, out = tmp_path / "config.toml", tmp_path / "preview"
    file.write_text(format_source(10))
    config.write_text("")

    def assert_preview(grey, has_error=False):
        page = (out / "preview.html").read_text()
        assert read_pixels(out / "mine.png")[0, 0, 0] == grey and ("The last save failed" in page) == has_error
        assert 'http-equiv="refresh"' in page and "at most 32 training stays" in page

    def simulate_edits():
        assert_preview(10)
        saves = [(file, format_source(20), 20, False), (file, "def (", 20, True), (file, format_source(30), 30, False)]
        for path, text, grey, has_error in [*saves, (config, "[", 30, True), (config, "mine.add = 5", 35, False)]:
            path.write_text(text)
            yield  # the watcher detects the save
            yield  # the preview is rendered
            assert_preview(grey, has_error)
        raise KeyboardInterrupt

    steps = simulate_edits()
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(time, "sleep", lambda _: next(steps))
    preview(
        data_directory,
        modality="mine" if is_installed else f"mine={file}",
        stay="1",
        out=out,
        config=config,
        watch=True,
    )
    assert read_pixels(out / "mine.png")[0, 0, 0] == 35
    assert 'http-equiv="refresh"' not in (out / "preview.html").read_text()


def test_the_meds_demo_and_the_raw_demo_render_the_same_measurements(real_data, tmp_path):
    raw, meds = real_data / "mimic-iv-demo", real_data / "mimic-iv-demo-meds"
    # MEDS keeps no result time, and the demo's chart events have none.
    # It also has no cultures and no results that are only in a comment, which the paper's items do not include.
    settings = synthetic_data.FAST_SETTINGS | {"clinical": {"variables": "paper"}}
    run = vitimm_core.train(raw, modality="clinical", known="charttime", out=tmp_path / "run", **settings)
    stays = pd.read_csv(raw / "icu" / "icustays.csv.gz", parse_dates=["intime"])
    stay = stays[~stays["subject_id"].duplicated(keep=False) & (stays["los"] > 3)].iloc[0]
    sample = f"{stay['subject_id']}@{(stay['intime'] + pd.Timedelta(hours=48)).isoformat()}"
    preview(raw, run=run, stay=stay["stay_id"], out=tmp_path / "raw")
    preview(meds, run=run, stay=sample, out=tmp_path / "meds")
    raw_pixels = read_pixels(tmp_path / "raw" / "clinical.png")
    assert (raw_pixels < 250).mean() > 0.03
    assert np.array_equal(raw_pixels, read_pixels(tmp_path / "meds" / "clinical.png"))
