"""What every format's writer is given and must do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.companions import Companion
from cppca.cube.metadata import Metadata
from cppca.errors import InputError
from cppca.files import PathLike, atomic_outputs, writing


@dataclass(frozen=True)
class Output:
    """The checked arguments of `create`."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    metadata: Metadata
    flat: bool
    row_chunk: int
    overwrite: bool
    protect: tuple[PathLike, ...]
    companions: Mapping[str, Companion]

    def staged(
        self, paths: Sequence[Path] = (), *, folder: bool = False
    ) -> AbstractContextManager[list[Path]]:
        """Temporary paths that become `paths` (by default, the output's one path) on success."""
        return atomic_outputs(
            paths or [self.path], overwrite=self.overwrite, protect=self.protect, folder=folder
        )

    @property
    def portable_dtype(self) -> np.dtype[Any]:
        """`dtype`, with float16 widened for the formats that lack it."""
        return np.dtype("float32") if self.dtype == np.float16 else self.dtype


class Writer(ABC):
    """Takes a cube's rows a strip at a time.

    If `parallel`, strips may come in any order, from several threads, provided each starts at a
    multiple of `row_chunk`. If not, they come from one thread, in order. If `remote_safe`, each
    strip is a file of its own, so pickled copies on other hosts may write them too. `left_out`
    names what the format cannot hold.
    """

    parallel = False
    remote_safe = False
    left_out: tuple[str, ...] = ()

    def __init__(self, output: Output) -> None:
        self._path = output.path
        self._shape = output.shape

    def write_rows(self, start: int, block: Array) -> None:
        """Write a (rows, cols, bands) block whose first row is row `start` of the cube."""
        if block.shape[1:] != self._shape[1:] or not 0 <= start <= self._shape[0] - len(block):
            raise InputError(
                f"A block of shape {block.shape} at row {start} does not fit a cube of shape "
                f"{self._shape}; give whole rows that lie inside it."
            )
        if len(block):
            with writing(self._path):
                self._write(start, block)

    @abstractmethod
    def _write(self, start: int, block: Array) -> None: ...


def arranged(block: Array, interleave: str, dtype: np.dtype[Any]) -> Array:
    """A (rows, cols, bands) block, contiguous in the order that `interleave` stores it."""
    if interleave != "bsq":
        return np.ascontiguousarray(block if interleave == "bip" else block.mT, dtype)
    planes = block.transpose(2, 0, 1)
    if block.strides[2] > block.strides[1]:
        return np.ascontiguousarray(planes, dtype)
    # Transposing a few rows at a time stays in the processor's cache, and is faster.
    result = np.empty(planes.shape, dtype)
    step = max(1, (1 << 16) // block[0].size)
    for row in range(0, len(block), step):
        result[:, row : row + step] = planes[:, row : row + step]
    return result
