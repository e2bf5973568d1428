"""The commands. A signature declares the flags, and `call_api` passes their values to the Python API."""

from pathlib import Path
from typing import Annotated

import typer

from vitimm_core.cli import flags
from vitimm_core.cli.app import call_api, register_command
from vitimm_core.cli.flags import DATA_FLAGS, EXPERIMENT_FLAGS, INFERENCE_FLAGS, make_option

_DATASETS_HELP = (
    "physionet2012, physionet2019, eicu-demo, mimic-iv-demo, mimic-iv-demo-omop, mimic-iv-demo-fhir, "
    "mimic-iv-ecg-demo or ptbxl."
)


@register_command(flags.STUDY_FLAGS | DATA_FLAGS)
def prepare(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(help="The directory of raw data.", show_default=False)],
    out: flags.OutputDirectory,
    hours: flags.Hours = None,
    every: flags.Every = None,
    label: flags.Label = None,
    fact: flags.Fact = None,
    set: flags.Set = None,
) -> None:
    """Write the prepared dataset, and show how each column is read and which stays are excluded."""
    call_api(context)


@register_command()
def download(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help=_DATASETS_HELP)],
    out: Annotated[Path | None, make_option("The output directory; by default ./NAME.", "DIR")] = None,
    mirror: Annotated[str | None, make_option("A URL that replaces the publisher's.", "URL")] = None,
) -> None:
    """Download an open dataset from its publisher, and verify it."""
    call_api(context)


@register_command()
def cache(
    context: typer.Context, clear: Annotated[bool, typer.Option("--clear", help="Remove all entries.")] = False
) -> None:
    """Show or clear the cache, which holds patient data."""
    from vitimm_core.storage.cache import get_cache_limit

    for directory, size in call_api(context).items():
        print(f"{size / 1e6:>10,.1f} MB  {directory}{'  (removed)' if clear and size else ''}")
    limit = get_cache_limit()
    print(
        "No limit (VITIMM_CACHE_LIMIT)." if limit is None else f"{limit / 1e6:>10,.1f} MB  limit (VITIMM_CACHE_LIMIT)"
    )


@register_command(EXPERIMENT_FLAGS | DATA_FLAGS)
def preview(
    context: typer.Context,
    out: flags.OutputDirectory,
    modality: flags.Modalities = None,
    data: flags.Data = None,
    stay: Annotated[flags.StringList, make_option("A stay's id. Several, or none, give a gallery.", "ID")] = None,
    at: Annotated[
        float | None, make_option("Of several cut-offs, the one to show; by default --hours, or the last.", "HOURS")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Render again when a plugin or the config is saved.")] = False,
    run: Annotated[Path | None, make_option("Render with this run's settings and statistics.", "RUN")] = None,
    preset: flags.Preset = None,
    model: Annotated[str | None, make_option("Render as for this model.", "NAME")] = None,
    task: flags.Task = None,
    label: flags.Label = None,
) -> None:
    """Show the images and the text that the model is given for a stay."""
    call_api(context)


@register_command({name: EXPERIMENT_FLAGS[name] for name in ("every", "lookback")} | DATA_FLAGS)
def plugins(
    context: typer.Context,
    check: Annotated[bool, typer.Option("--check", help="Run the contract checks on the modalities.")] = False,
    modality: flags.Modalities = None,
    data: flags.Data = None,
    preset: Annotated[str | None, make_option("The preset to check under (small).", "small|base|paper")] = None,
    label: flags.Label = None,
    fact: flags.Fact = None,
    hours: flags.Hours = None,
    set: flags.Set = None,
) -> None:
    """List the installed modalities with their hooks and the sources, or check modalities."""
    rows = [(item.kind, item.name, item.origin, ", ".join(item.hooks), item.note) for item in call_api(context)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@register_command()
def new_plugin(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The modality's name.", show_default=False)],
    kind: Annotated[str | None, make_option("The template (chart).", "chart|images|waveform|features|text")] = None,
    out: Annotated[Path | None, make_option("The output directory; by default ./vitimm-NAME.", "DIR")] = None,
) -> None:
    """Create a modality's package, which installs, passes its test and trains without edits."""
    call_api(context)


@register_command(EXPERIMENT_FLAGS | DATA_FLAGS)
def train(
    context: typer.Context,
    modality: flags.Modalities = None,
    data: flags.Data = None,
    task: flags.Task = None,
    label: flags.Label = None,
    preset: flags.Preset = None,
    model: flags.Model = None,
    epochs: flags.Epochs = None,
    seed: flags.Seed = None,
    folds: flags.Folds = None,
    seeds: flags.Seeds = None,
    out: Annotated[Path | None, make_option("The run directory; by default a new one in runs/.", "RUN")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the run's last checkpoint.")] = False,
    init: flags.Init = None,
    subgroup: flags.Subgroup = None,
    device: flags.Device = None,
) -> None:
    """Train a model, test it once, and write the run with its report."""
    call_api(context)


@register_command(
    {name: EXPERIMENT_FLAGS[name] for name in ("where", "every", "known", "same_unit", "set")} | DATA_FLAGS
)
def pretrain(
    context: typer.Context,
    out: flags.OutputDirectory,
    data: Annotated[list[Path] | None, make_option("A raw or prepared directory. Repeatable.", "PATH")] = None,
    splits: Annotated[
        flags.StringList, make_option("For each --data, a table of splits, or default.", "FILE:COLUMN")
    ] = None,
    modality: Annotated[flags.StringList, make_option("By default, that of the initial weights.", "NAME")] = None,
    task: flags.Task = None,
    label: Annotated[flags.StringList, make_option("A yes-or-no outcome to learn. Repeatable.", "COLUMN")] = None,
    epochs: Annotated[int | None, make_option("The number of samples for each stay (40).", "N")] = None,
    seed: flags.Seed = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint.")] = False,
    init: Annotated[Path | None, make_option("Continue from these pretrained weights.", "DIR")] = None,
    device: flags.Device = None,
) -> None:
    """Pretrain the chart encoder on the training stays, with or without outcomes, for train --init."""
    call_api(context)


@register_command(EXPERIMENT_FLAGS | DATA_FLAGS)
def sweep(
    context: typer.Context,
    out: flags.OutputDirectory,
    vary: Annotated[flags.StringList, make_option("A setting and its values. Several give a grid.", "KEY=A,B")] = None,
    modality: flags.Modalities = None,
    data: flags.Data = None,
    task: flags.Task = None,
    label: flags.Label = None,
    preset: flags.Preset = None,
    model: flags.Model = None,
    epochs: flags.Epochs = None,
    seed: flags.Seed = None,
    folds: Annotated[
        int | None, make_option("The number of folds of the training and validation patients (3).", "K")
    ] = None,
    seeds: Annotated[int | None, make_option("The number of seeds for each setting and fold (3).", "N")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Reuse the finished fits in --out.")] = False,
    init: flags.Init = None,
    subgroup: flags.Subgroup = None,
    device: flags.Device = None,
) -> None:
    """Compare settings by cross-validation, without reading any test label."""
    call_api(context)


@register_command(INFERENCE_FLAGS | DATA_FLAGS)
def predict(
    context: typer.Context,
    run: flags.RunDirectory,
    out: Annotated[Path, make_option("A CSV or Parquet file.", "FILE")],
    data: flags.Data = None,
    embeddings: Annotated[Path | None, make_option("Also write features, to Parquet, CSV or NPZ.", "FILE")] = None,
    cohort: Annotated[str | None, make_option("The run's cohort rules, or every stay.", "run|all")] = None,
    hours: flags.RunHours = None,
    every: flags.Every = None,
) -> None:
    """Score stays with a run. It needs no labels."""
    call_api(context)


@register_command(INFERENCE_FLAGS | DATA_FLAGS)
def evaluate(
    context: typer.Context,
    run: flags.RunDirectory,
    out: flags.OutputDirectory,
    data: flags.Data = None,
    label: flags.Label = None,
    task: flags.Task = None,
    splits: flags.Splits = None,
    hours: flags.RunHours = None,
    every: flags.Every = None,
    subgroup: flags.Subgroup = None,
) -> None:
    """Write a run's metrics and report on other data."""
    call_api(context)


@register_command()
def compare(
    context: typer.Context, runs: flags.RunDirectories, out: flags.OutputDirectory, modality: flags.PluginFiles = None
) -> None:
    """Compare runs on the same test stays, with paired tests."""
    del context.params["modality"]  # accepted like every command that opens a run, but no plugin runs here
    call_api(context)


@register_command()
def ensemble(
    context: typer.Context, runs: flags.RunDirectories, out: flags.OutputDirectory, modality: flags.PluginFiles = None
) -> None:
    """Combine runs into an ensemble, with weights fitted on validation."""
    call_api(context)


@register_command(INFERENCE_FLAGS | DATA_FLAGS)
def explain(
    context: typer.Context,
    run: flags.RunDirectory,
    out: flags.OutputDirectory,
    data: flags.Data = None,
    stay: Annotated[str | None, make_option("The stay to explain. Without it, the whole test split.", "ID")] = None,
    label: Annotated[str | None, make_option("A label or class; by default the most probable.", "NAME")] = None,
    hours: Annotated[
        float | None, make_option("One of the run's cut-offs; by default the stay's last.", "HOURS")
    ] = None,
    max_stays: Annotated[int | None, make_option("Without --stay, the maximum stays to average (100).", "N")] = None,
) -> None:
    """Show why a run predicts what it does, for one stay or for the cohort."""
    call_api(context)


@register_command()
def export(
    context: typer.Context,
    run: flags.RunDirectory,
    out: flags.OutputDirectory,
    format: Annotated[
        str | None, make_option("The run with an ONNX model (the default), or alone.", "onnx|run")
    ] = None,
    modality: flags.PluginFiles = None,
) -> None:
    """Write a run for sharing, without patient data or local paths, and by default also as ONNX."""
    call_api(context)
