"""The bytes of one Zarr chunk: one predictor and its tiles, with no stream around them."""

import math
import struct
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array, slices
from cppca.checks import check_cube
from cppca.cube.metadata import Metadata
from cppca.cube.validity import is_invalid
from cppca.encoding.exact.design import design_predictor
from cppca.encoding.exact.tile import code_samples
from cppca.encoding.sample import sample_patches
from cppca.errors import StreamError
from cppca.formats.arrays import as_cube
from cppca.parallel.blas import single_threaded_blas
from cppca.stream.fields import Fields, deflated, ensure, raw, type_code
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.tile import unpack_samples

_Shape = tuple[int, int, int]
_VERSION = 1
_HEAD = struct.Struct("<B2sBBB")
_COUNT = struct.Struct("<I")
_EXACT, _ON_GRID = range(2)
_INDEX = np.dtype(np.int32)
# Bounds the memory that coding a tile takes.
_TILE_SAMPLES = 1 << 22
# Past this share of varied samples that miss the grid, coding all without loss is smaller.
_MOST_KEPT = 0.25
# Enough to tell how many distinct values a chunk has.
_GLIMPSE_SAMPLES = 1 << 16
# Each axis is tried as the bands with so many planes, and must beat the last by this much.
_TRIED_PLANES, _USUAL_AXIS_LEAD = 8, 0.03
#: The index of a sample that is kept exactly.
KEPT = -(1 << 31)
# A step just under twice the bound leaves room for rounding a grid point to the sample type.
_FLOAT_STEP = 2 - 2.0**-6
# Doubles hold every integer below this, and the sums and differences of two.
_EXACT_INTEGERS = 2.0**52
# The doubles of this many samples stay in the processor's cache.
_RUN_SAMPLES = 1 << 15


@single_threaded_blas()
def pack_chunk(chunk: Array, band_axis: int | None, max_error: Any, fill: Any) -> bytes:
    """A chunk of any number of axes from two up, of a real type."""
    dtype = chunk.dtype.newbyteorder("=")
    fill = np.asarray(0 if fill is None else fill, dtype)
    used = _without_padding(chunk.astype(dtype, copy=False), fill)
    band_axis = find_band_axis(used, fill) if band_axis is None else band_axis % chunk.ndim
    used = np.moveaxis(used, band_axis, -1)
    block = used.reshape(_cube_shape(used.shape))
    check_cube(block.shape, dtype)
    bounds = np.atleast_1d(np.asarray(max_error, np.float64))[: block.shape[2]]
    on_grid = _pack_on_grid(block, bounds, fill)
    kind, body = (_ON_GRID, on_grid) if on_grid else (_EXACT, _pack_tiles(block, None))
    head = _HEAD.pack(_VERSION, type_code(dtype), kind, chunk.ndim, band_axis)
    data = head + raw(np.array(chunk.shape + used.shape), "u4") + raw(fill, dtype) + body
    return data + _COUNT.pack(zlib.crc32(data))


@single_threaded_blas()
def unpack_chunk(data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The chunk, which must be of this shape and type."""
    if data[-4:] != _COUNT.pack(zlib.crc32(data[:-4])):
        raise StreamError("A chunk of the Zarr array is damaged; restore it from a copy.")
    if data[0] > _VERSION:
        raise StreamError(f"A chunk of the Zarr array is in version {data[0]}; upgrade cppca.")
    try:
        return _unpack(Fields(data[:-4]), shape, dtype.newbyteorder("="))
    except StreamError as error:
        raise StreamError(
            f"A chunk of the Zarr array is not valid: {error}. Check that it belongs to this array."
        ) from None


def _unpack(fields: Fields, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    version, code, kind, n_axes, band_axis = fields.unpack(_HEAD)
    ensure(version == _VERSION and kind < 2 and band_axis < n_axes > 1, "its header is wrong")
    whole, used = map(tuple, fields.array(2 * n_axes, "u4").reshape(2, -1).tolist())
    ensure((code, whole) == (type_code(dtype), tuple(shape)), "it has another type or shape")
    order = [*(axis for axis in range(n_axes) if axis != band_axis), band_axis]
    fits = all(0 < size <= shape[axis] for size, axis in zip(used, order, strict=True))
    ensure(fits, "it is too large")
    (fill,), cube_shape = fields.array(1, dtype), _cube_shape(used)
    if kind == _EXACT:
        block = _unpack_tiles(fields, cube_shape, dtype, None)
    else:
        block = _unpack_on_grid(fields, cube_shape, dtype, fill == 0)
    ensure(not fields, "it is longer than its header says")
    values = np.moveaxis(block.reshape(used), -1, band_axis)
    if values.shape == tuple(shape):
        return values
    chunk = np.full(shape, fill, dtype)
    chunk[tuple(map(slice, values.shape))] = values
    return chunk


def find_band_axis(chunk: Array, fill: Array) -> int:
    """Zarr tells a codec no names. But bands far apart show the same detail, and rows do not."""
    likeness = np.zeros(chunk.ndim)
    likeness[-1] = _USUAL_AXIS_LEAD
    # Of more than three axes the first are time, which repeats too. A table looks alike both ways.
    axes = [axis for axis, size in enumerate(chunk.shape) if size > 1][-3:]
    for axis in axes if len(axes) == 3 else ():
        spread = np.unique(np.linspace(0, chunk.shape[axis] - 1, _TRIED_PLANES).astype(int))
        planes, (down, across) = chunk.take(spread, axis), set(axes) - {axis}
        planes = np.where(is_invalid(planes, fill.item()), np.nan, planes).astype(float)
        detail = np.moveaxis(np.diff(np.diff(planes, axis=down), axis=across), axis, 0)
        detail = np.nan_to_num(detail.reshape(len(spread), -1))
        if len(detail := detail[detail.std(axis=1) > 0]) > 1:
            # The share of each plane's detail that another explains, less what chance would.
            shares = (np.corrcoef(detail) - np.eye(len(detail))) ** 2
            likeness[axis] += shares.max(axis=1).mean() - 2 * _TRIED_PLANES / detail.shape[1]
    return int(np.argmax(likeness))


def _cube_shape(shape: tuple[int, ...]) -> _Shape:
    """Leading axes, such as time, are stacked as rows. Pixels along one axis are one column."""
    long = [size for size in shape[:-1] if size > 1]
    n_columns = long[-1] if len(long) > 1 else 1
    return math.prod(long) // n_columns, n_columns, shape[-1]


def _without_padding(chunk: Array, fill: Array) -> Array:
    """Zarr pads a chunk at an array's edge with the fill value."""
    bits = np.dtype(f"u{chunk.itemsize}")
    used = chunk.view(bits) != fill.view(bits)
    for axis in range(chunk.ndim):
        if not used.take(-1, axis).any():
            others = tuple(other for other in range(chunk.ndim) if other != axis)
            size = np.flatnonzero(used.any(others)).max(initial=0) + 1
            chunk = chunk[(slice(None),) * axis + (slice(size),)]
    return chunk


def _pack_on_grid(block: Array, bounds: Array, fill: Array) -> bytes | None:
    if not (bounds if block.dtype.kind == "f" else np.floor(bounds)).any():
        return None
    grid, indices = to_grid(block, bounds, fill)
    # Floats that hold counts may be on a coarser grid already, which exact coding finds.
    glimpse = np.s_[:: block.size // _GLIMPSE_SAMPLES | 1]
    samples, points = (np.unique(array.flat[glimpse]) for array in (block, indices))
    if len(samples) <= len(points) < block.flat[glimpse].size // 2 and block.dtype.kind == "f":
        return None
    kept = block[indices == KEPT].view(f"u{block.itemsize}")
    if (kept == kept[:1]).all():
        kept = kept[:1]
    elif np.count_nonzero(kept[1:] != kept[:-1]) > _MOST_KEPT * block.size:
        return None
    planes = np.frombuffer(raw(kept, kept.dtype), np.uint8).reshape(-1, block.itemsize).T
    numbers = raw(np.concatenate([grid.origin, grid.step]), "f8")
    return deflated(numbers) + deflated(planes.tobytes()) + _pack_tiles(indices, KEPT)


def _unpack_on_grid(fields: Fields, shape: _Shape, dtype: np.dtype[Any], zero: bool) -> Array:
    numbers = fields.inflated(16 * shape[2]).rest()
    ensure(len(numbers) in (16, 16 * shape[2]), "its grid has the wrong number of bands")
    origin, step = np.frombuffer(numbers, "<f8").reshape(2, -1)
    planes = np.frombuffer(fields.inflated(math.prod(shape) * dtype.itemsize).rest(), np.uint8)
    indices = _unpack_tiles(fields, shape, _INDEX, KEPT)
    grid, missing = ChunkGrid(origin, step, zero), indices == KEPT
    block = np.concatenate([grid.values(rows, dtype) for rows in _runs(indices)])
    counts = (dtype.itemsize, dtype.itemsize * np.count_nonzero(missing))
    ensure(len(planes) in counts, "it has the wrong number of exact samples")
    kept = planes.reshape(dtype.itemsize, -1).T.tobytes()
    block[missing] = np.frombuffer(kept, dtype.newbyteorder("<"))
    return block


def _pack_tiles(block: Array, nodata: Any) -> bytes:
    n_rows, n_columns, n_bands = block.shape
    n_tiles = -(-n_rows // max(1, _TILE_SAMPLES // (n_columns * n_bands)))
    height, n_pixels = -(-n_rows // n_tiles), n_rows * n_columns
    cube = as_cube(block)
    cube.metadata = Metadata(nodata=nodata)
    sample, bounds = partial(sample_patches, cube), np.zeros(n_bands)
    # A stream pays for two copies of its predictor, and a chunk for one.
    predictor = design_predictor(sample, n_bands, bounds, 2 * n_pixels, height * n_columns)
    parts = [_COUNT.pack(height), predictor.payload]
    for rows in slices(n_rows, height):
        invalid = cube.validity.invalid_mask(rows.start, block[rows])
        payload = code_samples(block[rows], predictor, cube.validity, invalid).payload
        parts += [_COUNT.pack(len(payload)), payload]
    return b"".join(parts)


def _unpack_tiles(fields: Fields, shape: _Shape, dtype: np.dtype[Any], nodata: Any) -> Array:
    (height,) = fields.unpack(_COUNT)
    ensure(height, "its tiles have no rows")
    predictor, block = Predictor.parse(fields, shape[2], dtype), np.empty(shape, dtype)
    for rows in slices(shape[0], height):
        unpack_samples(fields.take(*fields.unpack(_COUNT)), predictor, block[rows], nodata)
    return block


@dataclass(frozen=True, eq=False)
class ChunkGrid:
    """Index k stands for origin + k × step. Both are one number, or one for each band.

    Zarr rewrites part of a chunk by decoding all of it and coding it again. Each sample goes to its
    grid point or is kept exactly, and a grid point goes to itself, so errors never add up. So the
    grid depends on the bound and the fill value alone, and must stay the same in every release.
    """

    origin: Array
    step: Array
    #: Whether 0 has index 0 to itself, which moves the points below it down by one index. Zarr's
    #: default fill value is 0, and dark bands have too many to list.
    zero: bool

    def values(self, indices: Array, dtype: np.dtype[Any]) -> Array:
        """The points of (rows, cols, bands) indices, rounded to the type and inside its range."""
        with np.errstate(all="ignore"):
            points: Array = (indices + (indices < 0) if self.zero else indices) * self.step
            points += self.origin
            if self.zero:
                points[indices == 0] = 0
            if dtype.kind != "f":
                limits = np.iinfo(dtype)
                low, high = max(limits.min, -_EXACT_INTEGERS), min(limits.max, _EXACT_INTEGERS)
                np.clip(points, low, high, out=points)
            return points.astype(dtype)

    def cells(self, samples: Array) -> Array:
        """The index of the nearest point, as a float. A cell includes its upper end."""
        places: Array = samples - self.origin
        places /= self.step
        places -= 0.5
        np.ceil(places, out=places)
        if self.zero:
            places -= samples < 0
        return places


def to_grid(block: Array, bounds: Array, fill: Any) -> tuple[ChunkGrid, Array]:
    """The grid, and the int32 index of each sample.

    `bounds` has one number, or one for each band. The fill value lies at the end of a cell, so
    no other sample is moved onto it.
    """
    floats = block.dtype.kind == "f"
    with np.errstate(all="ignore"):
        bounds = bounds if floats else np.floor(bounds)
        step = _FLOAT_STEP * bounds if floats else 2 * bounds + 1
        origin = np.fmod(float(fill), step) - (step / 2 if floats else bounds)
        grid = ChunkGrid(np.nan_to_num(origin), step, zero=bool(fill == 0))
        indices = np.concatenate([_indices(rows, grid, bounds, fill) for rows in _runs(block)])
    for marker in _markers(block, 2 * float(bounds.max()) + 1):
        indices[block == marker] = KEPT
    return grid, indices


def _indices(samples: Array, grid: ChunkGrid, bounds: Array, fill: Any) -> Array:
    cells = grid.cells(samples)
    fits = np.abs(cells) < -KEPT
    points = grid.values(cells, samples.dtype)
    errors = np.abs(np.subtract(points, samples, dtype=np.float64))
    if samples.dtype.kind == "f":
        fits &= errors < bounds  # A difference may have been rounded down to the bound.
    else:
        fits &= (errors <= bounds) & (np.abs(samples, dtype=np.float64) < _EXACT_INTEGERS)
    fits &= grid.cells(points) == cells
    fits &= (points == fill) == (samples == fill)
    return np.where(fits, cells, KEPT).astype(np.int32)


def _markers(block: Array, gap: float) -> list[Any]:
    """The lowest and the highest value, if no other is within `gap`.

    That is how no-data looks when Zarr has not been told of it, as with xarray's `_FillValue`.
    """
    values = block[np.isfinite(block)] if block.dtype.kind == "f" else block
    ends = (values.min(), values.max()) if values.size else ()
    markers = []
    for end, nearest, other_end in zip(ends, (np.min, np.max), ends[::-1], strict=False):
        neighbour = nearest(values, where=values != end, initial=other_end)
        if neighbour == end or abs(neighbour.item() - end.item()) > gap:
            markers.append(end)
    return markers


def _runs(block: Array) -> list[Array]:
    return np.array_split(block, min(len(block), 1 + block.size // _RUN_SAMPLES))
