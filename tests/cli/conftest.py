import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import cppca
from cppca.cli import main


def checked(arguments, status, output, errors, fails):
    """A failure must be one clear error, and a success must be quiet."""
    assert "Traceback" not in errors
    if fails:
        assert status != 0
        assert fails in errors
    else:
        complaints = [line for line in errors.splitlines() if "compiling" not in line.lower()]
        assert (status, complaints) == (0, [])
    return json.loads(output) if "--json" in arguments else output


@pytest.fixture
def folder(tmp_path, small, monkeypatch):
    """The current folder, which holds `scène 1.hdr`."""
    monkeypatch.chdir(tmp_path)
    cppca.write("scène 1.hdr", small)
    return tmp_path


@pytest.fixture
def run(folder):
    """Run a command in a process of its own."""

    def run(*arguments, fails=None, **options):
        command = [sys.executable, "-m", "cppca", *arguments]
        done = subprocess.run(command, capture_output=True, **options)
        return checked(arguments, done.returncode, done.stdout, done.stderr.decode(), fails)

    return run


@pytest.fixture
def call(folder):
    """Run a command in this process, which is quicker."""

    def call(*arguments, fails=None, **options):
        done = CliRunner().invoke(main, arguments, catch_exceptions=False, **options)
        return checked(arguments, done.exit_code, done.stdout_bytes, done.stderr, fails)

    return call
