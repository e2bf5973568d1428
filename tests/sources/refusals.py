"""Helpers that get a refusal's message and answer it as a user would, with the first flag of each question."""

import re
import shlex
import tempfile
from pathlib import Path

import pytest

import vitimm_core
from vitimm_core import UserError


def parse_first_answers(message):
    return [argument for line in re.findall(r"^     (--.*)$", message, re.MULTILINE) for argument in shlex.split(line)]


def prepare_dataset(tmp_path, data, **flags):
    return vitimm_core.prepare(data, out=Path(tempfile.mkdtemp(dir=tmp_path)), **flags)


def get_refusal(tmp_path, data, **flags):
    with pytest.raises(UserError) as refusal:
        prepare_dataset(tmp_path, data, **flags)
    return str(refusal.value)
