"""The command line. Each command calls the Python API, which it imports only when it runs."""

from vitimm_core.cli import commands  # noqa: F401 (importing it registers the commands)
from vitimm_core.cli.app import app, main

__all__ = ["app", "main"]
