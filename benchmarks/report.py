"""Time the metrics and the report on synthetic results: `PYTHONPATH=tests python benchmarks/report.py`."""

import resource
import tempfile
import time
from pathlib import Path

from synthetic_results import make_hourly_result, make_result

from vitimm_core.evaluation.summary import summarize_result
from vitimm_core.report import write_report

CASES = {
    "54 stays, with matplotlib's import": make_result(stay_count=54),
    "12,000 stays, one label": make_result(stay_count=12_000),
    "12,000 stays, 25 labels": make_result("multilabel", 12_000, 25),
    "12,000 stays, 25 labels, all tested": make_result("multilabel", 12_000, 25, split_fractions=(0, 0, 1)),
    "11,200 hourly stays, 6,000 tested": make_hourly_result("binary", 11_200, (0.41, 0.055, 0.535), 38),
}

for name, result in CASES.items():
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        summarize_result(result)
        write_report(result, Path(directory))
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"{name}: {time.process_time() - start_time:.1f} s of CPU, process peak {peak_megabytes} MB")
