"""The flags that several commands share: single ones as annotations, and groups of them by parameter name."""

from pathlib import Path
from typing import Annotated, Any

import typer


def make_option(help_text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help_text, metavar=metavar, show_default=False)


StringList = list[str] | None

RunDirectory = Annotated[Path, typer.Argument(help="A run directory, or icu-mortality.", show_default=False)]
RunDirectories = Annotated[list[Path], typer.Argument(help="Two or more run directories.", show_default=False)]
OutputDirectory = Annotated[Path, make_option("The output directory.", "DIR")]
Data = Annotated[Path | None, make_option("A raw or prepared directory; by default, synthetic data.", "PATH")]
Modalities = Annotated[StringList, make_option("An installed modality, or NAME=FILE.py. Repeatable.", "NAME")]
PluginFiles = Annotated[StringList, make_option("A loose plugin that the run was trained with.", "NAME=FILE.py")]
Task = Annotated[str | None, make_option("A task that the source defines, such as mortality.", "NAME")]
Label = Annotated[StringList, make_option("A column to predict. Repeatable.", "COLUMN")]
Fact = Annotated[StringList, make_option("An additional column of the stays that the model may read.", "COLUMN")]
Subgroup = Annotated[StringList, make_option("A column by which the report splits the test stays.", "COLUMN")]
Preset = Annotated[str | None, make_option("The preset of settings (small).", "small|base|paper")]
Hours = Annotated[float | None, make_option("The first cut-off, in hours since the stay's start (48).", "HOURS")]
Every = Annotated[float | None, make_option("Add a cut-off every N hours, while the stay lasts.", "N")]
RunHours = Annotated[
    float | None, make_option("A cut-off that the run was trained for; with --every, the first.", "HOURS")
]
Splits = Annotated[str | None, make_option("A table that assigns train, val and test.", "FILE:COLUMN")]
Model = Annotated[str | None, make_option("The default model, or a baseline.", "vitimm|metra|medfuse|trees")]
Epochs = Annotated[int | None, make_option("The exact number of epochs; overrides the preset.", "N")]
Seed = Annotated[int | None, make_option("The training seed. It never changes the splits.", "N")]
Init = Annotated[Path | None, make_option("Start from this run's weights.", "RUN")]
Folds = Annotated[int | None, make_option("Cross-validate in K folds of patients.", "K")]
Seeds = Annotated[int | None, make_option("Repeat training with N seeds, on the same splits or folds.", "N")]
SplitBy = Annotated[str | None, make_option("Test on the latest dates, or on whole hospitals.", "COLUMN")]
SameUnit = Annotated[
    StringList, make_option("A variable to treat as being in one unit, whatever its unit names or scale.", "NAME")
]
Known = Annotated[str | None, make_option("When a result counts as known (storetime).", "storetime|charttime")]
AllowLeak = Annotated[str | None, make_option("Allow future data as input; outputs say so.", "discharge-diagnoses")]
SeparateUnits = Annotated[StringList, make_option("A variable to split into one variable for each unit.", "NAME")]
Set = Annotated[StringList, make_option("Any setting, or a modality's option as MODALITY.KEY.", "KEY=VALUE")]
Device = Annotated[str | None, make_option("By default a GPU, if there is one.", "cpu|cuda")]

STUDY_FLAGS: dict[str, Any] = {
    "outcome": Annotated[
        str | None,
        make_option(
            'death, aki, sepsis, vasopressors, ventilation, a rule such as "lactate > 4", or NAME=FILE.py.', "NAME"
        ),
    ],
    "within": Annotated[float | None, make_option("The label is an onset within this long of the cut-off.", "HOURS")],
    "where": Annotated[StringList, make_option('A cohort rule, such as "age >= 65". Repeatable.', "RULE")],
}
"""The flags that define an outcome and the cohort's rules."""

EXPERIMENT_FLAGS: dict[str, Any] = {
    **STUDY_FLAGS,
    "splits": Splits,
    "split_by": SplitBy,
    "require": Annotated[StringList, make_option("Keep only the stays that have this modality.", "NAME")],
    "fact": Fact,
    "hours": Hours,
    "every": Every,
    "lookback": Annotated[float | None, make_option("How many hours before its cut-off a sample sees.", "HOURS")],
    "known": Known,
    "allow_leak": AllowLeak,
    "same_unit": SameUnit,
    "separate_units": SeparateUnits,
    "set": Set,
}
"""The flags by which `train` and `preview` select the cohort, the splits and the inputs."""

INFERENCE_FLAGS: dict[str, Any] = {
    **STUDY_FLAGS,
    "without": Annotated[
        StringList, make_option("A modality, variable, fact or study field to score without.", "NAME")
    ],
    "rename": Annotated[StringList, make_option("The run's name for a variable, fact or field.", "DATA_NAME=RUN_NAME")],
    "same_unit": SameUnit,
    "modality": PluginFiles,
    "device": Device,
}
"""The flags of the commands that score stays with a run."""

DATA_FLAGS: dict[str, Any] = {
    "labels": Annotated[Path | None, make_option("A table of your own outcomes, or a MEDS task.", "FILE")],
    "studies": Annotated[Path | None, make_option("A table of images or records to add.", "FILE")],
    "study_field": Annotated[StringList, make_option("A column of the studies for plugins. Repeatable.", "COLUMN")],
    "column": Annotated[StringList, make_option("The name that a standard column has in your tables.", "OURS=YOURS")],
    "ignore": Annotated[StringList, make_option("A column to leave unread.", "[TABLE.]COLUMN")],
    "time_unit": Annotated[
        StringList, make_option("The unit of numeric times: seconds, minutes, hours or days.", "[COLUMN=]UNIT")
    ],
    "concept": Annotated[StringList, make_option("What a variable means, or none. Repeatable.", "NAME=CONCEPT")],
    "unit": Annotated[StringList, make_option("A variable's unit, where the data states none.", "NAME=UNIT")],
    "positive_class": Annotated[StringList, make_option("A label value that counts as positive. Repeatable.", "VALUE")],
    "assume": Annotated[
        StringList,
        make_option("An assumption that a refusal offers, such as stays-reach-cutoff.", "NAME"),
    ],
    "source": Annotated[str | None, make_option("A source's name or FILE.py, if it is not recognised.", "NAME")],
    "root": Annotated[StringList, make_option("The new location of a prepared dataset's files.", "NAME=DIR")],
    "config": Annotated[Path | None, make_option("A TOML file of settings.", "FILE")],
}
"""The flags that every command that reads data has."""
