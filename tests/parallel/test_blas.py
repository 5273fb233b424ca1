"""BLAS has one thread while cppca works, in whichever thread, and the caller's number after."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import cppca
from cppca.parallel import blas, single_threaded_blas, start_workers


def counts(_=None):
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


@pytest.mark.parametrize("first_out", [0, 1])
def test_overlapping_calls_hold_one_thread_and_restore_the_callers(first_out):
    with threadpool_limits(2), ThreadPoolExecutor(1) as pool, ExitStack() as here:
        there = ExitStack()
        pool.submit(there.enter_context, single_threaded_blas()).result()
        assert counts() == {1}
        here.enter_context(single_threaded_blas())
        leave = [here.close, lambda: pool.submit(there.close).result()]
        leave.pop(first_out)()
        assert counts() == {1}
        leave[0]()
        assert counts() == {2}
        with threadpool_limits(1):
            assert counts() == {1}


def test_opening_a_stream_or_a_model_is_done_on_one_thread(small, monkeypatch):
    data, taken = cppca.encode(small, snr=30), cppca.project(small)
    both, model, seen = data + cppca.encode(small, snr=20), cppca.fit(taken), set()

    def watched(function):
        return lambda *args, **named: seen.update(counts()) or function(*args, **named)

    for name in ("svd", "eigh"):
        monkeypatch.setattr(np.linalg, name, watched(getattr(np.linalg, name)))
    with threadpool_limits(2):
        cppca.decode(data), cppca.info(both), cppca.detect(taken, model=model)
    assert seen == {1}


def test_a_limit_that_is_per_thread_is_set_in_every_worker(monkeypatch):
    class Mkl(threading.local):
        user_api, internal_api, filepath, num_threads = "blas", "mkl", "libmkl_rt.so", 4

        def set_num_threads(self, count):
            self.num_threads = count

    mkl = Mkl()
    controller = SimpleNamespace(lib_controllers=[mkl])
    monkeypatch.setattr(blas, "get_cached_controller", lambda: controller)
    with start_workers(3) as workers:
        assert set(workers.map(lambda _: mkl.num_threads, range(9))) == {1}
    assert mkl.num_threads == 4


def test_a_library_that_is_loaded_later_is_held_too():
    program = """
from threadpoolctl import threadpool_info
from cppca.parallel import start_workers
counts = lambda _: [info["num_threads"] for info in threadpool_info()]
with start_workers(2) as workers:
    import scipy.linalg
    before, (inside,) = max(counts(0)), workers.map(counts, [0])
assert set(inside) == {1} and set(counts(0)) == {before}
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)


def test_results_do_not_depend_on_the_calling_thread():
    cube = np.asarray(cppca.synthetic_scene(48, 60, 160))

    def trip(seed):
        data = cppca.encode(cube, subrate=0.3, seed=seed, n_partitions=16)
        return data, cppca.decode(data).tobytes(), cppca.reconstruct(data).tobytes()

    with threadpool_limits(1):
        alone = [trip(seed) for seed in range(3)]
    with threadpool_limits(2), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(trip, range(3))) == alone


def test_one_job_starts_no_thread(small, monkeypatch):
    monkeypatch.delattr(threading.Thread, "start")
    assert cppca.decode(cppca.encode(small, subrate=0.3, jobs=1), jobs=1).shape == small.shape
