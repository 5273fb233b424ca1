"""Hold BLAS to one thread while cppca works, and give the caller's settings back afterwards.

cppca's own threads fill the cores, and the last bits of a product depend on BLAS's thread count.
"""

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
_n_users = 0
#: By file, each library with one setting for the whole process, and the caller's setting.
_shared: dict[str, tuple[Any, int]] = {}


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Every thread that works must enter this. Calls may nest, and overlap in any order."""
    global _n_users
    local: dict[str, tuple[Any, int]] = {}
    with _lock:
        _n_users += 1
    try:
        with _lock:
            for library in get_cached_controller().lib_controllers:
                if library.user_api == "blas" and (count := library.num_threads) not in (1, None):
                    (local if _per_thread(library) else _shared)[library.filepath] = library, count
                    _set(library, 1)
        yield
    finally:
        with _lock:
            _n_users -= 1
            _restore(local.values())
            if not _n_users:
                _restore(_shared.values())
                _shared.clear()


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
