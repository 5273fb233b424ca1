"""A spectral library as its users see it: a table of (spectra, bands)."""

from typing import Any

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata

LIBRARY_TYPE = "ENVI Spectral Library"


def is_library(metadata: Metadata) -> bool:
    return " ".join(metadata.envi.get("file type", "").lower().split()) == LIBRARY_TYPE.lower()


def presented(cube: Cube) -> Cube:
    """The cube as `cppca.read` returns it: with two axes if it is a spectral library."""
    needs_wrapping = cube.flat and cube.ndim == 3 and is_library(cube.metadata)
    return SpectralLibrary(cube) if needs_wrapping else cube


class SpectralLibrary(Cube):
    """A flat cube whose `shape` and indices have two axes."""

    ndim = 2

    def __init__(self, cube: Cube) -> None:
        self._cube = cube
        self.__dict__ |= {key: value for key, value in vars(cube).items() if key[0] != "_"}
        self.shape = cube.shape[0], cube.shape[2]  # type: ignore[assignment]

    def as_cube(self) -> Cube:
        """The same spectra as (spectra, 1, bands), which is how they are worked on."""
        self._cube.metadata, self._cube.companions = self.metadata, self.companions
        return self._cube

    def read_rows(self, start: int, stop: int) -> Array:
        return self._cube.read_rows(start, stop)

    def rows_in(self, n_bytes: int) -> int:
        return self._cube.rows_in(n_bytes)

    def __getitem__(self, key: Any) -> Any:
        return self.__array__()[key]

    def __repr__(self) -> str:
        return repr(self._cube)
