"""Means and covariances of spectra."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array

# Past this many bands, subspace iteration finds the leading axes, with some spare ones. Axes that
# stand clear of the noise are exact after a few passes; the others are all alike.
_FEW_BANDS, _SPARE_AXES, _PASSES = 640, 64, 4


@dataclass(frozen=True, eq=False)
class Moments:
    """A count, a mean and a scatter about it. The scatter may be just its diagonal."""

    count: int
    mean: Array
    scatter: Array

    @classmethod
    def of(cls, spectra: Array, *, diagonal: bool = False) -> "Moments":
        """Of (pixels, bands), which may be empty."""
        # Taken about one of the spectra, so that a constant band has exactly no scatter.
        origin = spectra[0].astype(np.float64) if len(spectra) else np.zeros(spectra.shape[1])
        deviations = spectra - origin
        sums = np.ones(len(spectra)) @ deviations
        shift = sums / max(1, len(spectra))
        if diagonal:
            scatter = np.maximum(np.einsum("ij,ij->j", deviations, deviations) - sums * shift, 0)
        else:
            scatter = deviations.T @ deviations - len(spectra) * np.outer(shift, shift)
        return cls(len(spectra), origin + shift, scatter)

    def __add__(self, other: "Moments") -> "Moments":
        if not other.count or not self.count:
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        between = gap**2 if self.scatter.ndim == 1 else np.outer(gap, gap)
        scatter = self.scatter + other.scatter + between * (self.count * other.count / count)
        return Moments(count, self.mean + gap * (other.count / count), scatter)

    @property
    def covariance(self) -> Array:
        return self.scatter / max(1, self.count)

    def scaled(self, factors: Array | None) -> "Moments":
        """Of the same spectra with each band multiplied by its factor."""
        if factors is None:
            return self
        squares = factors**2 if self.scatter.ndim == 1 else np.outer(factors, factors)
        return Moments(self.count, self.mean * factors, self.scatter * squares)


#: Of no pixels, so adding it changes nothing.
NOTHING = Moments(0, np.zeros(0), np.zeros(0))


def eigenpairs(covariance: Array, count: int | None = None) -> tuple[Array, Array]:
    """Variances, largest first, and their axes as rows, each with its largest entry positive.

    With `count`, just that many, which for thousands of bands takes far less time.
    """
    size = len(covariance)
    if count is None or size <= max(_FEW_BANDS, 3 * count):
        variances, columns = np.linalg.eigh(covariance)
    else:
        span = np.random.default_rng(0).standard_normal((size, count + _SPARE_AXES))
        for _ in range(_PASSES):
            span = np.linalg.qr(covariance @ span)[0]
        variances, turns = np.linalg.eigh(span.T @ covariance @ span)
        columns = span @ turns
    variances, axes = variances[::-1][:count], columns.T[::-1][:count]
    largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1)
    return np.maximum(variances, 0), axes * np.sign(largest)


def smooth_kernel(n_bands: int, length: float) -> Array:
    """Correlations that fall by e over `length` bands."""
    falling = np.exp(-np.abs(np.arange(1 - n_bands, n_bands)) / length)
    return np.lib.stride_tricks.sliding_window_view(falling, n_bands)[::-1].copy()
