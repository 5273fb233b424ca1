"""First guesses at the covariance of the spectra, for the likelihood fit to improve."""

import operator
from functools import reduce

import numpy as np

from cppca.arrays import Array
from cppca.recovery.algebra import LEAST_VARIANCE, lifted, whiten
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics
from cppca.sensing.moments import eigenpairs, smooth_kernel

# What a direct guess needs in each partition. Around these, both guesses end within 0.4 dB.
_DIRECT_PIXELS, _DIRECT_MEASUREMENTS = 12, 8
# Axes that stand less than this factor above the weakest are mostly chance. With no iterations to
# weed them out, more are left out.
_THRESHOLD, _FINAL_THRESHOLD = 1.25, 1.8
# Tuned: a partition's other measurements partly explain a strong axis, so its variance reads low.
_BOOST = 1.5
# Time limits. A round of the fit takes N³ multiplications, so past about 1,200 bands the guess is
# kept. That is six times as quick; better if the noise is white, and worse if there is little.
_MOST_AXES, _MOST_WORK = 160, 1e11
# Tuned ridges on a partition's scatter, in white-noise variances: for each pixel, or if that is
# more, for each measurement. With fewer pixels than measurements, the scatter is singular.
_PIXEL_RIDGE, _MEASUREMENT_RIDGE = 0.25, 0.6


def affordable_rounds(data: Statistics) -> int:
    _, n_bands, _ = (matrices := data.projection.matrices).shape
    return int(_MOST_WORK / (n_bands * (10 * matrices.size + 24 * n_bands**2)))


def can_guess_directly(data: Statistics) -> bool:
    """Whether `direct_guess` suits. It saves about four steps, but knows no prior or noise."""
    projection = data.projection
    if (projection.n_learned and affordable_rounds(data)) or projection.noise is not None:
        return False
    enough = np.median(data.counts) >= _DIRECT_PIXELS
    return bool(enough and projection.matrices.shape[2] >= _DIRECT_MEASUREMENTS and data.covered)


def direct_guess(data: Statistics, mean: Array, floor: float, map: Map) -> Gaussian:
    """Strong axes over white noise, in one pass. Its filter is about 1 dB short of the best.

    With Σ = WWᵀ + σ²I and Sⱼ a partition's covariance, the mean A of Pⱼ Sⱼ⁻¹ Pⱼᵀ has the
    inverse WWᵀ + σ²Q⁻¹, nearly, where Q is the mean of Pⱼ Pⱼᵀ.
    """
    n_bands, n_measurements = data.projection.matrices.shape[1:]
    white = max(white_variance(data), floor)

    def precisions(share: Statistics) -> Array:
        """The sum over pixels of P S⁻¹ Pᵀ."""
        counts = share.counts[:, None, None]
        ridge = white * np.maximum(_PIXEL_RIDGE * counts, _MEASUREMENT_RIDGE * n_measurements)
        whiteners = whiten(share.scatter_about(mean) + ridge * np.eye(n_measurements)) * counts
        rows = (whiteners @ share.projection.matrices.mT).reshape(-1, n_bands)
        return np.asarray(rows.T @ rows)

    pooled = reduce(operator.add, map(precisions, data.shares())) / data.n_pixels
    pooled[np.diag_indices(n_bands)] += LEAST_VARIANCE * np.trace(pooled)
    whitener = whiten(pooled)
    ratios, axes = eigenpairs(whitener @ data.coverage @ whitener.T, _MOST_AXES)
    weakest = np.trace(data.coverage) / np.trace(pooled)
    threshold = _THRESHOLD if affordable_rounds(data) else _FINAL_THRESHOLD
    excess = np.maximum(1 - threshold * weakest / np.maximum(ratios, 1e-300), 0)
    count = max(1, np.count_nonzero(excess))
    factors = (axes[:count] * np.sqrt(_BOOST * excess[:count])[:, None]) @ whitener
    if not affordable_rounds(data):
        factors = _rescaled(factors, white, data, mean)
    return Gaussian(mean, lifted(factors.T @ factors, white))


def _rescaled(factors: Array, white: float, data: Statistics, mean: Array) -> Array:
    """Wᵀ with the variances along its axes measured, by one step of expectation-maximisation."""
    seen = factors @ data.projection.matrices
    scores = np.linalg.solve(seen @ seen.mT + white * np.eye(len(factors)), seen)
    unknown = data.counts[:, None, None] * (np.eye(len(factors)) - scores @ seen.mT)
    moments = (scores @ data.scatter_about(mean) @ scores.mT + unknown).sum(axis=0)
    variances, turns = eigenpairs(moments / data.n_pixels)
    return np.asarray((turns * np.sqrt(variances)[:, None]) @ factors)


def smooth_prior(n_bands: int) -> Array:
    """The second moment of spectra that are known only to be smooth, with a trace of one."""
    return np.asarray((smooth_kernel(n_bands, n_bands / 2) + 1) / (2 * n_bands))


def smooth_guess(data: Statistics, mean: Array, total: float) -> Array:
    """Smooth spectra, except along learned axes, whose covariance is measured outright."""
    matrices, n_learned = data.projection.matrices, data.projection.n_learned
    n_bands = matrices.shape[1]
    spread = np.where(data.varying | ~data.varying.any(), 1.0, 1e-3)  # Constant bands: tiny.
    kernel = smooth_kernel(n_bands, n_bands / 2) * np.outer(spread, spread)
    if not n_learned:
        return np.asarray(kernel * (total / np.trace(kernel)))
    moments = data.scatter_about(mean).sum(axis=0) / data.n_pixels
    axes = matrices[0, :, :n_learned]
    outside = np.eye(n_bands) - axes @ axes.T
    kernel = outside @ kernel @ outside
    random = np.diagonal(moments)[n_learned:]
    level = random.mean() if random.size else np.diagonal(moments).min()
    kernel *= level * (n_bands - n_learned) / np.trace(kernel) if n_learned < n_bands else 0
    return np.asarray(kernel + axes @ moments[:n_learned, :n_learned] @ axes.T)


def white_variance(data: Statistics) -> float:
    """The variance of the weaker half of the directions that a partition measures."""
    variances = _principal_variances(data)
    return float(variances[:, variances.shape[1] // 2 :].mean())


def is_noiseless(data: Statistics) -> bool:
    """Whether the fullest partitions' values lie in a subspace, but for rounding errors."""
    variances = _principal_variances(data)
    rank = variances.shape[1]
    return rank > 3 and bool((variances[:, 3 * rank // 4] < 1e-9 * variances[:, 0]).all())


def _principal_variances(data: Statistics) -> Array:
    """The principal variances of the fullest partitions, as many as their pixels can show."""
    fullest = np.argsort(-data.counts, kind="stable")[:4]
    counts = data.counts[fullest]
    variances: Array = np.linalg.eigvalsh(data.scatter[fullest])[:, ::-1] / counts[:, None]
    return variances[:, : int(counts[-1]) - 1]
