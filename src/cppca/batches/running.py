"""Share files among threads or a cluster. One that fails does not stop the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from cppca.addresses import Address
from cppca.errors import describe
from cppca.parallel import Progress, start_workers

# Up to this many samples a file goes whole to one thread: a few seconds' work, which is how long
# Ctrl-C then takes. Larger ones go one at a time, with their strips shared. A cluster's limit is
# higher, since its memory grows with its threads, and it gains more from sharing the fits too.
_WHOLE_SAMPLES, _WHOLE_SAMPLES_REMOTE = 1 << 23, 1 << 28
# Progress within a file is counted in per cent.
_STEPS_A_FILE = 100

Source: TypeAlias = Path | Address


class Outcome(NamedTuple):
    """What became of one input."""

    source: Source
    status: Literal["done", "skipped", "failed", "ignored"]
    output: Path | None = None
    #: What `encode_file`, `decode_file` or `info` returned.
    result: Any = None
    #: Why it failed, or was ignored.
    error: str | None = None
    #: For the journal.
    entry: Any = None


class Resources(NamedTuple):
    """What some work may use, as the keywords of `encode_file` and `decode_file`."""

    jobs: int | None
    scheduler: Any = None
    progress: Progress | None = None


#: Deals with one file, or returns None if it has more samples than the last argument.
Action: TypeAlias = Callable[[Source, Resources, float], Outcome | None]


def run_all(
    task: str, action: Action, sources: Sequence[Source], resources: Resources
) -> Iterator[Outcome]:
    """The outcome of each file, as it comes. Progress is reported as one `task`."""
    n_done = reached = 0

    def advance(_part: str = "", done: int = 0, total: int = 1) -> None:
        nonlocal reached
        reached = max(reached, _STEPS_A_FILE * n_done + _STEPS_A_FILE * done // total)
        workers.report(task, reached, _STEPS_A_FILE * len(sources))

    def outcomes() -> Iterator[Outcome | None]:
        most, large = _WHOLE_SAMPLES_REMOTE if workers.remote else _WHOLE_SAMPLES, []
        alone = workers.spread(partial(_attempt, Resources(1), most), action, sources)
        for source, outcome in zip(sources, alone, strict=True):
            large += [] if outcome else [source]
            yield outcome
        for source in large:
            yield _attempt(resources._replace(progress=advance), math.inf, action, source)

    with start_workers(*resources) as workers:
        advance()
        for outcome in filter(None, outcomes()):
            n_done += 1
            advance()
            yield outcome


def _attempt(resources: Resources, most: float, action: Action, source: Source) -> Outcome | None:
    try:
        return action(source, resources, most)
    except Exception as error:
        return Outcome(source, "failed", error=describe(error))
