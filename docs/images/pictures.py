"""Render the README's pictures.png: the model's input images for one stay of the synthetic cohort."""

from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib.figure import Figure
from PIL import Image

import vitimm_core

STAY_ID = "30000026"
CAPTIONS = {
    "clinical": "vitals and labs over 48 hours",
    "medications": "cumulative doses, by drug category",
    "ecg": "median beats, rhythm and QRS complexes",
    "cxr": "the last frontal chest X-ray",
}


def main() -> None:
    with TemporaryDirectory() as output_directory:
        panel_sizes = {"clinical.panel": [36, 58], "medications.panel": [58, 144], "ecg.panel": [72, 41]}
        sizes = panel_sizes | {"cxr.size": 288}
        vitimm_core.preview(modality=list(CAPTIONS), preset="small", stay=STAY_ID, out=output_directory, set=sizes)
        images = [Image.open(Path(output_directory, f"{name}.png")).copy() for name in CAPTIONS]

    figure = Figure(figsize=(12.6, 3.75), dpi=100)
    for index, (image, (name, caption)) in enumerate(zip(images, CAPTIONS.items(), strict=True)):
        axes = figure.add_axes(((18 + 312 * index) / 1260, 55 / 375, 288 / 1260, 288 / 375), xticks=[], yticks=[])
        axes.imshow(image)
        axes.spines[:].set_color("0.8")
        axes.set_title(name, weight="bold", loc="left", fontsize=13)
        axes.set_xlabel(caption, loc="left", fontsize=10)
    note = "One synthetic stay, rendered at a higher resolution than the small preset's."
    figure.text(18 / 1260, 0.025, note, color="0.45", fontsize=9)
    figure.savefig(Path(__file__).with_suffix(".png"), metadata={"Software": None}, pil_kwargs={"optimize": True})


if __name__ == "__main__":
    main()
