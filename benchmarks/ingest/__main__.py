"""`python -m benchmarks.ingest [FORMAT ...]` prints a line for each format: `vitimm prepare` beside chunked pandas."""

import argparse

from benchmarks.ingest import EXPORTS, measure_ingest

_DEFAULT_NAMES = ("mimic", "tables", "eicu", "omop", "fhir")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", choices=EXPORTS, help=f"by default: {' '.join(_DEFAULT_NAMES)}")
    size_group = parser.add_mutually_exclusive_group()
    size_group.add_argument("--scale", type=float, default=1, help="multiplies each format's default number of rows")
    size_group.add_argument("--rows", type=int, help="the number of rows of each format's largest table")
    parser.add_argument("--no-baseline", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.formats or _DEFAULT_NAMES:
        row_count = arguments.rows or round(arguments.scale * EXPORTS[name][1])
        result = measure_ingest(name, row_count, has_baseline=not arguments.no_baseline)
        parts = [f"{name}: {row_count:,} rows, {result['event_count']:,} events"]
        for label in ("vitimm",) if arguments.no_baseline else ("vitimm", "baseline"):
            seconds, cpu_seconds, gigabytes = (result[f"{label}_{key}"] for key in ("s", "cpu_s", "peak_gb"))
            parts.append(f"{label} {seconds:.1f} s, {cpu_seconds:.1f} CPU-s, {gigabytes:.2f} GB")
        parts += [] if arguments.no_baseline else [f"ratio {result['ratio']:.2f}"]
        print("; ".join(parts), flush=True)


if __name__ == "__main__":
    main()
