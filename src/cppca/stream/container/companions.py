"""Companion arrays in a stream: their description, and their values a part at a time."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array, spans
from cppca.caching import Cache
from cppca.checks import MAX_ROW_SAMPLES, MAX_ROWS, MAX_SAMPLES
from cppca.cube.companions import Companion
from cppca.errors import InputError, StreamError
from cppca.sensing.layout import Layout
from cppca.stream.fields import ensure, inflate, sample_type, type_code

#: Fixed by the format.
MAX_COMPANIONS = 1024
# A window reads whole parts, so they are small. Their rows are counted in 16 bits of a header.
_PART_BYTES, _MOST_PART_ROWS = 1 << 20, 1 << 15

#: What reads the payload of each part, by the span of the first axis that it holds.
Parts = Mapping[range, Callable[[], bytes]]


def describe_companions(companions: Mapping[str, Companion]) -> str:
    """As a setup stores them."""
    for name, companion in companions.items():
        if len(companions) > MAX_COMPANIONS or not _within_limits(companion.values.shape):
            raise InputError(
                f"The array {name} beside the cube has shape {companion.values.shape}, or is one "
                f"of over {MAX_COMPANIONS}, which is past the limits of a cube; remove it."
            )
    entries = [
        [name, type_code(np.dtype(c.values.dtype)).decode(), c.values.shape, c.dims, c.attributes]
        for name, c in companions.items()
    ]
    return json.dumps(entries, separators=(",", ":"), default=_plain) if entries else ""


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else np.asarray(value).tolist()


def companion_spans(companion: Companion) -> list[range]:
    length, *others = companion.values.shape
    row_bytes = math.prod(others) * np.dtype(companion.values.dtype).itemsize
    return spans(length, min(_PART_BYTES // row_bytes, _MOST_PART_ROWS))


def read_parts(companion: Companion) -> Iterator[Array]:
    return (companion.values[span.start : span.stop] for span in companion_spans(companion))


def pack_part(companion: Companion, span: range) -> bytes:
    """Delta coding of the values' bits, then a byte shuffle, then deflate."""
    dtype = np.dtype(companion.values.dtype).newbyteorder("<")
    values = np.ascontiguousarray(companion.values[span.start : span.stop], dtype)
    changes = values.view(f"<u{dtype.itemsize}").reshape(len(span), -1).copy()
    changes[1:] -= changes[:-1].copy()
    return zlib.compress(changes.view(np.uint8).reshape(-1, dtype.itemsize).T.tobytes())


def open_companions(
    description: str, layout: Layout, parts: Mapping[int, Parts], salvaged: bool
) -> dict[str, Companion]:
    """The arrays that a setup describes, read when asked for. The description is not trusted."""
    own = dict(zip(("rows", "cols", "bands"), layout.shape, strict=True))
    companions = {}
    try:
        entries = json.loads(description or "[]")
        ensure(len(entries) <= MAX_COMPANIONS, "it has too many companion arrays")
        for number, (name, code, shape, dims, attributes) in enumerate(entries):
            texts = all(isinstance(text, str) for text in (name, *dims))
            ensure(texts and isinstance(attributes, dict), "a companion array has no name")
            ensure(_within_limits(shape), "a companion array is out of range")
            for axis, size in zip(dims, shape, strict=True):
                fits = size >= own["rows"] if axis == "rows" else size == own.get(axis, size)
                ensure(fits, "a companion array does not match the cube")
            sizes = tuple(own.get(axis, size) for axis, size in zip(dims, shape, strict=True))
            found, dtype = parts.get(number, {}), sample_type(code.encode())
            # Like lost pixels, lost parts must not let a small file ask for a huge one.
            lost = max(0, sizes[0] - sum(map(len, found))) * math.prod(sizes[1:])
            ensure(salvaged or not lost, "a companion array is incomplete")
            if lost <= max(MAX_ROW_SAMPLES, layout.n_samples):
                values = _Stored(sizes, dtype, found)
                companions[name] = Companion(values, tuple(dims), attributes)
    except (AttributeError, RecursionError, TypeError, ValueError):
        raise StreamError("its companion arrays are not described properly") from None
    return companions


def _within_limits(shape: Any) -> bool:
    if not (0 < len(shape) <= 3 and all(isinstance(size, int) and size > 0 for size in shape)):
        return False
    rest = math.prod(shape[1:])
    return bool(shape[0] <= MAX_ROWS and rest <= MAX_ROW_SAMPLES and shape[0] * rest <= MAX_SAMPLES)


@dataclass
class _Stored:
    """Lost parts are NaN, or for integers 0, which a mask takes for invalid."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    parts: Parts
    _recent: Cache[Array] = field(default_factory=partial(Cache, 1))

    def __getitem__(self, part: slice) -> Array:
        rows = range(self.shape[0])[part]
        lost = np.nan if self.dtype.kind == "f" else 0
        values = np.full((len(rows), *self.shape[1:]), lost, self.dtype)
        for span in self.parts:
            if both := range(max(span.start, rows.start), min(span.stop, rows.stop)):
                whole = self._recent.get(span, partial(self._read, span))
                inside = whole[both.start - span.start : both.stop - span.start]
                values[both.start - rows.start : both.stop - rows.start] = inside
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def _read(self, span: range) -> Array:
        count, size = len(span) * math.prod(self.shape[1:]), self.dtype.itemsize
        problem = "The stream is not valid: a companion array is not the size that it says."
        ensure(count <= MAX_ROW_SAMPLES, problem)
        data = inflate(self.parts[span](), count * size)
        ensure(len(data) == count * size, problem)
        changes = np.frombuffer(data, np.uint8).reshape(size, count).T.copy().view(f"<u{size}")
        bits = np.cumsum(changes.reshape(len(span), -1), axis=0, dtype=f"u{size}")
        return bits.view(self.dtype).reshape(len(span), *self.shape[1:])
