"""Each band's noise, by multiple regression: what the other bands leave of an ordinary pixel."""

import numpy as np

from cppca.arrays import Array

# A band is regressed on the others of its group, which needs several pixels for each band.
_MOST_GROUP = 256
_PIXELS_PER_BAND = 4
# A pixel is ordinary if its residuals' mean square is within this factor of the median pixel's.
# That leaves out clouds, glints and anomalies, and also areas so smooth that they hide the noise.
_ORDINARY = 2.0
# Keeps the regression solvable when bands repeat each other.
_RIDGE = 1e-10
# Errors spread evenly up to this share add a fifth to the noise's variance, which leaves a faint
# target nine tenths of its contrast.
_SHARE_OF_NOISE = 0.8
# Noise is not known to more bits than this, and short numbers make a small setup.
_SIGNIFICANT_BITS = 5


def noise_bounds(spectra: Array, live: Array) -> Array:
    """Bounds that keep each band's error under its noise, from the live (pixels, bands)."""
    fraction, exponent = np.frexp(_SHARE_OF_NOISE * band_noise(spectra, live))
    bounds: Array = np.ldexp(np.rint(fraction * 2**_SIGNIFICANT_BITS), exponent - _SIGNIFICANT_BITS)
    return bounds


def band_noise(spectra: Array, live: Array) -> Array:
    """(bands,): the noise's standard deviation, or 0 in a band that is constant or invalid."""
    noise = np.zeros(live.shape[1])
    bands, pixels = np.flatnonzero(live.any(axis=0)), live.any(axis=1)
    # Stand-ins would blur the fit, so whole pixels are used if there are enough.
    whole = live[:, bands].all(axis=1)
    pixels = whole if np.count_nonzero(whole) >= np.count_nonzero(pixels) / 4 else pixels
    if bands.size:
        values, live = spectra[pixels][:, bands].astype(np.float64), live[pixels][:, bands]
        ordinary = np.ones(len(values), bool)
        for _ in range(3):
            squares = residuals(values, ordinary) ** 2 * live
            spread = squares[ordinary].sum(axis=0) / np.maximum(live[ordinary].sum(axis=0), 1)
            ordinary = _ordinary(squares, spread, live)
        # With few bands, much of the scene is left unexplained, but neighbours share that.
        steps = np.diff(values, axis=0, prepend=values[-1:])[ordinary]
        noise[bands] = np.sqrt(np.minimum(spread, np.mean(steps**2, axis=0) / 2))
    return noise


def residuals(values: Array, fitted: Array | slice) -> Array:
    """What regressing each band of (pixels, bands) on others leaves, fitted to some pixels."""
    n_bands, n_fitted = values.shape[1], len(values[fitted, 0])
    size = max(1, min(_MOST_GROUP, n_fitted // _PIXELS_PER_BAND))
    left = np.empty(values.shape)
    for group in np.array_split(np.arange(n_bands), -(-n_bands // size)):
        bands = slice(group[0], group[-1] + 1)
        centred = values[:, bands] - values[fitted, bands].mean(axis=0, dtype=np.float64)
        spread = np.abs(centred[fitted]).max(axis=0)
        scaled = centred / np.where(spread > 0, spread, 1)
        products = scaled[fitted].T @ scaled[fitted]
        inverse = np.linalg.inv(products + np.diag(_RIDGE * (np.diag(products) + 1)))
        freedom = np.sqrt(n_fitted / max(n_fitted - len(group), 1))
        left[:, bands] = scaled @ (inverse * (spread * freedom / np.diag(inverse)))
    return left


def _ordinary(squares: Array, spread: Array, live: Array) -> Array:
    energy = (squares / np.where(spread > 0, spread, 1)).sum(axis=1) / live.sum(axis=1)
    median = np.sort(energy)[len(energy) // 2]
    # With few bands, chance alone spreads the energies widely.
    factor = _ORDINARY + 32 / squares.shape[1]
    ordinary: Array = (energy <= factor * median) & (energy >= median / factor**3)
    return ordinary
