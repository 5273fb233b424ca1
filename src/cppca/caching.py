"""The one cache: of the values that were used last, shared by threads."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache, cached

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """Holds `capacity` values, or that total of their `size_of`. A pickled copy starts empty."""

    def __init__(self, capacity: float, size_of: Callable[[Value], float] | None = None) -> None:
        self._arguments = capacity, size_of
        self._values: LRUCache[Hashable, Value] = LRUCache(capacity, size_of)
        self._changed = threading.Condition()
        keep = cached(self._values, lambda key, make: key, condition=self._changed)
        #: `get(key, make)`: the value, made if need be. Other threads that need it wait for it.
        self.get: Callable[[Hashable, Callable[[], Value]], Value] = keep(lambda key, make: make())

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, self._arguments

    def pop(self, key: Hashable) -> Value | None:
        with self._changed:
            return self._values.pop(key, None)

    def clear(self) -> None:
        with self._changed:
            self._values.clear()
