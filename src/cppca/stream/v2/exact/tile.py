"""Decode an exact tile: patch by patch, the prediction loop gives codes, and those give samples."""

import struct
import zlib
from dataclasses import replace

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import is_marker, moved_off
from cppca.screening.aside import SetAside
from cppca.screening.detector import DetectorTables
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.aside import unpack_aside
from cppca.stream.v2.entropy.frequencies import BELL, family
from cppca.stream.v2.entropy.rans import RansDecoder
from cppca.stream.v2.entropy.series import take_varint, unpack_changes, unpack_integers
from cppca.stream.v2.exact.holes import Holes, copy_twins, unpack_twins
from cppca.stream.v2.exact.levels import BITWISE, MOST_SHIFT, CodeSplit, LevelGrid
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.prediction import PatchWorkspace, run_planes
from cppca.stream.v2.exact.pyramid import patches, pyramid

#: A tile starts with the checksum of its decoded samples, and these flags.
HEAD = struct.Struct("<IB")
VERBATIM, TWINS, NUDGES, SATURATED, MARKERS, CORRECTED = 1, 2, 4, 8, 16, 32
#: The flags in a patch's first byte.
OFF_LATTICE, ADJUSTED = 1, 2


def unpack_samples(
    payload: bytes,
    predictor: Predictor,
    out: Array,
    nodata: float | None,
    tables: DetectorTables | None = None,
) -> None:
    """Fill C-contiguous (rows, cols, bands) from a tile's payload, with its columns' tables."""
    fields = Fields(payload)
    checksum, kind = fields.unpack(HEAD)
    ensure(kind == VERBATIM or kind & ~(2 * CORRECTED - 2) == 0, "it is of an unknown kind")
    if kind == VERBATIM:
        planes = fields.inflated(out.nbytes).array(out.nbytes, np.uint8).reshape(out.itemsize, -1)
        out.reshape(-1)[:] = planes.T.ravel().view(out.dtype.newbyteorder("<"))
    else:
        with np.errstate(all="ignore"):
            _unpack_predicted(fields, kind, predictor, out, nodata, tables)
    ensure(not fields and checksum_of(out) == checksum, "it does not decode to what was coded")


def _unpack_predicted(
    fields: Fields,
    kind: int,
    predictor: Predictor,
    out: Array,
    nodata: float | None,
    tables: DetectorTables | None,
) -> None:
    (n_rows, n_columns, n_bands), aside = out.shape, _unpack_aside(fields, out)
    twins = unpack_twins(fields, n_rows, n_columns) if kind & TWINS else np.zeros(0, np.int64)
    limits = fields.array(2, out.dtype) if not predictor.grid.lossless else None
    holes = Holes.of(aside, out.shape, twins)
    for window in patches(out.shape):
        if holes.pixels[window].all():
            out[window] = 0
        own = tables.at(window[1]) if tables else None
        unpack_patch(fields, holes.within(window), predictor, own, limits, out[window])

    decoded = out.reshape(-1)
    copy_twins(out.reshape(-1, n_bands), twins, n_columns)
    if kind & NUDGES:
        markers = np.array([] if nodata is None else [nodata], out.dtype)
        if kind & MARKERS:
            markers = fields.array(take_varint(fields), out.dtype)
        clashes = np.flatnonzero(is_marker(decoded, markers))
        signs = fields.array((len(clashes) + 7) // 8, np.uint8)
        up = np.unpackbits(signs, count=len(clashes), bitorder="little") > 0
        decoded[clashes] = moved_off(decoded[clashes], markers, up)
    if kind & SATURATED and limits is not None:
        saturate(decoded, fields, limits[1])
    restore(out, aside)
    if kind & CORRECTED:
        restore(out, _unpack_aside(fields, out))


def _unpack_aside(fields: Fields, out: Array) -> SetAside:
    aside = unpack_aside(fields, out[..., 0].size, out.shape[2], out.dtype)
    ensure(not aside.flagged_bands.size, "it has flagged bands, which an exact tile cannot")
    return aside


def restore(block: Array, aside: SetAside) -> None:
    replace(aside, limits=None).restore(block.reshape(-1, block.shape[2]), None)


def saturate(decoded: Array, fields: Fields, top: np.generic) -> None:
    """Return the samples that `fields` marks as saturated to the top of the range."""
    near = np.flatnonzero((decoded >= fields.array(1, decoded.dtype)) & (decoded < top))
    decoded[near[np.cumsum(unpack_integers(fields, len(near))) & 1 > 0]] = top


def checksum_of(block: Array) -> int:
    return zlib.crc32(block.astype(block.dtype.newbyteorder("<"), copy=False).data)


def unpack_patch(
    fields: Fields,
    holes: Holes,
    predictor: Predictor,
    tables: DetectorTables | None,
    limits: Array | None,
    out: Array,
) -> None:
    n_rows, n_columns, n_bands = out.shape
    if holes.pixels.all():
        return
    (kind,) = fields.take(1)
    known = kind < 2 * ADJUSTED and kind & OFF_LATTICE < len(predictor.grids)
    ensure(known and not (kind and are_codes(predictor)), "it has a patch of an unknown kind")
    grid, (split, model) = predictor.grids[kind & OFF_LATTICE], predictor.usual
    if kind:
        shifts, less = np.zeros((2, n_bands), np.int64)
        if kind & ADJUSTED:
            shifts, less = unpack_changes(fields, n_bands), unpack_changes(fields, n_bands)
        least = BITWISE if grid.dtype.kind == "f" and not grid.lattice else 0
        valid = (shifts >= 0) & (shifts <= MOST_SHIFT) & (less >= 0)
        ensure((valid & (less <= grid.reaches() - least)).all(), "its levels are not valid")
        split = CodeSplit(predictor.origins(grid), shifts, grid.reaches() - less)
        model = predictor.model(grid, split)
    if tables:
        model = model._replace(tables=grid.code_tables(split, tables))

    order = pyramid(n_rows, n_columns)
    work = PatchWorkspace.start(
        len(model.planes), holes.planes(order.pixels, predictor.n_guides, n_bands)
    )
    decoder = RansDecoder.start(family(BELL), fields)
    run_planes(model, range(len(model.planes)), order, work, decoder)
    decoder.finish()
    planes = work.codes[predictor.n_guides :]
    if are_codes(predictor):
        scatter(planes, out, limits)
    else:
        to_samples(planes, grid, split, holes.live(n_bands), fields, limits, out)


def are_codes(predictor: Predictor) -> bool:
    """Whether samples, levels and codes are all the same, as they are for most cubes."""
    grid = predictor.grid
    small = grid.dtype.kind != "f" and grid.dtype.itemsize <= 2
    return small and not grid.lattice and not predictor.usual[0].origins.any()


def to_samples(
    planes: Array,
    grid: LevelGrid,
    split: CodeSplit,
    live: Array,
    fields: Fields,
    limits: Array | None,
    out: Array,
) -> None:
    """Fill (rows, cols, bands) from (bands, pixels) of codes in coding order."""
    codes = np.empty(out.shape, np.int64)
    scatter(planes, codes, None)
    levels = split.to_levels(codes.reshape(live.shape), live, fields)
    samples = grid.to_samples(levels, split.reaches, live, fields)
    if limits is not None and grid.dtype.kind == "f":
        low, high = limits
        samples = np.where(samples < low, low, np.where(samples > high, high, samples))
    elif limits is not None:
        # A 64-bit sample may have wrapped round, so go to the end that is nearer on the circle.
        low, high = limits.astype(np.uint64)[:, None]
        above, span = samples.view(np.uint64) - low, high - low
        samples = low + np.where(above <= span, above, np.where(above - span <= -above, span, 0))
    out[...] = samples.reshape(out.shape)


def scatter(planes: Array, out: Array, limits: Array | None) -> None:
    """Put (bands, pixels) in coding order into (rows, cols, bands)."""
    if limits is not None:
        np.clip(planes, *limits.astype(np.float32), out=planes)
    out[np.divmod(pyramid(*out.shape[:2]).pixels, out.shape[1])] = planes.astype(out.dtype).T
