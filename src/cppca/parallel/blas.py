"""Hold BLAS to one thread while cppca works, and give the caller's settings back afterwards.

cppca's own threads fill the cores, and the last bits of a product depend on BLAS's thread count.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import OpenBLASController, get_cached_controller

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
    if library.internal_api == "openblas":
        return bool(library.threading_layer == "openmp")
    return bool(library.internal_api == "mkl")


def _restore(settings: Iterable[tuple[Any, int]]) -> None:
    for library, count in settings:
        if library.num_threads == 1:  # If not, the caller has chosen again since.
            _set(library, count)


def _set(library: Any, count: int) -> None:
    # threadpoolctl ignores every thread but the first that set a limit, until that is cleared.
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()
