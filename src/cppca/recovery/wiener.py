"""Fit the Gaussian that makes the measurements most likely, from statistics alone.

With Σ = F Fᵀ, Bⱼ = FᵀPⱼ and Cⱼ = BⱼᵀBⱼ + noise, the likelihood is stationary where

    G = Σⱼ wⱼ Bⱼ Cⱼ⁻¹ Bⱼᵀ   equals   H = Σⱼ wⱼ Bⱼ Cⱼ⁻¹ Sⱼ Cⱼ⁻¹ Bⱼᵀ,

what the model expects its estimates to scatter and what they do. Each iteration takes
F ← F (G⁻¹H²G⁻¹)^¼, which is exact in one step when every band is measured.
"""

from functools import partial

import numpy as np

from cppca.arrays import Array
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics
from cppca.sensing.moments import smooth_kernel

# One round of iterations. Longer steps hasten the directions that are seldom measured; the
# plain step at the end settles those that they overshoot.
_BOOSTS = (0.25, 0.25, 0.75, 0.0)
# Mean squared log of a plain step under which another round gains less than about 0.05 dB.
_SETTLED = 0.1
# Damps the step in directions that the measurements hardly reach.
_RIDGE = 1e-3
# Least variance, relative to the total: keeps singular data solvable.
_FLOOR = 1e-13
# Shares go by size, which bounds memory, and not by threads, which would change the sums.
_SHARE_ENTRIES = 1 << 18


def fit(
    statistics: Statistics,
    *,
    start: Gaussian | None = None,
    most_rounds: int = 5,
    map: Map = map,
) -> Gaussian:
    """The most likely Gaussian, shrunk as far as the number of pixels calls for."""
    n_bands = statistics.projection.matrices.shape[1]
    if not statistics.n_pixels:
        return Gaussian(statistics.projection.offset, np.eye(n_bands))
    data = statistics.occupied().unquantised()
    if data.projection.invertible:
        mean, covariance = exact_moments(data)
        return Gaussian(mean, _positive(covariance, (1e-15 * np.abs(mean).max()) ** 2 or 1e-150))
    n_partitions, _, n_measurements = data.projection.matrices.shape
    mean = data.least_squares_mean() if start is None else start.mean
    scatter = data.scatter_about(mean)
    total = np.trace(scatter.sum(axis=0)) / data.n_pixels * n_bands / n_measurements
    total = max(total, (1e-15 * np.abs(mean).max()) ** 2) or 1.0
    covariance = _first_guess(data, scatter, total) if start is None else start.covariance
    shares = early = _shares(data, 1)
    if start is None and data.n_pixels > 100 * n_bands:
        # The first round is rough anyway, so with pixels to spare it looks at fewer partitions.
        early = _shares(data, max(1, n_partitions * n_measurements // (4 * n_bands)))
    identity, shrinkage = np.eye(n_bands), shrinkage_weight(data.n_pixels)
    # A handful of pixels, each measured in many directions, is fitted far too easily.
    shrinkage += 60 * n_measurements / n_bands / data.n_pixels
    # Only the random directions tell of what lies outside the learned axes.
    shrinkage *= np.sqrt(n_measurements / max(1, data.projection.random.sum(axis=1).mean()))
    if _is_noiseless(data):
        shrinkage = 0.0
    elif data.n_pixels < 4 * n_bands:
        most_rounds = min(most_rounds, 3)
    root = np.linalg.cholesky(covariance + _FLOOR * total * identity)
    for iteration, boost in enumerate(_BOOSTS * most_rounds):
        used = early if iteration < len(_BOOSTS) else shares
        parts = map(partial(_moments, root=root, mean=mean, floor=_FLOOR * total), used)
        n_pixels = sum(share.n_pixels for share in used)
        expected, observed, pull = (
            np.sum(terms, axis=0) / n_pixels for terms in zip(*parts, strict=True)
        )
        mean = mean + root @ np.linalg.solve(expected + _RIDGE * identity, pull)
        # Strong shrinkage moves its own target, which long steps would chase.
        stride = min(boost, 0.05 / shrinkage) if shrinkage else boost
        factor, change = step(
            expected, observed, shrinkage_target(root, expected), shrinkage, stride
        )
        root = root @ factor
        if not boost and used is shares and change < _SETTLED:
            break
    # The target has next to nothing along the leading axes; give back what it took from them.
    return Gaussian(mean, _positive(root @ root.T * (1 + shrinkage), total))


def exact_moments(data: Statistics) -> tuple[Array, Array]:
    """The mean and covariance of spectra whose every direction was measured."""
    mean, matrices = data.least_squares_mean(), data.projection.matrices
    return mean, (matrices @ data.scatter_about(mean) @ matrices.mT).sum(axis=0) / data.n_pixels


def step(
    expected: Array, observed: Array, target: Array, shrinkage: float, boost: float = 0.0
) -> tuple[Array, float]:
    """What one iteration multiplies F by, given G and H, and the plain step's mean squared log."""
    identity = np.eye(len(expected))
    ratio = np.linalg.solve(
        expected + (shrinkage + _RIDGE) * identity,
        observed + shrinkage * target + _RIDGE * identity,
    )
    squares, directions = np.linalg.eigh(ratio @ ratio.T)
    logs = np.log(np.maximum(squares, _RIDGE**2))
    return directions * np.exp(logs / 4 + boost * np.clip(logs, -2.3, 2.3)), float(np.mean(logs**2))


def shrinkage_weight(n_pixels: float) -> float:
    """The weight of the shrinkage target, in pixels per real pixel."""
    return float(3 / np.sqrt(n_pixels))


def shrinkage_target(root: Array, expected: Array) -> Array:
    """What the measurements leave unexplained, less its far-off correlations, whitened.

    Few pixels fit those correlations mostly to chance.
    """
    n_bands = len(root)
    whitener, taper = np.linalg.inv(root), smooth_kernel(n_bands, n_bands / 10)
    unexplained = (1 + 1e-4) * np.eye(n_bands) - expected
    target: Array = whitener @ ((root @ unexplained @ root.T) * taper) @ whitener.T
    target *= n_bands / np.trace(target)
    return target


def _moments(
    data: Statistics, root: Array, mean: Array, floor: float
) -> tuple[Array, Array, Array]:
    """G, H and the pull on the mean, each summed over the pixels."""
    projection = data.projection
    n_bands = len(root)
    rows = projection.matrices.mT @ root
    measured = rows @ rows.mT + floor * np.eye(rows.shape[1])
    if projection.noise is not None:
        measured += projection.noise
    whiteners = np.linalg.inv(np.linalg.cholesky(measured))
    scatter = whiteners @ data.scatter_about(mean) @ whiteners.mT
    gaps = data.counts[:, None] * np.vecdot(whiteners, data.gaps(mean)[:, None])
    # Once whitened, everything is of order one, and single precision is enough.
    rows = (whiteners @ rows).astype(np.float32)
    flat = rows.reshape(-1, n_bands)
    weighted = (rows * np.sqrt(data.counts, dtype=np.float32)[:, None, None]).reshape(flat.shape)
    expected = weighted.T @ weighted
    observed = (scatter.astype(np.float32) @ rows).reshape(flat.shape).T @ flat
    pull = gaps.ravel().astype(np.float32) @ flat
    return expected.astype(np.float64), observed.astype(np.float64), pull


def _shares(data: Statistics, stride: int) -> list[Statistics]:
    """Every `stride`-th partition, dealt into shares for the threads."""
    count = max(2, data.projection.matrices[::stride].size // _SHARE_ENTRIES)
    starts = range(0, len(data.counts), stride)[:count]
    return [data.select(slice(start, None, stride * count)) for start in starts]


def _is_noiseless(data: Statistics) -> bool:
    """Whether the fullest partitions' values lie in a subspace. Shrinkage then only does harm."""
    fullest = np.argsort(-data.counts, kind="stable")[:4]
    rank = min(int(data.counts[fullest[-1]]) - 1, data.scatter.shape[1])
    variances = np.linalg.eigvalsh(data.scatter[fullest])[:, ::-1]
    return rank > 3 and bool((variances[:, 3 * rank // 4] < 1e-9 * variances[:, 0]).all())


def _first_guess(data: Statistics, scatter: Array, total: float) -> Array:
    """Smooth spectra, except along learned axes, whose covariance is measured outright."""
    matrices, n_learned = data.projection.matrices, data.projection.n_learned
    n_bands = matrices.shape[1]
    spread = np.where(data.varying | ~data.varying.any(), 1.0, 1e-3)
    kernel = smooth_kernel(n_bands, n_bands / 2) * np.outer(spread, spread)
    if not n_learned:
        scaled: Array = kernel * (total / np.trace(kernel))
        return scaled
    moments = scatter.sum(axis=0) / data.n_pixels
    axes = matrices[0, :, :n_learned]
    outside = np.eye(n_bands) - axes @ axes.T
    kernel = outside @ kernel @ outside
    random = np.diagonal(moments)[n_learned:]
    level = random.mean() if random.size else np.diagonal(moments).min()
    kernel *= level * (n_bands - n_learned) / np.trace(kernel) if n_learned < n_bands else 0
    return _positive(kernel + axes @ moments[:n_learned, :n_learned] @ axes.T, total)


def _positive(covariance: Array, total: float) -> Array:
    """Lift a covariance clear of the rounding errors that could make it indefinite."""
    floor = _FLOOR * max(total, np.trace(covariance))
    lifted: Array = (covariance + covariance.T) / 2 + floor * np.eye(len(covariance))
    return lifted
