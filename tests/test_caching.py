import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

from cppca.caching import Cache


def test_the_values_used_last_stay_within_the_capacity():
    cache, made = Cache(10, len), []
    for key in ("aaaa", "bbbb", "aaaa", "cccc", "aaaa", "bbbb", "x" * 11, "x" * 11):
        assert cache.get(key, lambda key=key: made.append(key) or key) == key
    assert made == ["aaaa", "bbbb", "cccc", "bbbb", "x" * 11, "x" * 11]


def test_threads_that_need_one_value_share_it():
    cache, together = Cache(1), threading.Barrier(4)

    def fetch(_):
        together.wait()
        return cache.get("key", lambda: sorted(range(100_000), key=str))

    with ThreadPoolExecutor(4) as pool:
        assert len(set(map(id, list(pool.map(fetch, range(4)))))) == 1


def test_a_pickled_copy_starts_empty():
    cache = Cache(2)
    cache.get("key", lambda: "old")
    assert pickle.loads(pickle.dumps(cache)).get("key", lambda: "new") == "new"
    assert cache.get("key", lambda: "new") == "old"
