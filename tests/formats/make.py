"""Writes a tiny dataset and run of synthetic stays in the current formats: `python tests/formats/make.py VERSION`.

Run it once for each format version. Until that version is released, delete its directory and run it again
whenever a stored field changes. After that it stays as it is, since every later release must open it.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from PIL import Image
from synthetic_data import make_cohort
from tiny_models import make_tiny_text_encoder

import vitimm_core
from vitimm_core.models.trees import boosting

boosting.MAX_ROUND_COUNT = 5  # keeps the files small

format_directory = Path(__file__).resolve().with_name(sys.argv[1])
image_directory = format_directory / "films"  # the name that the released format 1 has
image_directory.mkdir(parents=True)
os.chdir(tempfile.mkdtemp())

frames = make_cohort(40, facts=True)
frames["events"] = frames["events"][::3].assign(unit="mmol/L")
frames["stays"]["ward"] = ["3", "4", "CCU", "3"] * 10
for died in (0, 1):
    image = Image.radial_gradient("L").resize((16, 16 + died)).crop((0, 0, 16 - 6 * died, 16))
    image.save(image_directory / f"{died}.png")
image_paths = [str(image_directory / f"{died}.png") for died in frames["stays"]["died"]]
frames["studies"] = frames["stays"][["stay_id"]].assign(kind="cxr", path=image_paths, time=1, text="No change.")[::2]
dataset = vitimm_core.prepare(frames, out=format_directory / "dataset")

settings = {
    "modality": ["clinical", "cxr"],
    "label": "died",
    "fact": "ward",
    "chart": {"panel": [8, 8]},
    "image": {"encoder": "test_vit", "pretrained": False, "blocks": 1, "size": 16},
    "text": make_tiny_text_encoder(Path("letters")),
    "members": 1,
    "hidden": 8,
    "epochs": 10,
}
runs = [vitimm_core.train(dataset.directory, model=model, out=model, **settings) for model in ("vitimm", "trees")]
vitimm_core.ensemble(runs, out=format_directory / "run")

# Tiny weights stand in for the shipped ones, which a later release may replace. One variable is new to them.
flags = {"modality": "clinical", "label": "died", "epochs": 10}
source_frames, architecture = (
    make_cohort(120, seed=1, facts=True, prefix="source"),
    {"width": 8, "depth": 1, "copies": 1},
)
source_frames["events"] = source_frames["events"].query("variable != 'Urine'").assign(unit="mmol/L")
weights_directory = vitimm_core.pretrain(
    source_frames, out="weights", every=12, chart=architecture | {"pretrained": False}, **flags
)
vitimm_core.train(
    dataset.directory, init=weights_directory, members=1, hidden=8, out=format_directory / "runs/pretrained", **flags
)

for report_path in list(format_directory.rglob("report*")):
    shutil.rmtree(report_path) if report_path.is_dir() else report_path.unlink()
relative_roots = dict.fromkeys(dataset.manifest.roots, image_directory.name)
dataset.replace_manifest(roots=relative_roots).manifest.save(dataset.directory)
