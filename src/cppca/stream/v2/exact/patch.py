"""One patch of a tile: its samples to codes, through the prediction loop, and back."""

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy.frequencies import BELL, family
from cppca.stream.v2.entropy.rans import RansDecoder, RansEncoder
from cppca.stream.v2.entropy.series import pack_changes, unpack_changes
from cppca.stream.v2.exact.codes import MOST_SHIFT, Split
from cppca.stream.v2.exact.holes import Holes
from cppca.stream.v2.exact.levels import BITWISE, LevelGrid
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.prediction import CENTRE, LIMIT, PatchModel, Workspace, run_planes
from cppca.stream.v2.exact.pyramid import pyramid

# The bits of a patch's first byte.
_OFF_LATTICE, _ADJUSTED = 1, 2


def pack_patch(
    samples: Array, holes: Holes, predictor: Predictor, limits: Array | None, out: Array | None
) -> bytes:
    """Code (rows, cols, bands), and put what they decode to, within `limits`, in any `out`."""
    n_bands = samples.shape[2]
    if holes.pixels.all():
        return b""
    split, model = predictor.usual
    if _are_codes(predictor):
        data, work = _code(samples, holes, predictor, model, predictor.gains(predictor.grid, split))
        if out is not None:
            _scatter(work.codes[predictor.n_guides :], out, limits)
        return b"\0" + data

    live, spectra = holes.live(n_bands), sensed_spectra(samples, holes)
    for grid in predictor.grids:
        if found := grid.to_levels(spectra, live):
            break
    assert found
    levels, reaches, rest = found
    origins = predictor.origins(grid)
    levels[:, holes.bands] = origins[holes.bands]
    split = Split.fitting(levels, origins, reaches)
    head = bytes([_OFF_LATTICE * (grid is not predictor.grid)])
    if split.shifts.any() or (reaches != grid.reaches()).any():
        head = bytes([head[0] | _ADJUSTED])
        head += pack_changes(split.shifts) + pack_changes(grid.reaches() - reaches)
    if head != b"\0":
        model = predictor.model(grid, split)
    codes, low = split.to_codes(levels, live)
    data, work = _code(
        codes.reshape(samples.shape), holes, predictor, model, predictor.gains(grid, split)
    )
    if out is not None:
        planes = work.codes[predictor.n_guides :]
        _to_samples(planes, grid, split, live, Fields(low + rest), limits, out)
    return head + data + low + rest


def unpack_patch(
    fields: Fields, holes: Holes, predictor: Predictor, limits: Array | None, out: Array
) -> None:
    n_rows, n_columns, n_bands = out.shape
    if holes.pixels.all():
        return
    (kind,) = fields.take(1)
    known = kind < 2 * _ADJUSTED and kind & _OFF_LATTICE < len(predictor.grids)
    ensure(known and not (kind and _are_codes(predictor)), "it has a patch of an unknown kind")
    grid, (split, model) = predictor.grids[kind & _OFF_LATTICE], predictor.usual
    if kind:
        shifts, less = np.zeros((2, n_bands), np.int64)
        if kind & _ADJUSTED:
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
    if _are_codes(predictor):
        _scatter(planes, out, limits)
    else:
        _to_samples(planes, grid, split, holes.live(n_bands), fields, limits, out)


def sensed_spectra(samples: Array, holes: Holes) -> Array:
    """(pixels, bands), with fills and constant bands, which may be anything, made harmless."""
    spectra = samples.reshape(-1, samples.shape[2])
    if holes:
        spectra = spectra.copy()
        spectra[holes.pixels.ravel()] = spectra[np.argmin(holes.pixels)]
        spectra[:, holes.bands] = 0
    return spectra


def _are_codes(predictor: Predictor) -> bool:
    """Whether samples, levels and codes are all the same, as they are for most cubes."""
    grid = predictor.grid
    small = grid.dtype.kind != "f" and grid.dtype.itemsize <= 2
    return small and not grid.lattice and not predictor.usual[0].origins.any()


def _code(
    codes: Array, holes: Holes, predictor: Predictor, model: PatchModel, gains: Array
) -> tuple[bytes, Workspace]:
    n_rows, n_columns, n_bands = codes.shape
    n_guides, order = predictor.n_guides, pyramid(n_rows, n_columns)
    work = Workspace.start(n_guides + n_bands, holes.planes(order.pixels, n_guides, n_bands))
    guides, bands = work.codes[:n_guides], work.codes[n_guides:]
    bands[:] = codes[np.divmod(order.pixels, n_columns)].T
    guides[:] = 0
    if predictor.analysis is not None and n_guides:
        centres = model.planes[n_guides:, CENTRE]
        bands[holes.bands] = centres[holes.bands, None]
        make_guides(predictor.analysis / gains, centres, bands, guides)
    encoder = RansEncoder.start(family(BELL), work.codes.size)
    run_planes(model, range(len(model.planes)), order, work, encoder)
    return encoder.finish(), work


def make_guides(analysis: Array, centres: Array, bands: Array, guides: Array) -> None:
    """Fill (guides, pixels) from (bands, pixels). Any codes are safe, so BLAS may round freely."""
    weights = analysis.astype(np.float32)
    scores = weights @ bands - (weights @ centres.astype(np.float32))[:, None]
    np.clip(np.rint(np.nan_to_num(scores)), -LIMIT, LIMIT, out=guides)


def _to_samples(
    planes: Array,
    grid: LevelGrid,
    split: Split,
    live: Array,
    fields: Fields,
    limits: Array | None,
    out: Array,
) -> None:
    codes = np.empty(out.shape, np.int64)
    _scatter(planes, codes, None)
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


def _scatter(planes: Array, out: Array, limits: Array | None) -> None:
    """Put (bands, pixels) in coding order into (rows, cols, bands)."""
    if limits is not None:
        np.clip(planes, *limits.astype(np.float32), out=planes)
    out[np.divmod(pyramid(*out.shape[:2]).pixels, out.shape[1])] = planes.astype(out.dtype).T
