"""What earlier scenes say about the next one, and the axes that a sensor takes from it."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError
from cppca.sensing.moments import eigenpairs, smooth_kernel

#: As the format allows.
MAX_PRIOR_AXES = 160
#: Axes are stored as multiples of 1 / AXIS_SCALE.
AXIS_SCALE = 32767
# Shares of the measurements that follow a prior, and a cube's own. More gains little when it is
# right, and leaves too few random directions when it is wrong; see docs/method.md.
_LEARNED_SHARE, _SELF_SHARE = 0.72, 0.9
# Tuned: how much smooth spectra count beside the prior's weakest axis that is used.
_SMOOTH_WEIGHT = 0.04
# Tuned: a scene such as open water, whose strongest axis is under the first number times its
# noise, has axes that are mostly noise. Smooth spectra then count up to the second times more.
_RICH, _POOREST = 2e4, 100


@dataclass(frozen=True, eq=False, repr=False)
class Prior:
    """The leading principal axes of earlier scenes. `cppca.learn_prior` makes one.

    Attributes:
        axes ((axes, bands) array): Unit vectors, strongest first; at most 160.
        variances ((axes,) array): The variance along each.
        remainder: The variance along each remaining direction.
        n_pixels: How many valid pixels it was learned from.
        wavelengths (tuple of float or None): The bands' wavelengths in nm, if the scenes had any.

    Examples:
        >>> import cppca
        >>> prior = cppca.learn_prior(cppca.synthetic_scene(30, 40, 50))
        >>> prior
        <Prior of 50 bands, learned from 1,200 pixels>
        >>> cppca.make_sensor(50, subrate=0.2, prior=prior).learned.shape
        (7, 50)
    """

    axes: Array
    variances: Array
    remainder: float
    n_pixels: int
    wavelengths: tuple[float, ...] | None = None

    @classmethod
    def from_covariance(
        cls, covariance: Array, n_pixels: int, wavelengths: tuple[float, ...] | None = None
    ) -> "Prior":
        variances, axes = eigenpairs(covariance, MAX_PRIOR_AXES)
        left, n_left = max(0.0, np.trace(covariance) - variances.sum()), len(covariance) - len(axes)
        rounded = np.rint(axes * AXIS_SCALE) / AXIS_SCALE
        return cls(rounded, variances, float(left / n_left if n_left else 0), n_pixels, wavelengths)

    @property
    def n_bands(self) -> int:
        return int(self.axes.shape[1])

    def __repr__(self) -> str:
        return f"<Prior of {self.n_bands} bands, learned from {self.n_pixels:,} pixels>"

    def covariance(self) -> Array:
        covariance: Array = (self.axes.T * (self.variances - self.remainder)) @ self.axes
        covariance[np.diag_indices(self.n_bands)] += self.remainder
        return covariance


def check_bands(
    names: tuple[str, str],
    counts: tuple[int, int],
    wavelengths: tuple[tuple[float, ...] | None, ...],
) -> None:
    """Refuse two things whose bands differ in number or, by half a band, in wavelength."""
    remedy = "Learn the prior from scenes of the same sensor, with the same bands."
    if counts[0] != counts[1]:
        raise InputError(f"{names[0]} has {counts[0]} bands and {names[1]} {counts[1]}. {remedy}")
    first, second = wavelengths
    if first is None or second is None:
        return
    spacing = np.median(np.abs(np.diff(first))) if len(first) > 1 else 1.0
    apart = np.flatnonzero(np.abs(np.subtract(first, second)) > spacing / 2 + 1e-6)
    if apart.size:
        band = apart[0]
        raise InputError(
            f"The wavelengths differ in {apart.size} of {counts[0]} bands, first in band {band}: "
            f"{first[band]:g} nm in {names[0].lower()}, {second[band]:g} nm in {names[1]}. {remedy}"
        )


def learned_axes(covariance: Array, n_measurements: int, *, self_prior: bool) -> Array:
    """The integer axes that a sensor of K measurements follows, shape (axes, bands).

    The covariance of other scenes may be wrong, so it leaves more directions to chance than a
    cube's own (`self_prior`), and its weak axes lean towards smooth spectra, which suit any scene.
    """
    n_bands = len(covariance)
    share = _SELF_SHARE if self_prior else _LEARNED_SHARE
    count = min(int(n_measurements * share + 0.4), MAX_PRIOR_AXES)
    if not 0 < count < n_measurements or not np.trace(covariance) > 0:
        return np.zeros((0, n_bands))
    if not self_prior:
        kernel = smooth_kernel(n_bands, n_bands / 2)
        variances = eigenpairs(covariance, MAX_PRIOR_AXES)[0]
        weakest = max(variances[count - 1], 1e-9 * np.trace(covariance))
        poverty = np.clip((_RICH * np.median(variances) / variances[0]) ** 2, 1, _POOREST)
        weight = _SMOOTH_WEIGHT * poverty * weakest / eigenpairs(kernel, count)[0][-1]
        covariance = covariance + weight * kernel
    variances, axes = eigenpairs(covariance, count)
    # Rounding leaks an axis's variance into the rest; keep that well under what is unmeasured.
    unmeasured = max(np.trace(covariance) - variances.sum(), 1e-12 * variances[0])
    scales = np.sqrt(np.maximum(10 * count * variances / unmeasured, 64) * n_bands)
    return np.asarray(np.rint(axes * scales[:, None]))
