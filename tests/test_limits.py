"""An input that exceeds a limit is refused before it can exhaust memory or time."""

import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pandas as pd
import pydicom
import pytest
from synthetic_data import write_cohort

RESOURCE_LIMITED_SCRIPT = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from vitimm_core.cli import main
main()
"""
STAYS = pd.DataFrame({"stay_id": ["1"]})


def write_study(directory, kind, path, **columns):
    """Write a cohort of one stay with this study. Like each writer below, return the value for `--modality`."""
    write_cohort({"stays": STAYS, "studies": STAYS.assign(kind=kind, path=path, **columns)}, directory)
    return kind


def write_png(directory, side):
    def encode_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    (directory / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", zlib.compress(bytes(99))))
    return write_study(directory, "cxr", "a.png")


def write_oversized_image(directory):
    return write_png(directory, 60_000)


def write_oversized_cine(directory):
    cine = pydicom.Dataset()
    cine.SOPClassUID = pydicom.uid.UltrasoundMultiFrameImageStorage
    cine.set_pixel_data(np.zeros((2, 8, 8), np.uint8), "MONOCHROME2", 8)
    cine.NumberOfFrames = 10**8
    cine.save_as(directory / "a.dcm", enforce_file_format=True)
    return write_study(directory, "echo", "a.dcm")


def write_oversized_record(directory):
    (directory / "a.hea").write_text("a 1 500 900000000000\na.dat 16 200/mV 16 0 0 0 0 II\n")
    (directory / "a.dat").write_bytes(bytes(100))
    return write_study(directory, "ecg", "a")


def write_oversized_report(directory):
    write_png(directory, 1)
    return write_study(directory, "cxr", "a.png", text="word " * 300_000)


def write_oversized_chart(directory):
    events = pd.DataFrame({"stay_id": "1", "time": 1, "variable": [f"v{index}" for index in range(5000)], "value": 1})
    write_cohort({"stays": STAYS, "events": events}, directory)
    (directory / "all.py").write_text(
        "from vitimm_core import Chart, hookimpl\n"
        "load = hookimpl(lambda stay: stay.events)\nrender = hookimpl(lambda data: Chart.from_events(data))\n"
    )
    return f"all={directory / 'all.py'}"


def write_oversized_workbook(directory):
    write_cohort({"stays": STAYS}, directory)
    with zipfile.ZipFile(directory / "events.xlsx", "w") as workbook:
        workbook.writestr("xl/sharedStrings.xml", "<sst/>")
        workbook.filelist[0].file_size = 2**40
    return "clinical"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.parametrize(
    ("quantity", "write_input"),
    [
        ("pixels", write_oversized_image),
        ("frames", write_oversized_cine),
        ("samples", write_oversized_record),
        ("characters", write_oversized_report),
        ("variables", write_oversized_chart),
        ("unpacked bytes", write_oversized_workbook),
    ],
)
def test_an_oversized_input_is_refused_within_memory_and_cpu_limits(tmp_path, quantity, write_input):
    flags = ["--data", tmp_path, "--modality", write_input(tmp_path), "--stay", "1", "--preset", "small"]
    command = [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, "preview", *flags, "--out", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2, result.stderr
    message = result.stderr.replace(str(tmp_path), "")
    assert quantity in message and "limit" in message
