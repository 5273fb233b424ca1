"""The check behind every reader: what it read, and what it named, must account for the file."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cppca.cube.cube import Cube, Extent, LazyArray
from cppca.errors import FileError
from cppca.files import reading

# A structured file may be twice the size of its arrays, and have this much for each one's tables.
OVERHEAD_BYTES = 1 << 13


def account_for(cube: Cube) -> None:
    """Refuse a file that is too short or that shows its header to be wrong; name any surplus."""
    cube.left_out += _surplus(cube.extent) if cube.extent else ()
    for name, companion in cube.companions.items():
        values = companion.values
        blamed = LazyArray(values.shape, values.dtype, partial(_read, cube.files[0], values))
        cube.companions[name] = replace(companion, values=blamed)


def stored_bytes(store: Any) -> int:
    """The size of an array that is not compressed, with its last chunks whole."""
    chunks = getattr(store, "chunks", None) or (1,) * len(store.shape)
    sizes = (n + -n % max(chunk, 1) for n, chunk in zip(store.shape, chunks, strict=True))
    return int(math.prod(sizes) * store.dtype.itemsize)


def _surplus(extent: Extent) -> tuple[str, ...]:
    file, needed, start, shape = extent
    size = file.stat().st_size
    spare = size - needed - (start or 0)
    if start is None:
        far_more = spare > needed + OVERHEAD_BYTES
        return (f"{spare:,} bytes of {file.name}, which no array accounts for",) * far_more
    if spare < 0:
        raise FileError(
            f"{file} has {size:,} bytes but its header describes {size - spare:,}. "
            "Copy the file again, or correct the header."
        )
    # More along the first axis leaves the rest in place. Along another, it scrambles them.
    first, *others = [spare % (needed // length) == 0 for length in shape] or [False]
    if spare and shape and (spare % needed == 0 or (any(others) and not first)):
        raise FileError(
            f"{file} holds {1 + spare / needed:.4g} times the {needed:,} bytes that its "
            "header describes. Correct the data type, or the number of lines, samples or bands."
        )
    return (f"the {spare:,} bytes {'after' if shape[1:] else 'besides'} the samples",) * (spare > 0)


def _read(file: Path, values: Any, key: Any) -> Any:
    """Companions are read while an output is written, which must not get the blame."""
    with reading(file):
        return values[key]
