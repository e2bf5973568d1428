"""`vitimm export`"""

import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np

from vitimm_core.api.arguments import StrPath
from vitimm_core.console import print_message
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.runs.run import Run, open_run
from vitimm_core.stay import Stay
from vitimm_core.storage.files import check_directory_is_empty, write_directory_atomically

_FORMATS = ("onnx", "run")


def export(
    run: Run | StrPath, *, out: StrPath, format: Literal["onnx", "run"] = "onnx", modality: str | Iterable[str] = ()
) -> Path:
    """Write the run to the directory `out` for sharing: without patient rows, ids, rare values or local paths.

    With `format="run"`, return `out`. With `"onnx"`, also write the calibrated model as `model.onnx`, and return its
    path. Nothing is then written unless ONNX Runtime reproduces the run's scores on synthetic stays. `modality` names
    the file of each loose plugin, as NAME=FILE.py.
    """
    if format not in _FORMATS:
        raise make_unknown_name_error("format", format, _FORMATS)
    run, output_directory = Run(run, modality, "cpu"), Path(out)
    check_directory_is_empty(output_directory)
    if format == "onnx":
        _check_onnx_packages()
    from vitimm_core.runs.export.shared_run import write_shared_run

    exported_path, lines = output_directory, []
    with write_directory_atomically(output_directory) as temporary_directory:
        if format == "onnx":
            from vitimm_core.runs.export.directory import MODEL_FILE, write_export

            print_message("Exporting to ONNX.")
            difference, exported_path = write_export(run, temporary_directory), output_directory / MODEL_FILE
            lines.append(f"Under ONNX Runtime it is within {difference:.1g} of the run, on synthetic stays.")
        lines += write_shared_run(run, temporary_directory)
    consequence = "" if run.is_portable else ", so commands cannot check it for patient overlap"
    lines.append(f"It holds no patient rows, ids or local paths{consequence}.")
    print_message("\n".join([*run.get_notices(), f"Exported: {exported_path}", *lines]))
    return exported_path


def onnx_inputs(run: Run | StrPath, stays: Sequence[Stay]) -> dict[str, np.ndarray]:
    """Return the inputs of the run's `model.onnx` for `stays`. Its output for them equals `run.score(stays)`.

    `run` may be the directory that `export` wrote, or its `model.onnx`.
    """
    from vitimm_core.runs.export.inputs import build_run_inputs

    run = open_run(Path(run).parent if Path(run).suffix == ".onnx" and Path(run).is_file() else run)
    return build_run_inputs(run, run.build_samples(stays).__getitem__)


def _check_onnx_packages() -> None:
    missing = [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]
    if "onnxruntime" in missing and sys.version_info >= (3, 15):
        raise UserError("Exporting needs onnxruntime, which has no build for Python 3.15. Export under Python 3.14.")
    if missing:
        raise UserError(f'Exporting needs {", ".join(missing)}. In ViTiMM\'s checkout, run: pip install ".[onnx]"')
