"""Code one patch of a tile: its samples become codes, which go through the prediction loop."""

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields
from cppca.stream.v2.entropy.frequencies import BELL, family
from cppca.stream.v2.entropy.rans import RansEncoder
from cppca.stream.v2.entropy.series import pack_changes
from cppca.stream.v2.exact.holes import Holes
from cppca.stream.v2.exact.levels import CodeSplit
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.prediction import (
    CENTRE,
    MAX_CODE,
    PatchModel,
    PatchWorkspace,
    run_planes,
)
from cppca.stream.v2.exact.pyramid import pyramid
from cppca.stream.v2.exact.tile import ADJUSTED, OFF_LATTICE, are_codes, scatter, to_samples


def pack_patch(
    samples: Array, holes: Holes, predictor: Predictor, limits: Array | None, out: Array | None
) -> bytes:
    """Code (rows, cols, bands), and put what they decode to, within `limits`, in any `out`."""
    n_bands = samples.shape[2]
    if holes.pixels.all():
        return b""
    split, model = predictor.usual
    if are_codes(predictor):
        data, work = _code(samples, holes, predictor, model, predictor.gains(predictor.grid, split))
        if out is not None:
            scatter(work.codes[predictor.n_guides :], out, limits)
        return b"\0" + data

    live, spectra = holes.live(n_bands), _sensed_spectra(samples, holes)
    for grid in predictor.grids:
        if found := grid.to_levels(spectra, live):
            break
    assert found
    levels, reaches, rest = found
    origins = predictor.origins(grid)
    levels[:, holes.bands] = origins[holes.bands]
    split = CodeSplit.fitting(levels, origins, reaches)
    head = bytes([OFF_LATTICE * (grid is not predictor.grid)])
    if split.shifts.any() or (reaches != grid.reaches()).any():
        head = bytes([head[0] | ADJUSTED])
        head += pack_changes(split.shifts) + pack_changes(grid.reaches() - reaches)
    if head != b"\0":
        model = predictor.model(grid, split)
    codes, low = split.to_codes(levels, live)
    data, work = _code(
        codes.reshape(samples.shape), holes, predictor, model, predictor.gains(grid, split)
    )
    if out is not None:
        planes = work.codes[predictor.n_guides :]
        to_samples(planes, grid, split, live, Fields(low + rest), limits, out)
    return head + data + low + rest


def _sensed_spectra(samples: Array, holes: Holes) -> Array:
    """(pixels, bands), with fills and constant bands, which may be anything, made harmless."""
    spectra = samples.reshape(-1, samples.shape[2])
    if holes:
        spectra = spectra.copy()
        spectra[holes.pixels.ravel()] = spectra[np.argmin(holes.pixels)]
        spectra[:, holes.bands] = 0
    return spectra


def _code(
    codes: Array, holes: Holes, predictor: Predictor, model: PatchModel, gains: Array
) -> tuple[bytes, PatchWorkspace]:
    n_rows, n_columns, n_bands = codes.shape
    n_guides, order = predictor.n_guides, pyramid(n_rows, n_columns)
    work = PatchWorkspace.start(n_guides + n_bands, holes.planes(order.pixels, n_guides, n_bands))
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
    np.clip(np.rint(np.nan_to_num(scores)), -MAX_CODE, MAX_CODE, out=guides)
