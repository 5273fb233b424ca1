"""Run work on threads, in order and with a bounded amount in flight."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias, TypeVar

from cppca.parallel.blas import single_threaded_blas

Item = TypeVar("Item")
Result = TypeVar("Result")
#: Called with what is being done, how much of it is done, and how much there is.
Progress: TypeAlias = Callable[[str, int, int], None]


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
