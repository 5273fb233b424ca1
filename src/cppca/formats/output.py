"""What every format's `create` is given, and what it yields."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array, slices
from cppca.checks import check_cube
from cppca.cube.companions import Companion
from cppca.cube.cube import AxisView
from cppca.cube.metadata import Metadata
from cppca.errors import InputError
from cppca.files import PathLike, atomic_outputs, writing

_TRANSPOSE_SAMPLES = 1 << 16  # So many stay in the processor's second-level cache.


@dataclass
class Output:
    """A file to write.

    `shape` is (rows, cols, bands), and `flat` asks for (samples, bands) where the format has it.
    `row_chunk` is the height of the file's chunks. The files in `protect` are never replaced.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    metadata: Metadata = field(default_factory=Metadata)
    companions: Mapping[str, Companion] = field(default_factory=dict)
    flat: bool = False
    row_chunk: int = 32
    overwrite: bool = False
    protect: Iterable[PathLike] = ()

    def __post_init__(self) -> None:
        self.shape, self.companions = tuple(map(int, self.shape)), self.companions or {}
        check_cube(self.shape, np.dtype(self.dtype))
        self.dtype = np.dtype(self.dtype).newbyteorder("=")
        self.metadata = (self.metadata or Metadata()).checked_for(self.shape[2], self.dtype)

    def staged(self, *paths: Path, folder: bool = False) -> AbstractContextManager[list[Path]]:
        """Temporary paths that become `paths` (by default, the output's one path) on success."""
        paths = paths or (self.path,)
        return atomic_outputs(paths, overwrite=self.overwrite, protect=self.protect, folder=folder)

    @property
    def portable_dtype(self) -> np.dtype[Any]:
        """`dtype`, with float16 widened for the formats that lack it."""
        return np.dtype("float32") if self.dtype == np.float16 else self.dtype


@dataclass
class Writer:
    """Takes a cube's rows a strip at a time, and hands them to the format's `store`.

    If `parallel`, strips may come in any order, from several threads, provided each starts at a
    multiple of `row_chunk`. If not, they come from one thread, in order. If `remote_safe`, each
    strip is a file of its own, so pickled copies on other hosts may write them too. `left_out`
    names what the format cannot hold.
    """

    path: Path
    shape: tuple[int, ...]
    store: Callable[[int, Array], None]
    parallel: bool = False
    remote_safe: bool = False
    left_out: tuple[str, ...] = ()

    def write_rows(self, start: int, block: Array) -> None:
        """Write a (rows, cols, bands) block whose first row is row `start` of the cube."""
        if block.shape[1:] != self.shape[1:] or not 0 <= start <= self.shape[0] - len(block):
            raise InputError(
                f"A block of shape {block.shape} at row {start} does not fit a cube of shape "
                f"{self.shape}; give whole rows that lie inside it."
            )
        if len(block):
            with writing(self.path):
                self.store(start, block)


def arranged(block: Array, axes: Sequence[int | None], dtype: Any) -> Array:
    """Rows of an array, contiguous with their axes in this order, as `AxisView` takes it."""
    view = AxisView(block, axes)[:]
    if 0 not in axes or view.strides[-1] == view.itemsize:
        return np.asarray(view, dtype, order="C")
    # A blocked transpose: a few rows at a time, which is faster than all at once.
    result = np.empty(view.shape, dtype)
    for rows in slices(len(block), _TRANSPOSE_SAMPLES // block[0].size):
        result[row_index(axes, rows)] = view[row_index(axes, rows)]
    return result


def row_index(axes: Sequence[int | None], rows: slice) -> tuple[slice, ...]:
    """The index of some rows in an array that has its axes in this order."""
    return tuple(rows if axis == 0 else slice(None) for axis in axes)
