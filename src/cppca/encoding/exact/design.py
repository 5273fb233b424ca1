"""Designing the predictor of a lossless or error-bounded stream from a sample of its cube."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cppca.arrays import Array, leading_axes, spread_out
from cppca.encoding.exact import noise
from cppca.encoding.exact.fitter import Training, fit_planes
from cppca.encoding.exact.lattice import find_lattice, find_strays, last_place
from cppca.encoding.exact.tile import find_twins, make_guides
from cppca.encoding.sample import Patches, Sampler
from cppca.modes import Bounds, LevelBound
from cppca.screening.aside import screen_light
from cppca.screening.detector import DetectorTables
from cppca.screening.outliers import band_extremes
from cppca.stream.v2.exact import parameters, pyramid
from cppca.stream.v2.exact.curve import BoundCurve
from cppca.stream.v2.exact.levels import MOST_EXPONENT, CodeSplit, LevelGrid
from cppca.stream.v2.exact.parameters import GUIDE_STEP, SCALE_CODES, Predictor, ScaledIntegers
from cppca.stream.v2.exact.prediction import MAX_CODE, PatchWorkspace
from cppca.stream.v2.exact.pyramid import TOP_TIER, Pyramid

# Twice as many pixels would make files under 0.5% smaller, and the fit twice as slow. Deep cubes
# get fewer, to bound its time.
_TRAINING_PIXELS, _TRAINING_SAMPLES, _LEAST_TRAINING = 12_000, 1 << 21, 1024
# In a wide patch most pixels have neighbours on every side, as in a tile. Noise differs from place
# to place, and is judged better from many narrow ones.
_TRAINING_WIDTH, _NOISE_WIDTH = 48, 8

# A float's unit is this many powers of two below its bound, so that rounding to it wastes next to
# none of the bound; or, when it is kept bit for bit, below its noise.
_BELOW_BOUND, _BELOW_NOISE = 7, 4
# On a curve, the unit also stays this far below the bound of all but this share of the samples.
_BELOW_LEAST, _LEAST_SHARE = 3, 0.01
# Noise and lattices are judged on about this many pixels.
_THINNED_PIXELS = 1200

# Guides are components of the bands, each over the error that it will have anyway: that of its
# step, and this many times its noise variance. Where noise rules, taps do as well as guides.
_NOISE_WEIGHT = 3.0
# In those units, a guide's step and its least variance. That rises from the first figure to the
# second with the share of bands in which noise rules, since weak guides then only cost time.
_GUIDE_STEP, _LEAST_VARIANCES = 8.0, (14, 40)
_MOST_GUIDES, _BANDS_PER_GUIDE = 24, 6
# Coding only adds white noise to a band whose step is under this many times its own noise, if this
# share of its samples are live. Other bands are *changed*, in ways that only the coder can show.
_FINE_STEP, _LEAST_LIVE = 3, 0.99
# With under this share of changed bands, the fit runs the coder on just so many pixels and samples.
_MOST_CHANGED, _RUN_PIXELS, _RUN_SAMPLES = 0.25, 2048, 1 << 18
# Smaller pieces would only slow the fit.
_LEAST_PIECE = 64


@dataclass(frozen=True, eq=False)
class TrainingPatches:
    """Patches as the coder would meet them, one after another."""

    #: (pixels, bands) in the stored type. Samples that are not live hold a likely value.
    spectra: Array
    #: (pixels, bands): true for the samples that would be predicted.
    live: Array
    #: (pixels,): each one's column in the cube.
    columns: Array
    #: Each piece's own coding order.
    pieces: list[Pyramid]

    @classmethod
    def of(cls, runs: Sequence[Patches], tile_pixels: int) -> "TrainingPatches":
        """Cut into pieces no larger than a tile, since prediction is poorer near its edges."""
        spectra, live, columns, orders = [], [], [], []
        # Fill counts only if there is nothing else.
        for run in [run for run in runs if run.sensed.any()] or runs[:1]:
            seams = np.flatnonzero(np.diff(run.columns) > 1) + 1
            parts = (np.hsplit(array, seams) for array in (run.spectra, run.live, run.columns))
            for values, mask, places in zip(*parts, strict=True):
                for window in pyramid.patches(values.shape, max(tile_pixels, _LEAST_PIECE)):
                    n_rows, n_columns, n_bands = values[window].shape
                    spectra.append(values[window].reshape(-1, n_bands))
                    live.append(kept := mask[window].reshape(-1, n_bands).copy())
                    whole = (kept == kept.any(axis=0)).all(axis=1)
                    kept[find_twins(spectra[-1], whole, n_columns) >> 1] = False
                    columns.append(np.tile(places[window[1]], n_rows))
                    orders.append(pyramid.pyramid(n_rows, n_columns))
        all_spectra, all_live = np.concatenate(spectra), np.concatenate(live)
        _fill_gaps(all_spectra, all_live)
        return cls(all_spectra, all_live, np.concatenate(columns), orders)

    def order(self, wanted: Array | slice = slice(None)) -> Pyramid:
        """One coding order for the pieces that hold these pixels."""
        sizes = np.array([len(piece.pixels) for piece in self.pieces])
        chosen = np.unique(np.repeat(np.arange(len(sizes)), sizes)[wanted])
        parts, lengths = [self.pieces[number] for number in chosen], sizes[chosen]
        pixels, starts, neighbours = (np.hstack(field) for field in zip(*parts, strict=True))
        pixels = pixels + np.repeat((sizes.cumsum() - sizes)[chosen], lengths)
        neighbours = neighbours + np.repeat(lengths.cumsum() - lengths, lengths)
        starts = starts.reshape(len(parts), -1)
        passes = np.repeat(np.tile(np.arange(TOP_TIER + 1), len(parts)), np.diff(starts).ravel())
        order = np.argsort(passes, kind="stable")
        places = np.ascontiguousarray(np.argsort(order)[neighbours[:, order]], np.uint32)
        return Pyramid(pixels[order].astype(np.uint32), starts.sum(axis=0), places)


def design_predictor(
    sample: Sampler,
    n_bands: int,
    bounds: Bounds,
    n_pixels: int,
    tile_pixels: int,
    tables: DetectorTables | None = None,
    *,
    whole_cube: bool = False,
) -> Predictor:
    """For `n_pixels` like the sampled ones. The more there are to pay for it, the finer it is.

    Where noise cannot be told from signal, a `whole_cube` is refused, and lines lose nothing.
    """
    count = min(_TRAINING_PIXELS, max(_LEAST_TRAINING, _TRAINING_SAMPLES // n_bands))
    patches, curve = TrainingPatches.of(sample(count, _TRAINING_WIDTH), tile_pixels), None
    with np.errstate(all="ignore"):
        if isinstance(bounds, LevelBound):
            curve = noise.percent_curve(bounds.percent, n_bands)
            if not bounds.percent:
                narrow = TrainingPatches.of(sample(count, _NOISE_WIDTH), tile_pixels)
                light = narrow.spectra
                if tables and (own := tables.at(narrow.columns)):
                    light = screen_light(own.to_light(light), own.dead)[0]
                measured = noise.measure_noise(light, narrow.live, narrow.order(), whole_cube)
                curve = noise.noise_curve(measured, refuse=whole_cube)
            bounds = noise.usual_bounds(curve, _thinned(patches.spectra), 0.5)
        grid, levels, reaches = _choose_grid(patches, np.array(bounds, np.float64) + 0.0, curve)
        few = np.sort(_thinned(levels, 64), axis=0)
        levels -= (origins := parameters.origins_for(few[len(few) // 2]))
        split = CodeSplit.fitting(levels, origins, reaches)
        codes = (levels >> split.shifts if split.shifts.any() else levels).astype(np.float32)
        if tables:
            gains, darks = grid.code_tables(split, tables)[..., patches.columns].mT
            codes = np.rint(screen_light((codes - darks) / gains, tables.dead[patches.columns])[0])
        steps = split.steps
        if curve:
            steps = 2 * np.minimum(bounds // grid.code_scale(split)[1], MAX_CODE) + 1
        training, analysis = _with_guides(patches, codes, steps)
        fit = fit_planes(training, grid, split, n_pixels / len(codes))
    return _in_levels(fit, split, np.ldexp(analysis, -split.shifts))


def _thinned(values: Array, count: int = _THINNED_PIXELS) -> Array:
    return values[:: len(values) // count | 1]


def _choose_grid(
    patches: TrainingPatches, bounds: Array, curve: BoundCurve | None
) -> tuple[LevelGrid, Array, Array]:
    """The grid, and the patches' levels and reaches on it. With a curve, `bounds` are typical."""
    spectra, live = patches.spectra, patches.live
    lattice = find_lattice(_thinned(spectra)[_thinned(live)])
    exponents, rounding = np.zeros(len(bounds), np.int64), np.zeros(len(bounds))
    if spectra.dtype.kind == "f":
        few = _thinned(spectra)
        places = last_place(few, np.median(np.abs(few).astype(np.float64), axis=0))
        units = np.ldexp(np.minimum(bounds, np.finfo(spectra.dtype).max), -_BELOW_BOUND)
        if curve:
            least = np.ldexp(noise.usual_bounds(curve, few, _LEAST_SHARE), -_BELOW_LEAST)
            units = np.minimum(units, least)
        if (bitwise := bounds < places).any():
            finest = np.ldexp(noise.white_noise(few), -_BELOW_NOISE)
            units = np.where(bitwise, np.maximum(finest, places), units)
        exponents = np.clip(np.frexp(units)[1] - 1, -MOST_EXPONENT, MOST_EXPONENT).astype(np.int64)
        rounding = np.ldexp(~bitwise, exponents, dtype=np.float64)  # A reach of 0 levels.

    plain = LevelGrid(spectra.dtype, rounding if curve else bounds, exponents, curve=curve)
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


def _with_guides(patches: TrainingPatches, codes: Array, steps: Array) -> tuple[Training, Array]:
    """Of (pixels, bands): what to fit to, and the (guides, bands) that make guides of them."""
    sensed, analysis = np.asarray(patches.live.any(axis=1)), np.zeros((0, len(steps)))
    n_live = _thinned(patches.live).sum(axis=0)
    changed = (n_live > 0) & (n_live < _LEAST_LIVE * _thinned(sensed).sum())
    centred, count = codes[sensed], max(int(sensed.sum()), 1)
    centred -= (means := (centred.sum(axis=0, dtype=np.float64) / count).astype(np.float32))
    covariance = centred.T @ centred
    covariance /= count
    if count > 1 and (steps > 1).any():
        deviations = noise.white_noise(_thinned(centred))
        changed |= steps > _FINE_STEP * deviations
        noises = _NOISE_WEIGHT * deviations**2
        errors = np.sqrt(noises + steps**2 / 12).astype(np.float32)
        most = min(_MOST_GUIDES, len(steps) // _BANDS_PER_GUIDE, count // 8)
        axes = leading_axes(covariance / errors / errors[:, None], most + 8) / errors[:, None]
        variances, turns = np.linalg.eigh(axes.T @ covariance @ axes)
        least = np.interp(np.mean(noises > steps**2), (0, 1), _LEAST_VARIANCES)
        analysis = (axes @ turns[:, variances > least]).T[::-1][:most] * (GUIDE_STEP / _GUIDE_STEP)
        across = analysis.astype(np.float64) @ covariance  # Weak guides are small differences.
        among, across = (across @ analysis.T).astype(np.float32), across.astype(np.float32)
        covariance = np.block([[among, across], [across.T, covariance]])

    wanted: Array | slice = slice(None)  # The pixels whose pieces go through the coder.
    every = count // max(_RUN_PIXELS, _RUN_SAMPLES // len(steps))
    if changed.mean() < _MOST_CHANGED and every > 2:
        wanted = np.flatnonzero(sensed)[spread_out(-(-len(patches.pieces) // every), count)]
    n_guides, order = len(analysis), patches.order(wanted)
    holes = np.vstack([~sensed[order.pixels]] * n_guides + [~patches.live[order.pixels].T])
    work = PatchWorkspace.start(len(holes), np.ascontiguousarray(holes))
    work.codes[n_guides:] = codes[order.pixels].T
    make_guides(analysis, means, work.codes[n_guides:], work.codes[:n_guides])
    means, steps = np.append(np.zeros(n_guides), means), np.append([GUIDE_STEP] * n_guides, steps)
    return Training(means, covariance, count, work, order, steps), analysis


def _in_levels(fit: Predictor, split: CodeSplit, analysis: Array) -> Predictor:
    """The predictor for a fit that is in codes of this split."""
    n_guides, scales = len(analysis), fit.scales.copy()
    shifts, origins = (np.pad(values, (n_guides, 0)) for values in (split.shifts, split.origins))
    centres = np.ldexp(fit.centres.values(), shifts) + origins
    exponents = np.maximum(fit.centres.exponents + shifts, np.frexp(centres)[1] - 52)
    if not fit.grid.curve:
        stretch = np.ldexp(split.steps / (2.0 * fit.grid.reaches().clip(0) + 1), split.shifts)
        scales[n_guides:] += np.rint(SCALE_CODES * np.log2(stretch)).astype(np.int64)
    powers = fit.weights.exponents + shifts - shifts[fit.sources]
    return replace(
        fit,
        centres=ScaledIntegers(np.rint(np.ldexp(centres, -exponents)).astype(np.int64), exponents),
        scales=scales,
        weights=ScaledIntegers(fit.weights.integers, powers),
        analysis=analysis,
    )


def _fill_gaps(spectra: Array, live: Array) -> None:
    """Screening has stand-ins for single samples. Give the rest one of their band's values."""
    if live.all():
        return
    stand_ins = spectra[np.argmax(live, axis=0), np.arange(spectra.shape[1])]
    stand_ins[~live.any(axis=0)] = 0
    low, high = band_extremes(np.where(live, spectra, stand_ins))
    np.copyto(spectra, stand_ins, where=~((spectra >= low) & (spectra <= high)))
