"""The same arithmetic in any process: BLAS on one thread, and IEEE 754 floats, while cppca works.

cppca's own threads fill the cores, and the last bits of a product depend on BLAS's thread count.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import get_cached_controller

# Builds of OpenBLAS, such as those in NumPy's and SciPy's wheels, decorate its function's name.
_OPENBLAS_SETTERS = [
    f"{prefix}openblas_set_num_threads{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_", "_64")
]

_lock = threading.Lock()
#: The threads that are at work, once for each call that they are in.
_users: list[int] = []
#: By file, each library with one setting for the whole process, and the caller's setting.
_shared: dict[str, tuple[Any, int]] = {}
# More than any C library's `fenv_t` takes.
_ENVIRONMENT_BYTES = 256


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Every thread that works must enter this, which also gives it IEEE 754 arithmetic.

    Calls may nest, and overlap in any order.
    """
    local: dict[str, tuple[Any, int]] = {}
    with _lock:
        _users.append(user := threading.get_ident())
    try:
        with _lock:
            for library in get_cached_controller().lib_controllers:
                if library.user_api == "blas" and (count := library.num_threads) not in (1, None):
                    (local if _per_thread(library) else _shared)[library.filepath] = library, count
                    _set(library, 1)
        with _subnormal_floats():
            yield
    finally:
        with _lock:
            _users.remove(user)
            _restore(local.values())
            _restore_shared()


def _restore_shared() -> None:
    if not _users:
        _restore(_shared.values())
        _shared.clear()


def _after_fork() -> None:
    """Only the thread that forked lives on in the child, so the others' calls are over."""
    _users[:] = [user for user in _users if user == threading.get_ident()]
    _restore_shared()
    _lock.release()


if hasattr(os, "register_at_fork"):  # A child must not inherit the lock from another thread.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork
    )


def _per_thread(library: Any) -> bool:
    openmp = library.internal_api == "openblas" and library.threading_layer == "openmp"
    return bool(openmp or library.internal_api == "mkl")


def _restore(settings: Iterable[tuple[Any, int]]) -> None:
    for library, count in settings:
        if library.num_threads == 1:  # If not, the caller has chosen again since.
            _set(library, count)


def _set(library: Any, count: int) -> None:
    setter = library.set_num_threads
    # While one thread holds a limit on OpenBLAS, threadpoolctl ignores all others. Calls come from
    # any thread, so they use OpenBLAS's own function.
    if library.internal_api == "openblas" and not _per_thread(library):
        found = (getattr(library.dynlib, name, None) for name in _OPENBLAS_SETTERS)
        setter = next(filter(None, found), setter)
    setter(count)


@contextmanager
def _subnormal_floats() -> Iterator[None]:
    """Undo flush-to-zero, which a library built with fast-math switches on, for this thread."""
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
