"""Share files among threads or a cluster. One that fails does not stop the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from cppca.errors import describe
from cppca.parallel import Progress, start_workers

# Up to this many samples a file goes whole to one thread: a few seconds' work, which is how long
# Ctrl-C then takes. Larger ones go one at a time, with their strips shared. A cluster's limit is
# higher, since its memory grows with its threads, and it gains more from sharing the fits too.
_MOST_SAMPLES, _MOST_SAMPLES_REMOTE = 1 << 23, 1 << 28
_STEPS_A_FILE = 100


class Outcome(NamedTuple):
    """What became of one input."""

    source: Path
    status: Literal["done", "skipped", "failed"]
    output: Path | None = None
    #: What `encode_file`, `decode_file` or `info` returned.
    result: Any = None
    error: str | None = None
    #: For the journal.
    entry: Any = None


@dataclass(frozen=True)
class Resources:
    """What one file may use."""

    jobs: int | None
    scheduler: Any = None
    progress: Progress | None = None
    #: A larger file is left for later.
    most_samples: float = float("inf")

    @property
    def options(self) -> dict[str, Any]:
        return {"jobs": self.jobs, "scheduler": self.scheduler, "progress": self.progress}


#: Deals with one file, or returns None if it is too large for its resources.
Action: TypeAlias = Callable[[Path, Resources], Outcome | None]


def run_all(
    task: str,
    action: Action,
    sources: Sequence[Path],
    *,
    jobs: int | None,
    scheduler: Any,
    progress: Progress | None,
) -> Iterator[Outcome]:
    """The outcome of each file, as it comes. Progress is reported as one `task`."""
    n_done = reached = 0

    def advance(_part: str = "", done: int = 0, total: int = 1) -> None:
        nonlocal reached
        reached = max(reached, _STEPS_A_FILE * n_done + _STEPS_A_FILE * done // total)
        workers.report(task, reached, _STEPS_A_FILE * len(sources))

    with start_workers(jobs, scheduler, progress) as workers:
        advance()
        alone = Resources(1, most_samples=_MOST_SAMPLES_REMOTE if workers.remote else _MOST_SAMPLES)
        attempt, large = partial(_attempt, action), list[Path]()

        def outcomes() -> Iterator[Outcome | None]:
            for index, outcome in enumerate(workers.spread(attempt, alone, sources)):
                if outcome is None:
                    large.append(sources[index])
                yield outcome
            yield from map(partial(attempt, Resources(jobs, scheduler, advance)), large)

        for outcome in filter(None, outcomes()):
            n_done += 1
            advance()
            yield outcome


def _attempt(action: Action, resources: Resources, source: Path) -> Outcome | None:
    try:
        return action(source, resources)
    except Exception as error:
        return Outcome(source, "failed", error=describe(error))
