"""The curves that keep each sample within its noise, or within a percentage of itself."""

import numpy as np

from cppca.arrays import Array, shortened
from cppca.encoding.exact.noise import Noise
from cppca.stream.v2.exact import curve
from cppca.stream.v2.exact.curve import MOST_TERM, N_TERMS, BoundCurve

# Errors spread evenly up to this share add a quarter to the noise's variance, which leaves a faint
# target nine tenths of its contrast. The rest allows for a predicted level that is too high.
_SHARE_OF_NOISE = 0.95
# Under the darkest sample seen, noise is not known, so the bound falls to 0 with this slope. Photon
# noise falls more slowly wherever the signal is over four times the noise.
_FALL = 0.25
# Noise is not known to more bits than this, and short numbers make a small setup.
_BITS, _SLOPE_BITS = 5, 3
# A percentage is aimed this far under, so that few samples have to be put right afterwards.
_SHARE_OF_PERCENT = 0.98


def noise_curve(noise: Noise) -> BoundCurve:
    bounds, terms = _SHARE_OF_NOISE * noise.deviations, np.zeros((N_TERMS, noise.levels.shape[1]))
    widths = np.diff(noise.levels, axis=0)
    slopes = np.divide(np.diff(bounds, axis=0), widths, out=np.zeros_like(widths), where=widths > 0)
    ratios = np.abs(noise.levels[0]) / np.maximum(bounds[0], 1e-300) * (bounds[0] > 0)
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
