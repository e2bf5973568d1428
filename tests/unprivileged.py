"""Run the command line under ordinary file permissions, also when the tests run as root."""

import os
import shutil
import subprocess
import sys

import pytest


def run_unprivileged(*arguments):
    """Return the completed `vitimm` process. Root keeps its uid, and loses its right to ignore permissions."""
    command = [sys.executable, "-m", "vitimm_core", *map(str, arguments)]
    if sys.platform == "win32":
        pytest.skip("needs POSIX file permissions")
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("as root, needs setpriv to enforce file permissions")
        command = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *command]
    return subprocess.run(command, capture_output=True, text=True)
