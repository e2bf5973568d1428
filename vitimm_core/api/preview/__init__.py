"""`vitimm preview`: write the images and the text that the model receives for some stays."""

import time
from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from vitimm_core.api.arguments import CommandArguments, DataArgument, StrPath
from vitimm_core.api.inference import resolve_cutoffs
from vitimm_core.api.preview.fitting import PreviewCohort, PreviewFit, SubsetFitter
from vitimm_core.api.preview.tokens import describe_token_count
from vitimm_core.api.summaries import print_dropped_counts
from vitimm_core.config.overrides import ensure_list
from vitimm_core.config.train import TrainConfig
from vitimm_core.console import print_message
from vitimm_core.data.cutoff import UNBOUNDED_HOURS
from vitimm_core.errors import BadFile, UserError
from vitimm_core.modalities.importing import format_plugin_error
from vitimm_core.modalities.initial_scales import list_new_charts
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.plugin_files import list_imported_files, list_plugin_files
from vitimm_core.modalities.registry import resolve_import_target
from vitimm_core.modalities.samples import SampleDataset, add_cutoff_facts, transform_stay
from vitimm_core.modalities.validation.stays_to_check import find_chart_conflicts, raise_for_unit_conflicts
from vitimm_core.models.registry import get_model_definition
from vitimm_core.report.notebook import PagePath
from vitimm_core.report.preview import PAGE_NAME, PreviewWriter, StayPreview
from vitimm_core.runs.run import Run, open_run
from vitimm_core.storage.files import hash_file_metadata, hash_values

# Under --watch, the cohort is selected again only if one of these settings changes.
_SELECTION_SETTINGS = ("task", "label", "fact", "require", "outcome", "within", "where")
_CUTOFF_SETTINGS = (
    "hours",
    "every",
    "lookback",
    "label_times",
    "known",
    "report_delay",
    "allow_leak",
    "same_unit",
    "separate_units",
)
_POLL_SECONDS = 0.05


def preview(
    data: DataArgument = None,
    *,
    out: StrPath,
    stay: str | int | Iterable[str | int] = (),
    at: float | None = None,
    run: Run | StrPath | None = None,
    watch: bool = False,
    **flags: Any,
) -> Path:
    """Write the pixels and the text that `train`, with the same `data` and `flags`, gives the model.

    One `stay` id gives `out/<modality>.png`, `out/text.txt` and an HTML page. Several ids, or none, give a gallery
    with a directory for each stay. A list of images is one numbered contact sheet.

    Where a stay has several cut-offs, `at` is the one to show. By default it is the flag `hours` or, without that,
    the stay's last.

    With `run`, that run's settings and statistics are used. With `watch`, the preview
    is rendered again whenever a plugin or the config file is saved, until it is interrupted. Return the page's path,
    which a notebook displays as the page.
    """
    if Path(out).exists() and not Path(out).is_dir():
        raise UserError(f"--out must be a directory, but {out} is a file. Choose another --out.")
    stay_ids = map(str, stay if isinstance(stay, Iterable) and not isinstance(stay, str) else [stay])
    session = _PreviewSession({"data": data, **flags}, list(dict.fromkeys(stay_ids)), at, run, Path(out), watch)
    session.render()
    if watch:
        session.watch_and_render()
    return PagePath(out, PAGE_NAME)


class _PreviewSession:
    """Keeps the cohort, the fitted modalities and the figures between the renderings of `--watch`."""

    def __init__(
        self,
        flags: dict[str, Any],
        stay_ids: list[str],
        at: float | None,
        run: Run | StrPath | None,
        directory: Path,
        watch: bool,
    ) -> None:
        self.flags, self.stay_ids, self.run, self.watch = flags, stay_ids, run, watch
        self.at = at
        self.writer = PreviewWriter(directory, is_gallery=len(stay_ids) != 1, auto_refresh=watch)
        self.watcher, self._cohort_key = _FileWatcher(), ""

    def render(self) -> None:
        self.watcher.add_config(self.flags.get("config"))
        arguments = CommandArguments.parse(**self.flags)
        self._shown_hours: float | Literal["first", "last"] = "first" if "hours" in arguments.setting_values else "last"
        config, fit = self._open_run(arguments, self.run) if self.run else self._fit_modalities(arguments)
        self.stay_ids = self.stay_ids or self.cohort.choose_examples(fit.modality_counts)
        previews = [self._preview_stay(stay_id, fit, config) for stay_id in self.stay_ids]
        notices, source_dropped_counts = self.cohort.notices + fit.notices, self.cohort.dataset.manifest.dropped
        self.writer.write(previews, fit.fitted_modalities, notices, config.model.preset, source_dropped_counts)
        summaries = (
            [" ".join([f"Stay {item.stay.id}:", item.status, *item.vector_summaries, item.token_summary]), *item.errors]
            for item in previews
        )
        print_message("\n".join(chain(notices, *summaries)))
        if not self.watch:
            print_dropped_counts(sum((item.dropped_counts for item in previews), Counter()))
        print_message(f"Preview: {self.writer.directory / PAGE_NAME}")

    def watch_and_render(self) -> None:
        print_message("Watching for changes. Stop with Ctrl-C.")
        try:
            while True:
                self.watcher.wait_for_change()
                try:
                    self.render()
                except Exception as error:  # an incomplete edit can raise anything, and the next save may fix it
                    message = str(error) if isinstance(error, UserError) else format_plugin_error(error)
                    self.writer.rewrite_pages(error=message)
                    print_message(f"Error: {message}")
        except KeyboardInterrupt:
            self.writer.rewrite_pages(auto_refresh=False)

    def _fit_modalities(self, arguments: CommandArguments) -> tuple[TrainConfig, PreviewFit]:
        config = arguments.build_config()
        self.watcher.add_plugins(config.data.modalities)
        modalities = Modality.list_from_config(config)
        if (key := _hash_cohort_settings(arguments, config)) != self._cohort_key:
            self.cohort = PreviewCohort.from_config(arguments, config, modalities)
            self.subset_fitter, self._cohort_key = SubsetFitter(self.cohort), key
        config = arguments.adapt_config(config, self.cohort.dataset)
        if self.at is not None:
            _check_shown_hours(self.at, config)
            self._shown_hours = self.at
        assert self.cohort.guard
        config, notices = self.cohort.guard.resolve_config(config, modalities)
        if self.watch:
            fit = self.subset_fitter.fit(modalities, config)
        else:
            fit = PreviewFit.from_training_split(self.cohort, modalities, config)
        fit.notices += notices if list_new_charts(fit.fitted_modalities.values()) else []
        return config, fit

    def _open_run(self, arguments: CommandArguments, run_or_path: Run | StrPath) -> tuple[TrainConfig, PreviewFit]:
        plugin_specs = ensure_list(arguments.setting_values.pop("modality", []))
        run = open_run(run_or_path, [spec for spec in plugin_specs if "=" in spec])
        hours = arguments.setting_values.pop("hours", None) if run.config.data.has_several_cutoffs else None
        if (hours := hours if self.at is None else self.at) is not None:
            self._shown_hours = resolve_cutoffs(run, hours, None).data.hours
        run_values, user_values = run.config.model_dump(), arguments.setting_values
        arguments.setting_values = {key: value for key, value in user_values.items() if run_values.get(key) != value}
        arguments.restrict_settings("preview --run")
        installed_names = {
            fitted.name for model in run.models for fitted in model.spec.modalities if not fitted.is_loose
        }
        self.watcher.add_plugins([*plugin_specs, *installed_names - {spec.partition("=")[0] for spec in plugin_specs}])
        if (key := _hash_cohort_settings(arguments, run.config)) != self._cohort_key:
            self.cohort, self._cohort_key = PreviewCohort.from_run(arguments, run), key
        return run.config, PreviewFit.from_run(self.cohort, run, plugin_specs, count_modalities=not self.stay_ids)

    def _preview_stay(self, stay_id: str, fit: PreviewFit, config: TrainConfig) -> StayPreview:
        stay, rendered, errors = self.cohort.get_stay(stay_id, self._shown_hours), {}, []
        dropped_counts: Counter[str] = Counter()
        for name, modality in fit.modalities.items():
            stay_copy = deepcopy(stay)
            try:
                data = modality.load(stay_copy)
            except BadFile as error:
                data = None
                errors.append(f"Skipped {name} for stay {stay.id}: {error}")
            if fitted := fit.fitted_modalities.get(name):
                image, record = transform_stay(modality, fitted, data, stay.id, stay.cutoff, stay.window)
                rendered[name] = [(image, record)]
                stay_copy.dropped.update(record.dropped_counts)
            dropped_counts.update({f"{name}: {reason}": count for reason, count in stay_copy.dropped.items() if count})
        samples = SampleDataset.from_rendered(
            add_cutoff_facts([stay.facts], [stay.cutoff], list(fit.fitted_modalities.values())), rendered
        ).include_fact_sentence(get_model_definition(config.model.name).reads_fact_sentence(config))
        schema = self.cohort.cutoff.get_schema(self.cohort.dataset)
        raise_for_unit_conflicts(find_chart_conflicts(fit.fitted_modalities.values(), samples, schema))
        sample, status = samples[0], self.cohort.describe_split(stay_id)
        if config.data.is_sliding:
            status += f" The cut-off is hour {stay.cutoff:g}, and the window starts at hour {stay.window_start:g}."
        if absent_names := [name for name in fit.modalities if name not in sample.present_names]:
            status += f" It has no {', '.join(absent_names)}."
        token_summary = describe_token_count(sample, config, fit.run_directory)
        return StayPreview(stay, sample, list(fit.modalities), status, token_summary, dropped_counts, errors)


def _check_shown_hours(hours: float, config: TrainConfig) -> None:
    if not config.data.has_several_cutoffs and hours != config.data.hours:
        raise UserError(
            f"--at is {hours:g}, but the only cut-off is hour {config.data.hours:g}. Use --hours, or add --every."
        )
    if not config.data.hours <= hours < UNBOUNDED_HOURS:
        raise UserError(f"--at must be an hour from the first cut-off, {config.data.hours:g}, not {hours:g}.")


def _hash_cohort_settings(arguments: CommandArguments, config: TrainConfig) -> str:
    settings = config.get_settings(_SELECTION_SETTINGS + _CUTOFF_SETTINGS)
    return hash_values(arguments.data_options, arguments.source_options, settings, "hours" in arguments.setting_values)


class _FileWatcher:
    """Polls plugins and the config file. Add a file before reading it, so that a save during rendering is detected."""

    def __init__(self) -> None:
        self._hashes: dict[Path | str, str] = {}
        """By a config file's path or a plugin's import target, the hash of its files' metadata."""

    def add_config(self, path: StrPath | None) -> None:
        if path:
            self._hashes.setdefault(Path(path), _hash_files(Path(path)))

    def add_plugins(self, plugin_specs: Iterable[str]) -> None:
        for target in set(map(resolve_import_target, plugin_specs)) - self._hashes.keys():
            self._hashes[target] = _hash_files(target)

    def wait_for_change(self) -> None:
        while all(_hash_files(target) == previous_hash for target, previous_hash in self._hashes.items()):
            time.sleep(_POLL_SECONDS)
        time.sleep(_POLL_SECONDS)  # an editor may save in several steps
        self._hashes = {target: _hash_files(target) for target in self._hashes}


def _hash_files(target: Path | str) -> str:
    paths = [target] if isinstance(target, Path) else list_plugin_files(target) + list_imported_files(target)
    return hash_file_metadata(paths)
