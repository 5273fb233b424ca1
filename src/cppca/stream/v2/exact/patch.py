"""Decode one patch of a tile: the prediction loop gives codes, and those give samples."""

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy.frequencies import BELL, family
from cppca.stream.v2.entropy.rans import RansDecoder
from cppca.stream.v2.entropy.series import unpack_changes
from cppca.stream.v2.exact.codes import MOST_SHIFT, Split
from cppca.stream.v2.exact.holes import Holes
from cppca.stream.v2.exact.levels import BITWISE, LevelGrid
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.prediction import Workspace, run_planes
from cppca.stream.v2.exact.pyramid import pyramid

#: The flags in a patch's first byte.
OFF_LATTICE, ADJUSTED = 1, 2


def unpack_patch(
    fields: Fields, holes: Holes, predictor: Predictor, limits: Array | None, out: Array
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
        split = Split(predictor.origins(grid), shifts, grid.reaches() - less)
        model = predictor.model(grid, split)

    order = pyramid(n_rows, n_columns)
    work = Workspace.start(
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
    split: Split,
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
