"""Threads and Dask, behind one map."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from cppca.checks import whole_number
from cppca.parallel.blas import single_threaded_blas
from cppca.parallel.threads import Progress, Workers

__all__ = ["Progress", "Workers", "single_threaded_blas", "start_workers"]

# Each thread holds a few strips, and past this many the Python between the products is the limit.
_MOST_DEFAULT_JOBS = 8
# More bytes than a strip's temporary arrays, and under the 32 MB up to which glibc adapts.
_STRIP_TEMPORARIES = 24 << 20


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
