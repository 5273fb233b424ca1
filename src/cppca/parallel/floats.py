"""IEEE 754 arithmetic while cppca works, whatever mode the process is in.

A library that was built with fast-math switches on flush-to-zero as it loads. Tiny floats would
then be lost, and a decoder's predictions could differ from its encoder's.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# More than any C library's `fenv_t` takes.
_ENVIRONMENT_BYTES = 256


@contextmanager
def subnormal_floats() -> Iterator[None]:
    """The mode belongs to a thread, which gets its own back afterwards."""
    if sys.float_info.min / 2 > 0 or os.name != "posix":
        yield
        return
    libm, saved = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    libm.fegetenv(saved)
    # C's FE_DFL_ENV, which is a symbol on macOS and the address −1 on Linux.
    libm.fesetenv(getattr(libm, "_FE_DFL_ENV", ctypes.c_void_p(-1)))
    try:
        yield
    finally:
        libm.fesetenv(saved)
