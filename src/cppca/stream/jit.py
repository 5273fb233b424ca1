"""The one way that inner loops are compiled: by Numba, cached, without the interpreter lock.

A plain `kernel` has no fast-math, so each floating-point operation is rounded as IEEE 754 says, in
the order written, on every processor.
"""

import logging
import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import overload

Function = TypeVar("Function", bound=Callable[..., Any])
Real = TypeVar("Real", float, np.float32)


class _Compiling(event.Listener):
    """A fork waits while another thread compiles, since Numba's lock would hang the child."""

    lock = threading.RLock()

    def on_start(self, event: event.Event) -> None:
        self.lock.acquire()

    def on_end(self, event: event.Event) -> None:
        self.lock.release()


if hasattr(os, "register_at_fork"):
    event.register("numba:compiler_lock", _Compiling())  # type: ignore[no-untyped-call]
    _release = _Compiling.lock.release
    os.register_at_fork(
        before=_Compiling.lock.acquire, after_in_parent=_release, after_in_child=_release
    )


def kernel(function: Function, fastmath: bool | set[str] = False) -> Function:
    """Compile on first use. Nothing checks an index, and division by zero does not raise.

    A kernel that another kernel calls is compiled into that one, so only calls from Python touch
    the cache. If that cannot be read or written, the kernel is compiled without it.
    """
    # The cache is filed under this name, and Numba notices changes in the kernel's own file only.
    function.__qualname__ += f"_{_digest():08x}"
    compiled: Any = None
    options: Any = {"nogil": True, "error_model": "numpy", "fastmath": fastmath}

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal compiled
        try:
            compiled = compiled or numba.njit(function, cache=True, **options)
            return compiled(*arguments)
        except (IndexError, MemoryError):  # The only errors of a kernel that has started.
            raise
        except Exception:  # Reading a damaged cache can raise any other.
            with suppress(OSError, RuntimeError):  # This empties it, for the next run to fill.
                numba.njit(function, cache=True).recompile()
            compiled = numba.njit(function, **options)
            return compiled(*arguments)

    def called_by_kernel(*types: Any) -> Function:
        _explain_pause()
        return function

    # Inlined, a call in a loop no longer counts references to its arrays, which is slow.
    overload(call, jit_options=options | {"forceinline": True}, strict=False)(called_by_kernel)
    return cast(Function, call)


def kernel_of_sums(function: Function) -> Function:
    """For an encoder's estimates only: sums may be reordered, and so vectorised."""
    return kernel(function, {"reassoc"})


@cache
def _digest() -> int:
    """A checksum of every source file that holds a kernel."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return zlib.crc32(b"".join(source for source in sources if b"@kernel" in source))


@cache
def _explain_pause() -> None:
    logging.getLogger("cppca").warning(
        "cppca is compiling its coder, which takes a few seconds. Later runs skip this."
    )


@kernel
def smaller(a: Real, b: Real) -> Real:
    """`min` in one instruction rather than three. If either is NaN, the result is `b`."""
    return a if a < b else b


@kernel
def larger(a: Real, b: Real) -> Real:
    """`max`, likewise."""
    return a if a > b else b
