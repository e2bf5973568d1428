"""`python -m benchmarks [NAME ...]` prints a line `NAME RATIO` for each; details go to standard error."""

import sys
from contextlib import redirect_stdout
from importlib import import_module

DEFAULT_BENCHMARKS = {
    "script-trees": "script:measure_trees",
    "script-train": "script:measure_train",
    "script-train-cached": "script:measure_cached_train",
    "script-predict": "script:measure_predict",
    "draw": "rendering:measure_clinical",
    "draw-medications": "rendering:measure_medications",
    "draw-ecg": "rendering:measure_ecg",
    "draw-reused-figure": "rendering:measure_reused_figure",
    "xray": "xray:measure_xray_loading",
    "ingest": "ingest:measure_ingest",
    "ingest-eicu": "ingest:measure_eicu",
    "ingest-omop": "ingest:measure_omop",
    "ingest-fhir": "ingest:measure_fhir",
    "ingest-tables": "ingest:measure_tables",
    "start-up": "commands:measure_startup",
    "cuda-step": "gpu:measure_against_authors",
    "cuda-step-bf16": "gpu:measure_against_bf16",
    "cuda-skipping": "gpu:measure_skipping",
    "feed": "gpu:measure_feed",
}
SLOW_BENCHMARKS = {
    "time-to-accuracy": "time_to_accuracy:measure_time_to_accuracy",
    "shared-cores": "shared_cores:measure_slowdown",
    "hourly": "hourly:measure_hourly_prediction",
    "sweep": "sweep:measure_sweep_time",
    "scale": "scale:measure_scaling",
    "commands": "commands:measure_all_commands",
}


def main(names: list[str]) -> None:
    benchmarks = DEFAULT_BENCHMARKS | SLOW_BENCHMARKS
    if unknown_names := set(names) - benchmarks.keys():
        sys.exit(f"Unknown benchmark {unknown_names.pop()}. Available: {', '.join(benchmarks)}.")
    for name in names or DEFAULT_BENCHMARKS:
        module_name, function_name = benchmarks[name].split(":")
        with redirect_stdout(sys.stderr):
            result = getattr(import_module(f"benchmarks.{module_name}"), function_name)()
        if isinstance(result, str):
            print(f"{name}: unmeasured, {result}", file=sys.stderr)
            continue
        if "ratio" in result:
            print(f"{name} {result.pop('ratio'):.2f}", flush=True)
        print("".join(f"    {label}: {value:.4g}\n" for label, value in result.items()), end="", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
