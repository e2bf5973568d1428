"""The cache evicts the least recently used entries, except those in use and the user's files."""

import os
import subprocess
import sys

import pytest

from vitimm_core.storage.cache import get_or_build_entry

SCRIPT = """
import sys
from vitimm_core.storage.cache import get_or_build_entry
for letter in sys.argv[1]:
    get_or_build_entry("loaded", letter * 24, lambda directory: (directory / "value").write_bytes(bytes(1000)))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VITIMM_CACHE", str(tmp_path))
    monkeypatch.setenv("VITIMM_CACHE_LIMIT", "4kB")


def start_command(letters):
    """Return a process that has used an entry of 1,000 bytes for each of `letters`, and runs until its input closes."""
    process = subprocess.Popen([sys.executable, "-c", SCRIPT, letters], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def add_entry(letter):
    """Return the letters of the entries that remain."""
    directory = get_or_build_entry("loaded", letter * 24, lambda path: (path / "value").write_bytes(bytes(1000)))
    return "".join(sorted(path.name[0] for path in directory.parent.iterdir()))


def test_the_least_recently_used_entry_is_evicted_unless_it_holds_a_users_file(tmp_path):
    start_command("abcd").communicate()
    for timestamp, letter in enumerate("abcd"):
        os.utime(tmp_path / "loaded" / (letter * 24) / ".contents.json", (timestamp, timestamp))
    start_command("a").communicate()
    (tmp_path / "loaded" / ("b" * 24) / "notes.txt").write_text("mine")
    assert [add_entry(letter) for letter in "ef0"] == ["abde", "abef", "0bef"]


def test_one_process_fills_the_cache_to_its_limit_and_then_evicts():
    start_command("ab").communicate()
    assert [len(add_entry(letter)) for letter in "cdef"] == [3, 4, 4, 4]


def test_an_entry_is_kept_until_the_command_that_uses_it_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("VITIMM_CACHE_LIMIT", "0")
    with start_command("ab") as process:
        assert add_entry("c") == "abc"
        process.kill()
    assert add_entry("d") == "cd"
    assert len(list(tmp_path.glob(".lease-*"))) == 2  # this process's lease and its lock


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("", "50,000.0 MB  limit"), ("1.5 gb", "1,500.0 MB"), ("20G", "20,000.0 MB"), ("None", "No limit")],
)
def test_the_cache_command_shows_the_limit(vitimm, monkeypatch, setting, expected):
    monkeypatch.setenv("VITIMM_CACHE_LIMIT", setting)
    assert expected in vitimm("cache").out.splitlines()[-1]


@pytest.mark.parametrize("setting", ["20", "-1GB", "1.2.3GB", "lots"])
def test_an_invalid_limit_is_refused(vitimm, monkeypatch, setting):
    monkeypatch.setenv("VITIMM_CACHE_LIMIT", setting)
    result = vitimm("cache")
    assert result.status == 2 and f"VITIMM_CACHE_LIMIT cannot be '{setting}'" in result.err
