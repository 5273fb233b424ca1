"""A colour picture of any cube or stream."""

from typing import Any

from cppca.arrays import Array
from cppca.inputs.open import open_input


def quicklook(source: Any, *, salvage: bool = False, stream: int | None = None) -> Array:
    """A stretched colour picture. Of a large stream, only the overview that it carries is read.

    Parameters
    ----------
    source
        A cube, a stream or measurements.
    salvage, stream
        As for `decode`.

    Returns
    -------
    numpy.ndarray
        (rows, cols, 3) uint8, in natural colours if the cube has those wavelengths. No-data is 0,
        and nothing else is. Past half a million pixels, it shows every few rows and columns.

    Examples
    --------
    >>> import cppca
    >>> cppca.quicklook(cppca.synthetic_scene(40, 30, 20)).shape
    (40, 30, 3)
    """
    return open_input(source, salvage=salvage, stream=stream).as_cube().picture()
