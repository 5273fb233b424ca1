"""Each band's least and greatest value: the one pass that screening makes over a clean strip."""

import numpy as np

from cppca.arrays import Array, as_bits

# NumPy reduces rows of this many samples three times as fast as single spectra.
_WIDE = 4096


def band_extremes(pixels: Array) -> tuple[Array, Array]:
    """Of contiguous (pixels, bands). Both are NaN in a band that has one."""
    n_pixels, n_bands = pixels.shape
    together = min(n_pixels, max(1, _WIDE // n_bands))
    wide = pixels[: n_pixels - n_pixels % together].reshape(-1, together * n_bands)
    last = pixels[-together:].ravel()
    low, high = np.minimum(wide.min(axis=0), last), np.maximum(wide.max(axis=0), last)
    return low.reshape(-1, n_bands).min(axis=0), high.reshape(-1, n_bands).max(axis=0)


def varying_bands(pixels: Array, low: Array, high: Array) -> Array:
    """Whether each band holds more than one bit pattern."""
    varying: Array = low < high
    if pixels.dtype.kind == "f" and not varying.all():  # NaN has many patterns, and zero has two.
        varying = np.not_equal(*band_extremes(as_bits(pixels)))
    return varying
