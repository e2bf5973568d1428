"""The public `Run`, and its two implementations. Opening a run executes no code from its directory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from os import PathLike
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import numpy as np

from vitimm_core.config.overrides import ensure_list
from vitimm_core.data.cohort import list_notices
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.errors import UserError
from vitimm_core.modalities.samples import Sample
from vitimm_core.modalities.validation import raise_for_mismatches
from vitimm_core.runs.input_options import InputOptions, OneOrMoreNames, RenameArgument
from vitimm_core.runs.manifest import RunManifest
from vitimm_core.runs.sharing import is_portable_run
from vitimm_core.runs.shipped import CALIBRATION_NOTICE, resolve_run_directory
from vitimm_core.runs.trained_model import TrainedModel
from vitimm_core.stay import Stay
from vitimm_core.storage.files import read_json
from vitimm_core.storage.pretraining import FROM_SCRATCH_TITLE
from vitimm_core.storage.schemas.run import MEMBERS_DIRECTORY, METRICS_FILE

type SampleProvider = Callable[[TrainedModel], Sequence[Sample]]
"""Returns a model's samples of some stays. Each model has its own fitted statistics, so their samples differ."""


class Run:
    """A trained run in the directory `folder`, or a shipped run by name. It is a `SingleRun` or an `EnsembleRun`.

    `modality` names the run's loose plugins, as NAME=FILE.py. `device` is "auto", "cpu", "cuda" or "cuda:N".
    `without`, `rename` and `same_unit` say how to read data that does not match the input schema, as in `predict`.
    """

    is_ensemble: ClassVar[bool]
    manifest: RunManifest

    def __new__(cls, folder: str | PathLike[str] | None = None, *_: Any, **__: Any) -> Run:
        if folder is None:  # called by `copy` or `pickle`
            return super().__new__(cls)
        manifest = RunManifest.load(resolve_run_directory(folder))
        run: Run = object.__new__(SingleRun if manifest.spec else EnsembleRun)
        run.manifest = manifest
        return run

    def __init__(
        self,
        folder: str | PathLike[str],
        modality: OneOrMoreNames = (),
        device: str = "auto",
        *,
        without: OneOrMoreNames = (),
        rename: RenameArgument = (),
        same_unit: OneOrMoreNames = (),
    ) -> None:
        self.folder, self.calibration = resolve_run_directory(folder), self.manifest.calibration
        self.input_options, self.is_portable = InputOptions(), is_portable_run(self.folder)
        self._open_models(ensure_list(modality), device)
        self.task, self.config = self.reference_model.spec.task, self.reference_model.spec.config
        self._extend_options(without, rename, same_unit)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _repr_html_(self) -> str:
        return resolve_name("vitimm_core.report.notebook:render_run")(self)  # `report` imports this module

    @property
    def models(self) -> list[TrainedModel]:
        """Every trained model, including those of nested ensembles."""
        raise NotImplementedError

    @property
    def reference_model(self) -> TrainedModel:
        """The model that defines the run's task, facts and cut-off.

        An ensemble's members agree on these, but for the facts that a fold's screening excluded."""
        return self.models[0]

    @property
    def is_blend(self) -> bool:
        """Whether `ensemble` wrote the run. A run of `--folds` or `--seeds` is an ensemble of one model and config."""
        return self.is_ensemble and not self.manifest.member_folds

    @property
    def is_cross_validated(self) -> bool:
        """Whether its test predictions are out of fold, so that it has seen all its patients."""
        return self.config.training.fold_count is not None

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        return read_json(self.folder / METRICS_FILE)

    @property
    def modality_names(self) -> list[str]:
        return list(dict.fromkeys(modality.name for model in self.models for modality in model.spec.modalities))

    @property
    def cutoff(self) -> Cutoff:
        """The training cut-off, with the run's input schema and input options. It shows what any model reads."""
        models, cutoff = self.models, self.reference_model.cutoff
        study_fields = {name: item for model in models for name, item in model.schema.study_fields.items()}
        # A category keeps every cell, so a model for which the fact is a number can still parse it.
        fact_items = [item for model in reversed(models) for item in model.schema.facts.items()]
        fact_schemas = dict(fact_items) | {name: item for name, item in fact_items if item.type == "category"}
        return replace(
            cutoff,
            facts=tuple(dict.fromkeys(name for model in models for name in model.cutoff.facts)),
            excluded_variables=tuple(
                name
                for name in cutoff.excluded_variables
                if all(name in model.cutoff.excluded_variables for model in models)
            ),
            schema=self.reference_model.schema.replace_fields(facts=fact_schemas, study_fields=study_fields),
        )

    @property
    def cutoff_range(self) -> tuple[float, float]:
        """The earliest and the latest cut-off that the run was trained for, in hours."""
        return self.reference_model.spec.cutoff_range

    def get_notices(self, dataset: PreparedDataset | None = None) -> list[str]:
        """Return the notices that every output of this run must state, with those for `dataset` if it is given."""
        dataset_notices = list_notices(self.config, dataset) if dataset else []
        return list(dict.fromkeys([*self.manifest.notices, *dataset_notices]))

    def get_inherited_notices(self) -> list[str]:
        """Return the notices that also hold for a run with this one as `--init`, which has its own calibration."""
        return [item for item in self.get_notices() if not item.startswith((CALIBRATION_NOTICE, FROM_SCRATCH_TITLE))]

    def with_options(
        self, without: OneOrMoreNames = (), rename: RenameArgument = (), same_unit: OneOrMoreNames = ()
    ) -> Self:
        """Return a copy with additional input options. It shares this run's loaded estimators and plugins."""
        run = copy(self)
        run._extend_options(without, rename, same_unit)
        return run

    def select_fold(self, fold: int) -> Self:
        """Return a copy that scores with only the models that held out `fold`, if the run `is_cross_validated`."""
        return self

    def score(self, stays: Sequence[Stay], without: OneOrMoreNames = ()) -> np.ndarray:
        """Return calibrated probabilities or predicted values, stays × outputs. `without` names inputs to mask."""
        run = self.with_options(without)
        return run.score_samples(run.build_samples(stays).__getitem__)

    def build_samples(self, stays: Sequence[Stay]) -> dict[TrainedModel, Sequence[Sample]]:
        """Return each model's samples of `stays`. Raise `UserError` if they do not match its input schema."""
        if not stays:
            raise UserError("`stays` is empty. Pass at least one Stay.")
        hours = self.config.data.window
        for stay in stays:
            if stay.window != hours:
                raise UserError(
                    f"Stay {stay.id} has a window of {stay.window:g} hours, but the run needs {hours:g}. "
                    f"Build it with Stay(..., window={hours:g}, cutoff={self.config.data.hours:g})."
                )
        samples: dict[TrainedModel, Sequence[Sample]] = {}
        mismatches = []
        # The training ranges and coverage apply only at the end of the window.
        is_window_complete = all(stay.cutoff >= stay.window for stay in stays)
        for model in self.models:
            samples[model], check = model.build_checked_samples(stays)
            mismatches += check.find_mismatches() if is_window_complete else check.find_unit_mismatches()
        raise_for_mismatches(mismatches)
        return samples

    def score_samples(self, get_samples: SampleProvider) -> np.ndarray:
        """Return calibrated probabilities or predicted values, stays × outputs."""
        return self.calibration.compute_scores(self.predict_logits(get_samples))

    def predict_logits(self, get_samples: SampleProvider) -> np.ndarray:
        """Return the logits before this run's calibration, or values in the label's unit; stays × outputs."""
        raise NotImplementedError

    def _extend_options(self, without: OneOrMoreNames, rename: RenameArgument, same_unit: OneOrMoreNames) -> None:
        options = self.input_options.extend(without, rename, same_unit)
        if options != self.input_options:
            options.check_names(self.modality_names, {name for model in self.models for name in model.input_names})
            self._set_options(options)

    def _open_models(self, plugin_specs: list[str], device: str) -> None:
        raise NotImplementedError

    def _set_options(self, options: InputOptions) -> None:
        raise NotImplementedError


class SingleRun(Run):
    """A run that `train` wrote, with one `model`."""

    is_ensemble = False

    @property
    def models(self) -> list[TrainedModel]:
        return [self.model]

    def predict_logits(self, get_samples: SampleProvider) -> np.ndarray:
        return self.model.spec.inverse_transform_targets(self.model.estimator.predict_logits(get_samples(self.model)))

    def _open_models(self, plugin_specs: list[str], device: str) -> None:
        assert self.manifest.spec
        self.model = TrainedModel(self.folder, self.manifest.spec, plugin_specs, device, self.is_portable)

    def _set_options(self, options: InputOptions) -> None:
        self.input_options, self.model = options, self.model.with_options(options)


class EnsembleRun(Run):
    """A run of `ensemble`, `--folds` or `--seeds`: its `members`' calibrated logits, times their `weights`."""

    is_ensemble = True

    @property
    def models(self) -> list[TrainedModel]:
        return [model for member in self.members for model in member.models]

    def select_fold(self, fold: int) -> Self:
        run, folds = copy(self), self.manifest.member_folds or [fold] * len(self.members)
        indices = [index for index, member_fold in enumerate(folds) if member_fold == fold]
        weights = np.array(self.weights)[indices]
        run.members = [self.members[index].select_fold(fold) for index in indices]
        run.weights = (weights / weights.sum()).tolist()
        return run

    def predict_logits(self, get_samples: SampleProvider) -> np.ndarray:
        logits = [member.calibration.calibrate_logits(member.predict_logits(get_samples)) for member in self.members]
        return np.tensordot(self.weights, logits, 1)

    def _open_models(self, plugin_specs: list[str], device: str) -> None:
        self.weights, directory = self.manifest.weights, self.folder / MEMBERS_DIRECTORY
        self.members = [Run(directory / str(index), plugin_specs, device) for index in range(len(self.weights))]
        fact_columns = {name for model in self.models for name in model.spec.fact_columns}
        for model in self.models if self.manifest.member_folds else ():
            model.unread_facts.update(fact_columns.difference(model.spec.fact_columns))

    def _set_options(self, options: InputOptions) -> None:
        self.input_options, self.members = options, [copy(member) for member in self.members]
        for member in self.members:
            member._set_options(options)


def open_run(run: Run | str | PathLike[str], modality: OneOrMoreNames = (), device: str = "auto") -> Run:
    """Open a run directory. An open `Run` is reopened, with its options, only if `modality` or `device` is given."""
    if not isinstance(run, Run):
        return Run(run, modality, device)
    if not modality and device == "auto":
        return run
    options = run.input_options
    return Run(run, modality, device).with_options(options.without, options.renames, options.same_unit)
