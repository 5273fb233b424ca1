"""The array type that signatures use, conversions between types, and ways to cut and sample."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

_GOLDEN = 0.618034


def as_bits(values: Array) -> Array:
    """A view in which NaN equals itself, and −0 differs from 0."""
    return values.view(f"u{values.itemsize}")


def trailing_zeros(values: Array) -> int:
    """How many low bits are 0 in all of some integers, up to 63."""
    every = int(np.bitwise_or.reduce(values, axis=None)) | 1 << 63
    return (every & -every).bit_length() - 1


def shortened(values: Array, n_bits: int) -> Array:
    """Rounded to this many significant bits."""
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fraction, n_bits)), exponent - n_bits))


def convert(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """Floats as `dtype`: rounded if it is an integer type, and clipped rather than wrapped."""
    limits = type_limits(dtype, values.dtype)
    return round_within(values.copy(), dtype, limits).astype(dtype, copy=False)


def type_limits(dtype: np.dtype[np.generic], working: np.dtype[np.generic]) -> Array | None:
    """The range of `dtype`, pulled in to values that `working` holds exactly."""
    if dtype.kind == "f" and dtype.itemsize >= working.itemsize:
        return None
    bounds = np.finfo(dtype.str) if dtype.kind == "f" else np.iinfo(dtype.str)
    limits = np.array([bounds.min, bounds.max], working)
    if int(limits[1]) > int(bounds.max):
        limits[1] = np.nextafter(limits[1], 0)
    return limits


def round_within(values: Array, dtype: np.dtype[np.generic], limits: Array | None) -> Array:
    if limits is not None:
        np.clip(values, limits[0], limits[1], out=values)
    if dtype.kind != "f":
        np.rint(values, out=values)
    return values


def spans(length: int, size: int) -> list[range]:
    """Consecutive runs of this size, or of one, that cover a length."""
    return [range(length)[part] for part in slices(length, size)]


def slices(length: int, size: int) -> Iterator[slice]:
    size = max(1, size)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def divide(items: range, count: int) -> list[range]:
    """About `count` runs of nearly equal length, none empty."""
    return [items[part] for part in equal_slices(len(items), count)]


def equal_slices(length: int, count: int) -> list[slice]:
    count = max(1, min(count, length))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def spread_out(count: int, room: int) -> Array:
    """`count` rising places under `room`, one in each equal part of it.

    Their offsets follow the golden ratio, so that no period in the data lines up with them.
    """
    places = np.arange(count) + np.arange(1, count + 1) * _GOLDEN % 1
    return (places / count * room).astype(np.int64)


def spread_order(count: int) -> Array:
    """The numbers under `count`, in golden-ratio order: any first few are evenly spread."""
    return np.argsort(np.arange(1, count + 1) * _GOLDEN % 1)


def leading_axes(vectors: Array, count: int) -> Array:
    """(entries, count): about the leading singular vectors of (vectors, entries), in no order.

    It is subspace iteration, since a whole covariance would grow with the square of the entries.
    """
    axes = vectors[:: len(vectors) // count | 1][:count].T
    for _ in range(3):
        axes = np.linalg.qr(vectors.T @ (vectors @ axes / np.abs(axes).max(initial=1)))[0]
    return axes


def precision_for(peak: float, resolution: float) -> type[np.floating[Any]]:
    """Single precision if it resolves `resolution` in values up to `peak`, with bits to spare."""
    squares_fit = resolution > 1e-12 and peak < 1e12
    return np.float32 if squares_fit and peak < resolution * 2**14 else np.float64
