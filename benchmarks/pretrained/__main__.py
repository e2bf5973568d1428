"""Compare the pretrained network with its baselines: `python -m benchmarks.pretrained OUT [PART ...]`.

OUT keeps each fit's test predictions, so a fit runs once and several processes can share OUT. After a change to a
model, use a new OUT. eICU is an external test: choose nothing by the parts `mortality` and `outcomes`.
"""

import argparse
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path

from filelock import Timeout

from benchmarks.pretrained.experiment import Fit, load_table
from benchmarks.pretrained.models import MODELS, get_cpu_seconds, predict_test_split
from benchmarks.pretrained.parts import PARTS
from benchmarks.pretrained.tables import format_table

LEGEND = (
    "Scores are × 100, with 95% intervals from a bootstrap over the test patients; they omit the variation between "
    "seeds. A lead is paired, and is level if its interval includes 0."
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("output_directory", metavar="OUT", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", metavar="PART", nargs="*", choices=PARTS, help=f"{', '.join(PARTS)}; by default, all")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS, help="fit these alone; none only prints")
    parser.add_argument("--labels", nargs="+", type=int, help="fit only with these numbers of labelled stays")
    parser.add_argument("--folds", nargs="+", type=int, help="fit and print only these folds, which count from 0")
    parser.add_argument("--init", type=Path, help="the weights of the model `init`, such as those without hospital A")
    return parser.parse_args()


def is_selected(fit: Fit, arguments: argparse.Namespace) -> bool:
    has_label_count = not arguments.labels or fit.experiment.label_count in (None, *arguments.labels)
    return fit.model in arguments.models and has_label_count and (fit.model != "init" or arguments.init is not None)


def store_predictions(fit: Fit, init_directory: Path | None) -> bool:
    """Run `fit`, unless it is stored or another process is running it. Return False if it fails."""
    if fit.predictions_path.exists():
        return True
    start_seconds, log_path = get_cpu_seconds(), fit.output_directory / "logs" / f"{fit}.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with log_path.open("a", buffering=1) as log_file, redirect_stdout(log_file):
            load_table(fit.predictions_path, lambda: predict_test_split(fit, init_directory), blocking=False)
    except Timeout:
        print(f"{fit}: running in another process", file=sys.stderr)
    except Exception:  # the other fits still run
        print(f"{fit} failed; its output is in {log_path}\n{traceback.format_exc()}", file=sys.stderr)
        return False
    else:
        print(f"{fit}: {get_cpu_seconds() - start_seconds:.0f} CPU seconds", file=sys.stderr)
    return True


def main() -> None:
    arguments = parse_arguments()
    tables = [table for part in arguments.parts or PARTS for table in PARTS[part]]
    rows = sorted((row for table in tables for row in table.rows), key=lambda row: MODELS.index(row.model))
    fits = dict.fromkeys(fit for row in rows for fit in row.list_fits(arguments.output_directory, arguments.folds))
    failed_fits = [
        str(fit) for fit in fits if is_selected(fit, arguments) and not store_predictions(fit, arguments.init)
    ]
    print(LEGEND, *(format_table(table, arguments.output_directory, arguments.folds) for table in tables), sep="\n\n")
    if failed_fits:
        sys.exit(f"Failed: {', '.join(failed_fits)}.")


if __name__ == "__main__":
    main()
