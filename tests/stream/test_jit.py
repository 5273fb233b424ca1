"""A kernel cache that cannot be read or written costs a compilation, and nothing more."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
from cppca.stream.jit import kernel

@kernel
def twice(number):
    return 2 * number

@kernel
def odd(number):
    return twice(number) + 1

print(odd(20))
"""


@pytest.fixture
def compiles(tmp_path):
    """Run a program with two kernels, and say whether it had to compile them."""
    (tmp_path / "program.py").write_text(PROGRAM)
    folders = dict.fromkeys(("NUMBA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"), str(tmp_path / "cache"))

    def run():
        command = [sys.executable, tmp_path / "program.py"]
        result = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (0, "41\n"), result.stderr
        return "compiling" in result.stderr

    return run


def test_a_damaged_cache_is_filled_again(compiles, tmp_path):
    assert compiles()
    for pattern, length in (("*.nbi", 0), ("*.nbc", 100)):
        (path,) = tmp_path.rglob(pattern)
        path.write_bytes(path.read_bytes()[:length])
        assert compiles()
        compiles()
        assert not compiles()


def test_kernels_run_with_nowhere_to_cache_them(compiles, tmp_path):
    # A file in a folder's place stops even the superuser from writing there.
    (tmp_path / "cache").touch()
    (tmp_path / "__pycache__").touch()
    assert compiles()
