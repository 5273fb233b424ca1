import csv
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import cppca

REFERENCE = Path(__file__).parents[1] / "benchmarks" / "reference"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real scenes and files, which is not part of the project."""
    folder = os.environ.get("CPPCA_SHARED")
    if not folder or not Path(folder).is_dir():
        pytest.skip("CPPCA_SHARED does not name the folder of real scenes")
    return Path(folder)


@pytest.fixture(scope="session")
def scene(shared):
    """Load a real scene's cube by name."""

    def load(name):
        with np.load(shared / "scenes" / f"{name}.npz") as archive:
            return archive["cube"]

    return load


@pytest.fixture(scope="session")
def small():
    """A generated int16 cube, 72 × 90 × 40, that streams hold in four strips."""
    cube = np.asarray(cppca.synthetic_scene(72, 90, 40, seed=1))
    cube.flags.writeable = False
    return cube


@pytest.fixture(scope="session")
def snr():
    """The SNR by its definition, independent of the package's own metrics."""

    def measure(original, decoded, valid=None):
        original = np.asarray(original, float).reshape(-1, original.shape[-1])
        valid = np.isfinite(original) if valid is None else valid.reshape(original.shape)
        first = np.where(valid, original, 0)
        second = np.where(valid, np.asarray(decoded, float).reshape(first.shape), 0)
        mean = first.sum(axis=0) / np.maximum(valid.sum(axis=0), 1)
        error = ((first - second) ** 2).sum()
        return 10 * np.log10((((first - mean) * valid) ** 2).sum() / error) if error else np.inf

    return measure


@pytest.fixture(scope="session")
def reference():
    """The rows of one of the tables of peers' figures."""

    def load(name):
        with (REFERENCE / f"{name}.csv").open() as file:
            return list(csv.DictReader(file))

    return load


@pytest.fixture
def start(tmp_path):
    """Start a command in `tmp_path`, to be sent input and signals."""

    def listen():  # A test runner in the background passes on signals as ignored.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    with ExitStack() as stack:

        def start(*arguments, **options):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            options = pipes | {"cwd": tmp_path, "preexec_fn": listen} | options
            process = subprocess.Popen([sys.executable, "-m", "cppca", *arguments], **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
