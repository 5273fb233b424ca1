"""Run work on threads or Dask, in order and with a bounded amount in flight."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from cppca.checks import whole_number
from cppca.parallel.blas import single_threaded_blas

Item = TypeVar("Item")
Result = TypeVar("Result")
#: Called with what is being done, how much of it is done, and how much there is.
Progress: TypeAlias = Callable[[str, int, int], None]
__all__ = ["Progress", "Workers", "single_threaded_blas", "start_workers"]

# Each thread holds a few strips, and past this many the Python between the products is the limit.
_MOST_DEFAULT_JOBS = 8
# More bytes than a strip's temporary arrays, and under the 32 MB up to which glibc adapts.
_STRIP_TEMPORARIES = 24 << 20


class Workers:
    """Threads of this process. `start_workers` makes them."""

    #: Whether `spread` runs in other processes.
    remote = False

    def __init__(self, pool: ThreadPoolExecutor, jobs: int, progress: Progress | None) -> None:
        self._pool, self.jobs, self._progress = pool, jobs, progress

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like the built-in `map`, always in this process."""
        function = single_threaded_blas()(function)
        if self.jobs == 1:
            return map(function, items)
        return in_order((self._pool.submit(function, item) for item in items), 2 * self.jobs)

    def spread(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]
    ) -> Iterator[Result]:
        """`function(shared, item)` for each item, wherever the workers are."""
        return self.map(partial(function, shared), items)

    def local(self) -> "Workers":
        """The same threads, for work that cannot leave this process."""
        return Workers(self._pool, self.jobs, self._progress)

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
    """`jobs` threads, by default one a core, or the workers of a Dask `scheduler`.

    One job starts no thread. No task is still running when this ends, even by an error.
    """
    if jobs is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        jobs = min(cores or 1, _MOST_DEFAULT_JOBS)
    pool = ThreadPoolExecutor(whole_number("jobs", jobs, 1, 1024))
    # Freeing one large block raises glibc's mmap threshold, so a strip's temporary arrays are
    # reused and not faulted in again. From file to file, that saves up to a fifth of the time.
    np.empty(_STRIP_TEMPORARIES, np.uint8)
    with single_threaded_blas(), ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)
        if scheduler is None:
            yield Workers(pool, jobs, progress)
        else:
            from cppca.parallel.cluster import ClusterWorkers

            yield stack.enter_context(ClusterWorkers(pool, jobs, progress).connected(scheduler))
