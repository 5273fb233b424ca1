"""Integers to bytes and back, with asymmetric numeral systems.

The integers are held in floats, which the transforms on either side want. Nothing that steers
decoding depends on floating-point rounding.
"""

from functools import cache
from typing import Any

import constriction
import numpy as np

from cppca.arrays import Array
from cppca.errors import StreamError
from cppca.stream.v1.distributions import (
    N_CLASSES,
    N_LENGTHS,
    class_profile,
    length_model,
    split_class,
    table,
)

BLOCK = 64
_CHUNK_BITS = 16
_CLASS_BITS = 7
_GROUP = 4
_CHUNK_SIZES = 1 << np.minimum(np.arange(N_LENGTHS, dtype=np.int32), _CHUNK_BITS)
_uniform = cache(constriction.stream.model.Uniform)


def size_classes(magnitudes: Array) -> Array:
    """The class that suits values of each mean magnitude."""
    suited = class_profile()[0]
    classes: Array = np.searchsorted(np.sqrt(suited[1:] * suited[:-1]), magnitudes)
    return classes


class SymbolWriter:
    """Collects integers in the order that they will be read."""

    def __init__(self) -> None:
        self._runs: list[tuple[Any, ...]] = []

    def blocks(self, values: Array, classes: Array) -> None:
        """(planes, blocks, 64) integers, with a class for each block."""
        changes = np.diff(classes, axis=0, prepend=0)
        changes[:1] = np.diff(classes[:1], prepend=0)
        self.series(changes.ravel())
        rows = values.reshape(-1, BLOCK)
        for size_class, members in _members(classes):
            self._run(rows.take(members, axis=0).ravel(), size_class)

    def series(self, values: Array) -> None:
        """Integers of one size, whose number the reader knows."""
        if not values.size:
            return
        size_class = int(size_classes(np.abs(values).mean()))
        self._bits(np.array([size_class]), _CLASS_BITS)
        if size_class:
            padded = np.zeros(values.size + -values.size % _GROUP)
            padded[: values.size] = values
            self._run(padded, size_class)

    def spectra(self, rows: Array) -> None:
        """(rows, bands) integers; a smooth row is sent as its differences."""
        changes = np.diff(rows, prepend=0)
        smooth = np.abs(changes).sum(axis=1) < np.abs(rows).sum(axis=1)
        self._bits(smooth, 1)
        for row in np.where(smooth[:, None], changes, rows):
            self.series(row)

    def finish(self) -> bytes:
        coder = constriction.stream.stack.AnsCoder()
        for run in reversed(self._runs):
            coder.encode_reverse(*run)
        return bytes(coder.get_compressed().astype("<u4").tobytes())

    def _run(self, values: Array, size_class: int) -> None:
        number, shift = split_class(size_class)
        shape = table(number)
        high = np.floor(values * 2.0**-shift) if shift else values
        clipped = np.clip(high, -shape.limit, shape.limit)
        symbols = clipped.reshape(-1, len(shape.radix)) @ shape.radix
        symbols += len(shape.values) // 2
        self._runs.append((symbols.astype(np.int32), shape.model))
        beyond = np.abs(high[np.flatnonzero(np.abs(clipped, out=clipped) == shape.limit)])
        if beyond.size:
            excess = beyond.astype(np.int64) - shape.limit + 1
            lengths = np.frexp(excess)[1] - 1
            self._runs.append((lengths.astype(np.int32), length_model()))
            self._bits(excess - (np.int64(1) << lengths), lengths)
        if shift:
            self._bits(values - high * 2.0**shift, shift)

    def _bits(self, values: Array, widths: Array | int) -> None:
        for start, chosen, model in _chunks(widths):
            chunk = values[chosen].astype(np.int64) >> start & (1 << _CHUNK_BITS) - 1
            self._runs.append((chunk.astype(np.int32), *model))


class SymbolReader:
    """Reads back what a `SymbolWriter` wrote."""

    def __init__(self, data: bytes) -> None:
        if len(data) % 4 or data[-4:] == bytes(4):
            raise StreamError("its coded data does not end properly")
        self._coder = constriction.stream.stack.AnsCoder(np.frombuffer(data, "<u4").astype("u4"))

    def blocks(self, n_planes: int, n_blocks: int, dtype: type[np.floating[Any]]) -> Array:
        changes = self.series(n_planes * n_blocks).reshape(n_planes, n_blocks)
        changes[:1] = np.cumsum(changes[:1], axis=1)
        classes = np.cumsum(changes, axis=0)
        if not ((classes >= 0) & (classes < N_CLASSES)).all():
            raise StreamError("it names a size class that does not exist")
        rows = np.zeros((classes.size, BLOCK), dtype)
        for size_class, members in _members(classes):
            rows[members] = self._run(members.size * BLOCK, size_class, dtype).reshape(-1, BLOCK)
        return rows.reshape(n_planes, n_blocks, BLOCK)

    def series(self, count: int) -> Array:
        size_class = int(self._bits(1, _CLASS_BITS)[0]) if count else 0
        if size_class >= N_CLASSES:
            raise StreamError("it names a size class that does not exist")
        if not size_class:
            return np.zeros(count)
        return self._run(count + -count % _GROUP, size_class, np.float64)[:count]

    def spectra(self, n_rows: int, n_bands: int) -> Array:
        smooth = self._bits(n_rows, 1) > 0
        rows = np.array([self.series(n_bands) for _ in smooth]).reshape(n_rows, n_bands)
        rows[smooth] = np.cumsum(rows[smooth], axis=1)
        return rows

    def finish(self) -> None:
        if not self._coder.is_empty():
            raise StreamError("its coded data does not match its header")

    def _run(self, count: int, size_class: int, dtype: type[np.floating[Any]]) -> Array:
        number, shift = split_class(size_class)
        shape = table(number)
        symbols = self._coder.decode(shape.model, count // len(shape.radix))
        values: Array = shape.values.take(symbols, axis=0).ravel().astype(dtype, copy=False)
        beyond = np.flatnonzero(np.abs(values) == shape.limit)
        if beyond.size:
            lengths = self._coder.decode(length_model(), beyond.size)
            excess = (np.int64(1) << lengths) + self._bits(beyond.size, lengths) - 1
            values[beyond] += np.copysign(excess, values[beyond])
        if shift:
            values *= 2.0**shift
            values += self._bits(count, shift)
        return values

    def _bits(self, count: int, widths: Array | int) -> Array:
        values = np.zeros(count, np.int64)
        for start, chosen, model in _chunks(widths):
            amount = [count] if isinstance(chosen, slice) else []
            values[chosen] += self._coder.decode(*model, *amount).astype(np.int64) << start
        return values


def _chunks(widths: Array | int) -> list[tuple[int, slice | Array, tuple[Any, ...]]]:
    """Raw bits go 16 at a time, lowest first: the first bit, which values have it, the model."""
    if isinstance(widths, int):
        starts = range(0, widths, _CHUNK_BITS)
        return [(s, slice(None), (_uniform(1 << min(widths - s, _CHUNK_BITS)),)) for s in starts]
    chunks: list[tuple[int, slice | Array, tuple[Any, ...]]] = []
    for start in range(0, widths.max(), _CHUNK_BITS):
        (chosen,) = (widths > start).nonzero()
        chunks.append((start, chosen, (_uniform(), _CHUNK_SIZES[widths[chosen] - start])))
    return chunks


def _members(classes: Array) -> list[tuple[int, Array]]:
    """Each class above 0 that occurs, in order, with its blocks."""
    flat = classes.astype(np.uint8).ravel()
    order = np.argsort(flat, kind="stable")
    ends = np.cumsum(np.bincount(flat)).tolist()
    spans = zip(range(1, len(ends)), ends, ends[1:], strict=False)
    return [(size_class, order[start:stop]) for size_class, start, stop in spans if stop > start]
