"""ViTiMM: render ICU data as images, describe the rest as text, and train one model on all of it."""

import os
import sys
import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitimm_core.api.cache import cache as cache
    from vitimm_core.api.compare import compare as compare
    from vitimm_core.api.download import download as download
    from vitimm_core.api.ensemble import ensemble as ensemble
    from vitimm_core.api.evaluate import evaluate as evaluate
    from vitimm_core.api.explain import explain as explain
    from vitimm_core.api.export import export as export
    from vitimm_core.api.export import onnx_inputs as onnx_inputs
    from vitimm_core.api.new_plugin import new_plugin as new_plugin
    from vitimm_core.api.plugins import plugins as plugins
    from vitimm_core.api.predict import predict as predict
    from vitimm_core.api.prepare import prepare as prepare
    from vitimm_core.api.pretrain import pretrain as pretrain
    from vitimm_core.api.preview import preview as preview
    from vitimm_core.api.sweep import sweep as sweep
    from vitimm_core.api.train import train as train
    from vitimm_core.chart import Chart as Chart
    from vitimm_core.chart import Panel as Panel
    from vitimm_core.chart import Series as Series
    from vitimm_core.concepts.item_lists import load_item_list as load_item_list
    from vitimm_core.concepts.vocabulary import find_concept as find_concept
    from vitimm_core.data.tables import Tables as Tables
    from vitimm_core.data.utility import Utility as Utility
    from vitimm_core.errors import BadFile as BadFile
    from vitimm_core.errors import UserError as UserError
    from vitimm_core.event_arrays import EventArrays as EventArrays
    from vitimm_core.hookspecs import hookimpl as hookimpl
    from vitimm_core.limits import check_limit as check_limit
    from vitimm_core.runs.run import Run as Run
    from vitimm_core.sources.readers.fhir_resources import iter_fhir_resources as iter_fhir_resources
    from vitimm_core.sources.readers.hospital_stays import HospitalStays as HospitalStays
    from vitimm_core.sources.readers.options import ReaderOptions as ReaderOptions
    from vitimm_core.sources.readers.table_directory import TableDirectory as TableDirectory
    from vitimm_core.sources.request import Request as Request
    from vitimm_core.stay import Stay as Stay
    from vitimm_core.stay import Study as Study

_IMPORT_TIMESTAMP = time.time()  # a plugin file that was modified later may differ from the imported module

# models/common/openmp.py explains the policy. A value that the user has set takes precedence.
_OPENMP_POLICY_IS_LATE = "torch" in sys.modules and "OMP_WAIT_POLICY" not in os.environ
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Each name is imported on first use, so that `vitimm --help` and importing a plugin stay fast.
_EXPORT_MODULES = {
    **{name: f"api.{name}" for name in ("download", "prepare", "train", "predict", "evaluate", "explain", "export")},
    **{name: f"api.{name}" for name in ("compare", "sweep", "ensemble", "preview", "plugins", "new_plugin", "cache")},
    **dict.fromkeys(("Chart", "Panel", "Series"), "chart"),
    **dict.fromkeys(("Stay", "Study"), "stay"),
    **dict.fromkeys(("BadFile", "UserError"), "errors"),
    "EventArrays": "event_arrays",
    "HospitalStays": "sources.readers.hospital_stays",
    "ReaderOptions": "sources.readers.options",
    "Request": "sources.request",
    "Run": "runs.run",
    "TableDirectory": "sources.readers.table_directory",
    "Tables": "data.tables",
    "Utility": "data.utility",
    "check_limit": "limits",
    "find_concept": "concepts.vocabulary",
    "hookimpl": "hookspecs",
    "iter_fhir_resources": "sources.readers.fhir_resources",
    "load_item_list": "concepts.item_lists",
    "onnx_inputs": "api.export",
    "pretrain": "api.pretrain",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'vitimm_core' has no attribute {name!r}")
    return getattr(import_module(f"vitimm_core.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
