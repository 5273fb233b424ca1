"""Run work on threads or Dask, in order and with a bounded amount in flight."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from cppca.checks import whole_number
from cppca.errors import CPPCAError, InputError, require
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
# A scheduler that is running answers well within this.
_CONNECT_SECONDS = 10
# Long enough for a worker to compile and finish a few strips; a cluster that takes more is stuck.
_CLOSE_SECONDS = 30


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
            yield stack.enter_context(ClusterWorkers(pool, jobs, progress).connected(scheduler))


class ClusterWorkers(Workers):
    """Fits stay in this process; strips are read, measured and written by the workers."""

    remote = True

    @contextmanager
    def connected(self, scheduler: Any) -> Iterator["ClusterWorkers"]:
        """At the end this waits for running tasks, or they would write into an abandoned output.

        Cancelling them would only hide them: Dask cannot stop a task that is running.
        """
        self._sent: dict[int, tuple[Any, Any]] = {}
        self._running: list[Any] = []
        with self._connect(scheduler) as self._client:
            try:
                yield self
            finally:
                deadline = time.monotonic() + _CLOSE_SECONDS
                while not all(t.done() for t in self._running) and time.monotonic() < deadline:
                    time.sleep(0.01)

    def spread(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]
    ) -> Iterator[Result]:
        """Items may hold Dask arrays, which arrive computed."""
        threads = sum(self._client.nthreads().values())
        if not threads:
            raise InputError("The Dask scheduler has no workers; start some with `dask worker`.")
        if id(shared) not in self._sent:
            # Unlike scattered data, a task's result is made again if its worker is lost.
            # A closure carries the object there without Dask looking inside it.
            self._sent[id(shared)] = shared, self._client.submit(lambda: shared, pure=False)
        handle = self._sent[id(shared)][1]
        dask = require("dask", extra="dask", purpose="Running on a cluster")
        run = dask.delayed(_run, pure=False)
        tasks = (self._start(run(function, handle, item)) for item in items)
        try:
            yield from in_order(tasks, 2 * threads)
        except (self._dask.KilledWorker, CancelledError) as error:
            raise CPPCAError(
                f"The Dask cluster gave up on a task ({type(error).__name__}). Check that it is "
                "still running, and that its workers have this cppca and 500 MB a thread."
            ) from error

    def _connect(self, scheduler: Any) -> Any:
        """A client for an address or a cluster, to enter. A client that is given stays open."""
        self._dask = require("distributed", extra="dask", purpose="Running on a cluster")
        if isinstance(scheduler, self._dask.Client):
            return nullcontext(scheduler)
        try:
            return self._dask.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {scheduler}: {error}. "
                "Start one with `dask scheduler`, and give the address that it prints."
            ) from None

    def _start(self, delayed: Any) -> Any:
        task = self._client.compute(delayed)
        self._running = [task, *(other for other in self._running if not other.done())]
        return task


def _run(function: Callable[[Any, Item], Result], shared: Any, item: Item) -> Result:
    with single_threaded_blas():
        return function(shared, item)
