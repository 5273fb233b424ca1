"""Each band's noise, and the curves that keep a sample within it, or within a percentage.

Noise is what the other bands and the neighbouring pixels leave. Photon noise grows with the light,
so its variance is fitted as a straight line in the level.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cppca.arrays import Array, equal_slices, shortened
from cppca.errors import InputError
from cppca.stream.v2.exact import curve
from cppca.stream.v2.exact.curve import MOST_TERM, N_TERMS, BoundCurve
from cppca.stream.v2.exact.pyramid import Pyramid

# A band is regressed on the others of its group, which needs several pixels for each band.
_MOST_GROUP = 256
_PIXELS_PER_BAND = 4
# A pixel is ordinary if its residuals' mean square is within this factor of the median pixel's.
# That leaves out glints and anomalies, whose spectra the regression does not know.
_ORDINARY = 2.0
# One residual counts as at most this many variances. The weights settle in a few rounds.
_WILD, _N_WEIGHTINGS = 16, 2
# Keeps the regression solvable when bands repeat each other.
_RIDGE = 1e-10
# A band's variance is taken as at most this many times that of the bands around it.
_STANDS_OUT = 1.5
# These quantiles of a normal distribution lie 1.3 standard deviations apart.
_TAIL = np.array([[0.005], [0.1]])
# Along a pass, a curve starts above this many samples. The first dark pixels of another kind of
# ground leave signal in their residuals, which would pass for noise.
_FEWEST_DARK = 256
# Fewer pixels show no noise.
_FEWEST_PIXELS = 32
# Junk is judged on so many pixels. Over a quarter of its variance is new in each pixel, and over
# half in its band. It has at least a quarter of the usual band's spread, or it would do no harm.
_JUNK_PIXELS, _JUNK_JUMPS, _JUNK_NOISE, _JUNK_SPREAD = 1200, 0.5, 0.7, 0.25
# Its noise is this many times the usual band's. Good scenes have a band or two like that, so all
# junk together must also have more noise than the rest of the cube.
_JUNK_LOUDNESS = 10
# With more `doubt` than this, the airborne scenes' estimates were over 1.5 times their noise.
_MOST_DOUBT = 0.4
# Errors spread evenly up to this share add a quarter to the noise's variance, which leaves a faint
# target nine tenths of its contrast. The rest allows for a predicted level that is too high.
_SHARE_OF_NOISE = 0.95
# Under its darkest level, noise is not known, so the bound falls to 0 with this slope. Photon
# noise falls more slowly wherever the signal is over four times the noise.
_FALL = 0.25
# Noise is not known to more bits than this, and short numbers make a small setup.
_BITS, _SLOPE_BITS = 5, 3
# A percentage is aimed this far under, so that few samples have to be put right afterwards.
_SHARE_OF_PERCENT = 0.98


class Noise(NamedTuple):
    #: (3, bands): a level near the darkest, one between, and the brightest ordinary one.
    levels: Array
    #: (3, bands): the standard deviation at those levels, less its standard error.
    deviations: Array
    #: How much signal seems to be left in the estimate, as a share of the noise's variance.
    doubt: float


def measure_noise(spectra: Array, live: Array, order: Pyramid, whole_cube: bool) -> Noise:
    """Of the live samples of (pixels, bands). It is 0 in a band that is constant or invalid."""
    found = np.zeros((2, 3, live.shape[1]))
    bands, pixels = np.flatnonzero(live.any(axis=0)), np.asarray(live.any(axis=1))
    if np.count_nonzero(pixels) < _FEWEST_PIXELS:
        return Noise(found[0], found[1], 0.0)
    values, live = spectra[:, bands].astype(np.float64), live[:, bands]
    # Stand-ins would blur the fit, so whole pixels are used if there are enough.
    whole = np.asarray(live.all(axis=1))
    ordinary = pixels = whole if whole.sum() >= pixels.sum() / 4 else pixels
    fitted = None
    for _ in range(2):
        _, left, leaks = regress_bands(values[ordinary], values)
        line = _VarianceLine(values, left, live & ordinary[:, None], fitted)
        fitted = line.fitted
        energy = (line.ratios * live).sum(axis=1) / np.maximum(live.sum(axis=1), 1)
        # With few bands, chance alone spreads the energies widely.
        factor = _ORDINARY + 32 / len(bands)
        ordinary = pixels & (energy <= factor * np.median(energy[pixels]))

    # Signal that the bands leave is shared by neighbours. So may noise be, after resampling, but
    # only a band that leans hard on a few others is likely to hold signal still.
    usable, leaks = live & ordinary[:, None], np.minimum(leaks, 1)
    shared = _shared_with_neighbours(np.sign(line.left) * np.sqrt(line.ratios) * usable, order)
    doubts = shared * (leaks + 1 / len(bands)) + 2 * leaks / len(bands)
    ordered, counts = np.sort(np.where(live, values, np.inf), axis=0), live.sum(axis=0)
    low = ordered[np.minimum(counts // 4, 0 if whole_cube else _FEWEST_DARK), np.arange(len(bands))]
    high = np.maximum(values.max(axis=0, where=usable, initial=-np.inf), low)
    # The middle level is where the deviation is about the geometric mean of those at the ends.
    dark, bright = (np.sqrt(line.least_at(level)) + 1e-300 for level in (low, high))
    levels = np.array([low, low + (high - low) * np.maximum(dark / (dark + bright), 0.1), high])
    # A band that is noisier than its neighbours at the same level may hold a signal of its own,
    # such as a gas's.
    near = sliding_window_view(np.pad(np.arange(len(bands)), 2, "reflect"), 5).T
    variances = line.least_at(levels[:, None], near) / ((1 + leaks) * (1 + doubts))[near]
    variances = np.minimum(variances[:, 2], _STANDS_OUT * np.median(variances, axis=1))
    # Signal can only spread the darkest values further than their noise does.
    places = (counts * _TAIL).astype(np.int64)
    tail = np.take_along_axis(ordered, places, axis=0)
    variances[0] = np.minimum(variances[0], np.ptp(tail, axis=0) ** 2)
    found[..., bands] = np.nan_to_num([levels, np.sqrt(variances)], posinf=0, neginf=0)
    return Noise(found[0], found[1], float(np.median(doubts)))


class _VarianceLine:
    """A gamma regression of (pixels, bands) squares on levels, by reweighted least squares."""

    def __init__(self, values: Array, left: Array, usable: Array, fitted: Array | None) -> None:
        # In each band's own units, so that single precision is enough.
        origin = values.mean(axis=0)
        unit = np.abs(left).mean(axis=0, where=usable | ~usable.any(axis=0)) + 1e-150
        self.left = (left / unit).astype(np.float32).clip(-1e4, 1e4)
        levels = ((values - origin) / unit).astype(np.float32).clip(-1e9, 1e9) - self.left
        squares, ones = self.left**2, np.ones(len(left), np.float32)
        fitted = np.full_like(squares, 2) if fitted is None else fitted
        for _ in range(_N_WEIGHTINGS):
            weights, clipped = usable / fitted**2, np.minimum(squares, _WILD * fitted)
            total = ones @ weights + 1e-9
            centre = np.einsum("ij,ij->j", weights, levels) / total
            height = np.einsum("ij,ij->j", weights, clipped) / total
            weights *= (gaps := levels - centre)
            spread = np.einsum("ij,ij->j", weights, gaps) + 1e-9
            slope = np.maximum(np.einsum("ij,ij->j", weights, clipped) / spread, 0)
            # A line that nears 0 would give a few samples all the weight.
            fitted = np.maximum(height + slope * gaps, fitted / 4)
        self._terms = np.array([origin, unit, centre, height, slope, total, spread])
        self.fitted = fitted
        #: Each square over its fitted variance.
        self.ratios: Array = np.minimum(squares / fitted, _WILD)

    def least_at(self, levels: Array, bands: Array | slice = slice(None)) -> Array:
        """The variance less its standard error. A squared normal has twice its mean's square."""
        origin, unit, centre, height, slope, total, spread = self._terms[:, bands]
        gaps = (levels - origin) / unit - centre
        error = np.sqrt(2 / total + 2 * gaps**2 / spread)
        return np.asarray(unit**2 * np.maximum(height + slope * gaps - error, 0))


def _shared_with_neighbours(residuals: Array, order: Pyramid) -> Array:
    """The variance that the four adjacent pixels explain, over that which they leave."""
    finest = slice(order.starts[-2], None)
    ordered = residuals[order.pixels]
    own, around = ordered[finest], ordered[order.neighbours[:, finest]]
    pairs = (around[::2] + around[1::2]).transpose(2, 0, 1) * (own.T != 0)[:, None]
    products, total = pairs @ own.T[..., None], np.vecdot(own.T, own.T) + 1e-9
    explained = (products.mT @ np.linalg.pinv(pairs @ pairs.mT) @ products).ravel()
    return np.asarray(explained / np.maximum(total - explained, 1e-3 * total))


def junk_bands(spectra: Array, columns: Array) -> Array:
    """Those of sampled (pixels, bands) that are almost all noise, and far louder than the rest."""
    pairs = np.flatnonzero(np.diff(columns) == 1)
    if len(pairs := pairs[:: len(pairs) // _JUNK_PIXELS | 1]) < _FEWEST_PIXELS:
        return pairs[:0]
    few = spectra[pairs].astype(np.float64)
    spreads, jumps = few.std(axis=0), (spectra[pairs + 1] - few).std(axis=0) / np.sqrt(2)
    if not (varying := spreads > 0).any():
        return pairs[:0]
    # Neighbours give a quick first look, and tell noise from a band that is just unlike the others.
    junk = (jumps > _JUNK_JUMPS * spreads) & (spreads > _JUNK_SPREAD * np.median(spreads[varying]))
    if junk.any():
        noise = white_noise(few)
        least = np.maximum(_JUNK_NOISE * spreads, _JUNK_LOUDNESS * np.median(noise[varying]))
        junk &= noise > least
        junk &= np.sum(noise[junk] ** 2) > np.sum(noise[~junk] ** 2)
    return np.flatnonzero(junk)


def white_noise(values: Array) -> Array:
    """A quick estimate of each band's deviation in (pixels, bands), whatever the level."""
    return regress_bands(values, values[:0])[0]


def regress_bands(fitted: Array, values: Array) -> tuple[Array, Array, Array]:
    """Regress each band of (pixels, bands) on others: its deviation, and what is left of `values`.

    And the *leaks*: about how much of the others' noise is in that, as a share of the band's own.
    """
    (n_pixels, n_bands), means = fitted.shape, fitted.mean(axis=0, dtype=np.float64)
    spreads = fitted.max(axis=0).astype(np.float64) - fitted.min(axis=0)
    fitted, values = ((part - means) / np.where(spreads, spreads, 1) for part in (fitted, values))
    size = max(1, min(_MOST_GROUP, n_pixels // _PIXELS_PER_BAND))
    left, (deviations, leaks) = np.empty(values.shape), np.empty((2, n_bands))
    for bands in equal_slices(n_bands, -(-n_bands // size)):
        products = fitted[:, bands].T @ fitted[:, bands]
        inverse = np.linalg.inv(products + np.diag(_RIDGE * (np.diag(products) + 1)))
        freedom, diagonal = n_pixels / max(n_pixels - len(inverse), 1), np.diag(inverse)
        deviations[bands] = np.sqrt(freedom / n_pixels / diagonal)
        left[:, bands] = values[:, bands] @ (inverse * (np.sqrt(freedom) / diagonal))
        # The squared partial correlations, less what chance gives.
        leaks[bands] = inverse**2 @ (1 / diagonal) / diagonal - freedom
    return deviations * spreads, left * spreads, np.maximum(leaks, 0)


def noise_curve(noise: Noise, refuse: bool) -> BoundCurve:
    """Where noise cannot be told from signal, the bound is 0, unless told to `refuse`."""
    terms, trusted = np.zeros((N_TERMS, noise.levels.shape[1])), noise.doubt <= _MOST_DOUBT
    if refuse and not trusted:
        raise InputError(
            f"With these {terms.shape[1]} bands, noise cannot be told from signal; give "
            "max_error as a number, one for each band, or a percentage such as '1%'."
        )
    bounds = _SHARE_OF_NOISE * noise.deviations * trusted
    widths = np.diff(noise.levels, axis=0)
    slopes = np.divide(np.diff(bounds, axis=0), widths, out=np.zeros_like(widths), where=widths > 0)
    ratios = np.abs(noise.levels[0]) / np.where(bounds[0] > 0, bounds[0], np.inf)
    terms[curve.START] = shortened(noise.levels[0], int(np.log2(np.median(ratios) + 4)) + 1)
    terms[curve.HEIGHT], terms[curve.BELOW] = shortened(bounds[0], _BITS), _FALL
    terms[curve.FIRST :: 2] = shortened(slopes, _SLOPE_BITS)
    terms[curve.FIRST_WIDTH :: 2] = shortened(widths, _SLOPE_BITS)
    return BoundCurve(np.clip(terms, -MOST_TERM, MOST_TERM), slack=1 / _SHARE_OF_NOISE)


def percent_curve(percent: float, n_bands: int) -> BoundCurve:
    # The sample may lie a whole bound nearer to 0 than its prediction does.
    slope, terms = _SHARE_OF_PERCENT * percent / (100 + percent), np.zeros((N_TERMS, n_bands))
    terms[curve.BELOW], terms[curve.FIRST], terms[curve.FIRST_WIDTH] = -slope, slope, MOST_TERM
    return BoundCurve(terms, percent=percent)


def usual_bounds(bound: BoundCurve, spectra: Array, share: float) -> Array:
    """Each band's bound at this quantile of the (pixels, bands) that have any."""
    bounds = np.sort(bound.promised(spectra), axis=0)
    places = len(bounds) - 1 - (1 - share) * np.maximum((bounds > 0).sum(axis=0) - 1, 0)
    return np.asarray(bounds[places.astype(np.int64), np.arange(bounds.shape[1])])
