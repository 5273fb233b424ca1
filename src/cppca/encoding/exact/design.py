"""Designing the predictor of a lossless or error-bounded stream from a sample of its cube."""

from dataclasses import replace

import numpy as np

from cppca.arrays import Array
from cppca.encoding.exact.fitter import PlaneFit, fit_planes
from cppca.encoding.exact.lattice import find_lattice, find_strays, last_place
from cppca.encoding.exact.noise import noise_bounds, residuals
from cppca.encoding.exact.tile import make_guides
from cppca.encoding.exact.training import TrainingPatches
from cppca.encoding.sample import Sampler
from cppca.stream.v2.exact.levels import MOST_EXPONENT, MOST_LEVEL, CodeSplit, LevelGrid
from cppca.stream.v2.exact.parameters import GUIDE_STEP, SCALE_CODES, Predictor, ScaledIntegers
from cppca.stream.v2.exact.prediction import MAX_CODE, PatchWorkspace

# Twice as many pixels would make files under 0.5% smaller, and the fit twice as slow. Deep cubes
# get fewer, to bound its time.
_TRAINING_PIXELS, _MOST_SAMPLES, _FEWEST_PIXELS = 12_000, 1 << 21, 1024
# In a wide patch most pixels have neighbours on every side, as in a tile. Noise differs from place
# to place, and is judged better from many narrow ones.
_TRAINING_WIDTH, _NOISE_WIDTH = 48, 8

# A float's unit is this many powers of two below its bound, so that rounding to it wastes next to
# none of the bound; or, when it is kept bit for bit, below its noise.
_BELOW_BOUND = 7
_BELOW_NOISE = 4
# Noise and guides are judged on about this many pixels.
_FEW_PIXELS = 1200

# Guides are components of the bands, each over the error that it will have anyway: that of its
# step, and this many times its noise variance. Where noise rules, taps do as well as guides.
_NOISE_WEIGHT = 3.0
# In those units, the least variance of a guide, and its step.
_LEAST_VARIANCE = 14.0
_GUIDE_STEP = 8.0
_MOST_GUIDES = 24
_BANDS_PER_GUIDE = 6


def design_predictor(
    sample: Sampler, n_bands: int, bounds: Array | None, n_pixels: int, tile_pixels: int
) -> Predictor:
    """For `n_pixels` like the sampled ones. The more there are to pay for it, the finer it is.

    `bounds` has one for each band, in stored units. Without them, each band's is its noise.
    """
    count = min(_TRAINING_PIXELS, max(_FEWEST_PIXELS, _MOST_SAMPLES // n_bands))
    if bounds is None:
        bounds = noise_bounds(TrainingPatches.of(sample(count, _NOISE_WIDTH), tile_pixels))
    training = TrainingPatches.of(sample(count, _TRAINING_WIDTH), tile_pixels)
    with np.errstate(all="ignore"):
        grid, levels, reaches = _choose_grid(training, np.array(bounds, np.float64) + 0.0)
        middles = np.sort(_thinned(levels, 64), axis=0)
        middles = np.clip(middles[len(middles) // 2].astype(np.float64), -MOST_LEVEL, MOST_LEVEL)
        origins = np.where(np.abs(middles) > MAX_CODE // 2, middles, 0).astype(np.int64)
        split = CodeSplit.fitting(levels, origins, reaches)
        codes = ((levels - origins) >> split.shifts).astype(np.float32)

        sensed, order = np.asarray(training.live.any(axis=1)), training.order
        analysis = _choose_guides(codes[sensed], split.steps)
        n_guides, n_bands = analysis.shape
        holes = np.vstack([~sensed[order.pixels]] * n_guides + [~training.live[order.pixels].T])
        work = PatchWorkspace.start(n_guides + n_bands, np.ascontiguousarray(holes))
        work.codes[n_guides:] = codes[order.pixels].T
        make_guides(analysis, codes.mean(axis=0), work.codes[n_guides:], work.codes[:n_guides])
        steps = [GUIDE_STEP] * n_guides + split.steps.tolist()
        fit = fit_planes(work, order, steps, n_guides, n_pixels / len(codes))
    return _in_levels(fit, grid, split, np.ldexp(analysis, -split.shifts))


def _thinned(values: Array, count: int = _FEW_PIXELS) -> Array:
    return values[:: len(values) // count | 1]


def _noise(values: Array) -> Array:
    noise: Array = np.sqrt(np.mean(residuals(values, slice(None)) ** 2, axis=0))
    return noise


def _choose_grid(training: TrainingPatches, bounds: Array) -> tuple[LevelGrid, Array, Array]:
    """The grid, and the patches' levels and reaches on it."""
    spectra, live = training.spectra, training.live
    lattice = find_lattice(_thinned(spectra)[_thinned(live)])
    exponents = np.zeros(len(bounds), np.int64)
    if spectra.dtype.kind == "f":
        few = _thinned(spectra)
        places = last_place(few, np.median(np.abs(few).astype(np.float64), axis=0))
        units = np.ldexp(np.minimum(bounds, np.finfo(spectra.dtype).max), -_BELOW_BOUND)
        if (bitwise := bounds < places).any():
            noise = np.ldexp(_noise(few.astype(np.float64)), -_BELOW_NOISE)
            units = np.where(bitwise, np.maximum(noise, places), units)
        exponents = np.clip(np.frexp(units)[1] - 1, -MOST_EXPONENT, MOST_EXPONENT).astype(np.int64)

    plain = LevelGrid(spectra.dtype, bounds, exponents)
    found = plain.to_levels(spectra, live)
    assert found
    grid = replace(plain, lattice=lattice)
    strays = find_strays(lattice, spectra, live)
    if lattice and (better := grid.to_levels(spectra, live if strays is None else live & ~strays)):
        # With a bound, the lattice's odd steps may be shorter than the plain grid's.
        lengths = [
            np.log2(np.where(reaches < 0, 2.0**-20, 2.0 * reaches + 1) * option.units()).mean()
            for option, reaches in ((plain, found[1]), (grid, better[1]))
        ]
        if lengths[1] >= lengths[0]:
            return grid, *better[:2]
    return plain, *found[:2]


def _choose_guides(codes: Array, steps: Array) -> Array:
    """(guides, bands): the leading components of (pixels, bands), scaled to be guides' codes."""
    most = min(_MOST_GUIDES, len(steps) // _BANDS_PER_GUIDE, len(codes) // 8)
    if not most or (steps == 1).all():
        return np.zeros((0, len(steps)))
    few = _thinned(codes)
    errors = np.sqrt(_NOISE_WEIGHT * _noise(few) ** 2 + steps**2.0 / 12)
    scaled = (codes - codes.mean(axis=0)) / errors.astype(np.float32)
    # Subspace iteration, since a whole covariance would grow with the square of the bands.
    axes = _thinned(scaled, most + 8)[: most + 8].T
    for _ in range(3):
        axes = np.linalg.qr(scaled.T @ (scaled @ axes / np.abs(axes).max(initial=1)))[0]
    scores = (scaled @ axes).astype(np.float64)
    variances, turns = np.linalg.eigh(scores.T @ scores / len(scores))
    count = min(most, np.count_nonzero(variances > _LEAST_VARIANCE))
    analysis: Array = (axes @ turns[:, ::-1][:, :count]).T / errors * (GUIDE_STEP / _GUIDE_STEP)
    return analysis


def _in_levels(fit: PlaneFit, grid: LevelGrid, split: CodeSplit, analysis: Array) -> Predictor:
    """The predictor for a fit that is in codes of this split."""
    n_guides = len(analysis)
    shifts, origins = (np.pad(values, (n_guides, 0)) for values in (split.shifts, split.origins))
    centres = np.ldexp(fit.centres, shifts) + origins
    exponents = np.maximum(fit.centre_exponents + shifts, np.frexp(centres)[1] - 52)
    stretch = np.ldexp(split.steps / (2.0 * np.maximum(grid.reaches(), 0) + 1), split.shifts)
    scales = fit.scales.copy()
    scales[n_guides:] += np.rint(SCALE_CODES * np.log2(stretch)).astype(np.int64)
    counts = np.array([len(taps.sources) for taps in fit.taps])
    sources, integers, powers = map(np.concatenate, zip(*fit.taps, strict=True))
    return Predictor(
        grid=grid,
        centres=ScaledIntegers(np.rint(np.ldexp(centres, -exponents)).astype(np.int64), exponents),
        scales=scales,
        growths=fit.growths,
        spatial=fit.spatial,
        tap_counts=counts,
        sources=sources,
        weights=ScaledIntegers(integers, powers + np.repeat(shifts, counts) - shifts[sources]),
        analysis=analysis,
    )
