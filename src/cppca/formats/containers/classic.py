"""The header of a NetCDF-3 file. SciPy's reader confuses attributes with its own members."""

import math
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Extent
from cppca.cube.stored import LazyArray
from cppca.formats.containers.variables import Container, Variable

_TYPES = dict(enumerate(map(np.dtype, ("i1", "S1", ">i2", ">i4", ">f4", ">f8")), 1))


class _Header:
    """Its parts, in order. Numbers are big-endian, and every part is padded to four bytes."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size

    def take(self, count: int) -> bytes:
        if self._file.tell() + count > self._size:
            raise EOFError("it ends inside its header")
        return self._file.read(count + -count % 4)[:count]

    def integer(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size))

    def name(self) -> str:
        return self.take(self.integer()).decode(errors="replace")

    def items(self) -> range:
        self.take(4)  # The tag of the list.
        return range(self.integer())

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in self.items():
            name, dtype = self.name(), _TYPES[self.integer()]
            data = self.take(self.integer() * dtype.itemsize)
            found[name] = data if dtype.kind == "S" else np.frombuffer(data, dtype)
        return found


def list_classic(path: Path) -> tuple[Container, Extent]:
    with path.open("rb") as file:
        header = _Header(file, path.stat().st_size)
        version, n_records = header.take(4)[3], header.integer()
        dimensions = [(header.name(), header.integer()) for _ in header.items()]
        tags, listed = header.attributes(), []
        for _ in header.items():
            name, axes = (
                header.name(),
                [dimensions[header.integer()] for _ in range(header.integer())],
            )
            attributes, dtype, _ = header.attributes(), _TYPES[header.integer()], header.take(4)
            listed.append((name, axes, attributes, dtype, header.integer(4 * version)))
        end = file.tell()
    # A first dimension of length 0 counts records, each with a slice of every such variable.
    slabs = [
        math.prod(size for _, size in axes[1:]) * dtype.itemsize
        for _, axes, _, dtype, _ in listed
        if axes and not axes[0][1]
    ]
    record = sum(size + -size % 4 for size in slabs) if len(slabs) > 1 else sum(slabs)
    variables = []
    for name, axes, attributes, dtype, start in listed:
        shape = tuple(size or n_records for _, size in axes)
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        strides[:1] = [record] if axes and not axes[0][1] else strides[:1]
        last = start + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        end = max(end, last + dtype.itemsize if all(shape) else 0)
        store = LazyArray(shape, dtype, partial(_fetch, path, shape, dtype, start, strides))
        variables.append(Variable(name, store, tuple(name for name, _ in axes), attributes))
    padded = min(end + -end % 4, max(end, path.stat().st_size))
    return Container(variables, {"": tags}, format="netcdf"), Extent(path, padded, 0)


def _fetch(path: Path, shape: Any, dtype: Any, start: int, strides: Any, key: Any) -> Array:
    # The map lasts for one strip, so its pages do not add up in resident memory.
    data = np.memmap(path, mode="r")
    whole = np.ndarray(shape, dtype, data, start, strides) if all(shape) else np.empty(shape, dtype)
    return np.array(whole[*key, ...])
