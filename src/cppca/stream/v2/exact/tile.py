"""The samples of an exact tile."""

import struct
import zlib
from dataclasses import replace

import numpy as np

from cppca.arrays import Array
from cppca.screening.aside import SetAside
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.aside import unpack_aside
from cppca.stream.v2.entropy.series import unpack_integers
from cppca.stream.v2.exact.holes import Holes, copy_twins, unpack_twins
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.patch import unpack_patch
from cppca.stream.v2.exact.pyramid import patches

#: A tile starts with the checksum of its decoded samples, and these flags.
HEAD = struct.Struct("<IB")
VERBATIM, TWINS, NUDGES, SATURATED = 1, 2, 4, 8


def unpack_samples(payload: bytes, predictor: Predictor, out: Array, nodata: float | None) -> None:
    """Fill C-contiguous (rows, cols, bands) from a tile's payload."""
    fields = Fields(payload)
    checksum, kind = fields.unpack(HEAD)
    ensure(kind == VERBATIM or kind & ~(2 * SATURATED - 2) == 0, "it is of an unknown kind")
    if kind == VERBATIM:
        planes = fields.inflated(out.nbytes).array(out.nbytes, np.uint8).reshape(out.itemsize, -1)
        out.reshape(-1)[:] = planes.T.ravel().view(out.dtype.newbyteorder("<"))
    else:
        with np.errstate(all="ignore"):
            _unpack_predicted(fields, kind, predictor, out, nodata)
    ensure(not fields and checksum_of(out) == checksum, "it does not decode to what was coded")


def _unpack_predicted(
    fields: Fields, kind: int, predictor: Predictor, out: Array, nodata: float | None
) -> None:
    n_rows, n_columns, n_bands = out.shape
    aside = unpack_aside(fields, n_rows * n_columns, n_bands, out.dtype)
    ensure(not aside.flagged_bands.size, "it has flagged bands, which an exact tile cannot")
    twins = unpack_twins(fields, n_rows, n_columns) if kind & TWINS else np.zeros(0, np.int64)
    limits = fields.array(2, out.dtype) if predictor.bounds.any() else None
    holes = Holes.of(aside, out.shape, twins)
    for window in patches(out.shape):
        if holes.pixels[window].all():
            out[window] = 0
        unpack_patch(fields, holes.within(window), predictor, limits, out[window])

    decoded = out.reshape(-1)
    copy_twins(out.reshape(-1, n_bands), twins, n_columns)
    if kind & NUDGES:
        clashes = np.flatnonzero(decoded == nodata)
        signs = fields.array((len(clashes) + 7) // 8, np.uint8)
        nudge(decoded, clashes, np.unpackbits(signs, count=len(clashes), bitorder="little") > 0)
    if kind & SATURATED and limits is not None:
        saturate(decoded, fields, limits[1])
    restore(out, aside)


def restore(block: Array, aside: SetAside) -> None:
    replace(aside, limits=None).restore(block.reshape(-1, block.shape[2]), None)


def nudge(decoded: Array, clashes: Array, up: Array) -> None:
    """Move samples that landed on the no-data value to the next value towards their own."""
    values = decoded[clashes]
    if decoded.dtype.kind == "f":
        decoded[clashes] = np.nextafter(values, np.where(up, np.inf, -np.inf).astype(values.dtype))
    else:
        decoded[clashes] = np.where(up, values + 1, values - 1)


def saturate(decoded: Array, fields: Fields, top: np.generic) -> None:
    """Return the samples that `fields` marks as saturated to the top of the range."""
    near = np.flatnonzero((decoded >= fields.array(1, decoded.dtype)) & (decoded < top))
    decoded[near[np.cumsum(unpack_integers(fields, len(near))) & 1 > 0]] = top


def checksum_of(block: Array) -> int:
    return zlib.crc32(block.astype(block.dtype.newbyteorder("<"), copy=False).data)
