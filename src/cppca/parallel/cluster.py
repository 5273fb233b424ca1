"""The same strip functions on the workers of a Dask cluster."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext
from typing import Any

from cppca.errors import CPPCAError, InputError, require
from cppca.parallel import Item, Result, Workers, in_order
from cppca.parallel.blas import single_threaded_blas

dask, distributed = (
    require(name, extra="dask", purpose="Running on a cluster") for name in ("dask", "distributed")
)
# A scheduler that is running answers well within this.
_CONNECT_SECONDS = 10
# Long enough for a worker to compile and finish a few strips; a cluster that takes more is stuck.
_CLOSE_SECONDS = 30


def _connect(scheduler: Any) -> Any:
    """A client for an address or a cluster, to enter. A client that is given stays open."""
    if isinstance(scheduler, distributed.Client):
        return nullcontext(scheduler)
    try:
        return distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {scheduler}: {error}. "
            "Start one with `dask scheduler`, and give the address that it prints."
        ) from None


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
        with _connect(scheduler) as self._client:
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
        run = dask.delayed(_run, pure=False)
        tasks = (self._start(run(function, handle, item)) for item in items)
        try:
            yield from in_order(tasks, 2 * threads)
        except (distributed.KilledWorker, CancelledError) as error:
            raise CPPCAError(
                f"The Dask cluster gave up on a task ({type(error).__name__}). Check that it is "
                "still running, and that its workers have this cppca and 500 MB a thread."
            ) from error

    def _start(self, delayed: Any) -> Any:
        task = self._client.compute(delayed)
        self._running = [task, *(other for other in self._running if not other.done())]
        return task


def _run(function: Callable[[Any, Item], Result], shared: Any, item: Item) -> Result:
    with single_threaded_blas():
        return function(shared, item)
