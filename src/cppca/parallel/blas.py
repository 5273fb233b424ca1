"""Hold BLAS to one thread while cppca works, and give the caller's settings back afterwards.

cppca's own threads fill the cores, and the last bits of a product depend on BLAS's thread count.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import get_cached_controller

from cppca.parallel.floats import subnormal_floats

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
        with subnormal_floats():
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
