"""A process that other code has changed: floats flushed to zero, or forked during a call."""

import os
import platform
import subprocess
import sys

import pytest

FLUSHED = """
import ctypes, struct, sys, cppca, numpy as np
tiny = (np.asarray(cppca.synthetic_scene(20, 24, 30)) * 10.0 ** -np.arange(20, 50)).astype("f4")
def trips():
    streams = [cppca.encode(tiny, max_error=bound, jobs=2) for bound in (0, "1%", 1e-42)]
    return [(data, cppca.decode(data).tobytes()) for data in streams]
usual, libm, state = trips(), ctypes.CDLL(None), ctypes.create_string_buffer(32)
libm.fegetenv(state)
struct.pack_into("<I", state, 28, struct.unpack_from("<I", state, 28)[0] | 0x8040)
libm.fesetenv(state)
assert trips() == usual and usual[0][1] == tiny.tobytes()
assert sys.float_info.min / 2 == 0, "The caller's mode was not given back"
"""

FORKED = """
import os, signal, threading, cppca, numpy as np
from numba.core.compiler_lock import global_compiler_lock
from cppca.parallel import single_threaded_blas
cube = np.asarray(cppca.synthetic_scene(12, 12, 8))
cppca.encode(cube)
def busy():
    while True:
        with single_threaded_blas(), global_compiler_lock:
            pass
threading.Thread(target=busy, daemon=True).start()
for _ in range(8):
    if not (child := os.fork()):
        signal.alarm(120)
        os._exit(not np.array_equal(cppca.decode(cppca.encode(cube)), cube))
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 flags")
def test_exact_modes_give_the_same_bytes_under_flush_to_zero():
    subprocess.run([sys.executable, "-c", FLUSHED], check=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_that_is_forked_during_a_call_does_not_hang():
    subprocess.run([sys.executable, "-c", FORKED], check=True)
