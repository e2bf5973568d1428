"""Opens a local page in headless Chromium. The calling test is skipped if Chromium is not installed."""

import os
import re
import shutil
import subprocess
import tempfile
from html import escape
from pathlib import Path

import pytest

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def run_chromium(page, *flags):
    """Return the standard output of Chromium for the local file `page`, with `flags` such as `--screenshot=FILE`."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium on the PATH")
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [program, *_FLAGS, *root_flags, f"--user-data-dir={profile}", *flags, page.resolve().as_uri()]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


def has_horizontal_overflow(page, width):
    """Return whether `page` as a whole scrolls horizontally in a window of `width` pixels."""
    # An iframe is needed: Chromium's windows have a minimum width, and the pages' own policy forbids scripts.
    probe = (
        f'<meta charset="utf-8"><iframe style="width: {width}px; border: 0" '
        f'srcdoc="{escape(page.read_text(encoding="utf-8"))}" '
        'onload="document.title = this.contentDocument.documentElement.scrollWidth"></iframe>'
    )
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "probe.html").write_text(probe, encoding="utf-8")
        dom = run_chromium(Path(directory) / "probe.html", "--dump-dom", "--hide-scrollbars")
    return int(re.search(r"<title>(\d+)</title>", dom)[1]) > width
