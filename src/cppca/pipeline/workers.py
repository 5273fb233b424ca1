"""Run work on threads, in order and with a bounded amount in flight."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from cppca.options import whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")
#: Called with what is being done, how much of it is done, and how much there is.
Progress: TypeAlias = Callable[[str, int, int], None]

# Each thread holds a few strips, and past this many the Python between the products is the limit.
_MOST_DEFAULT_JOBS = 8
_STRIP_TEMPORARIES = 24 << 20


class Workers:
    """Threads of this process. `start_workers` makes them."""

    #: Whether `spread` runs in other processes.
    remote = False

    def __init__(self, pool: ThreadPoolExecutor, jobs: int, progress: Progress | None) -> None:
        self._pool, self.jobs, self._progress = pool, jobs, progress

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like the built-in `map`, always in this process."""
        if self.jobs == 1:
            return map(function, items)
        return in_order((self._pool.submit(function, item) for item in items), 2 * self.jobs)

    def spread(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]
    ) -> Iterator[Result]:
        """`function(shared, item)` for each item, wherever the workers are."""
        return self.map(partial(function, shared), items)

    def report(self, task: str, done: int, total: int) -> None:
        if self._progress:
            self._progress(task, done, total)


def in_order(futures: Iterable[Any], in_flight: int) -> Iterator[Any]:
    """Results of futures that are made on demand, a few ahead."""
    pending: deque[Any] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > in_flight:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@contextmanager
def start_workers(
    jobs: int | None = None, scheduler: Any = None, progress: Progress | None = None
) -> Iterator[Workers]:
    """`jobs` threads, by default one a core, or the workers of a Dask `scheduler`."""
    if jobs is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        jobs = min(cores or 1, _MOST_DEFAULT_JOBS)
    pool = ThreadPoolExecutor(whole_number("jobs", jobs, 1, 1024))
    # Freeing one large block teaches glibc to keep a strip's temporaries for the next strip,
    # rather than hand them back and fault them in again. That saves a sixth of the time.
    np.empty(_STRIP_TEMPORARIES, np.uint8)
    with single_threaded_blas():
        try:
            if scheduler is None:
                yield Workers(pool, jobs, progress)
            else:
                from cppca.pipeline.cluster import ClusterWorkers, connect

                with connect(scheduler) as client:
                    yield ClusterWorkers(pool, jobs, progress, client)
        finally:
            pool.shutdown(cancel_futures=True)


_lock = threading.Lock()
_limits: list[Any] = []


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The threads here fill the cores, so BLAS must not. The last user restores its setting."""
    with _lock:
        _limits.append(_limits[0] if _limits else _controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
