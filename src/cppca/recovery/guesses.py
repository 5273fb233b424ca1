"""First guesses at the covariance of the spectra, for the likelihood fit to improve."""

import operator
from functools import reduce

import numpy as np

from cppca.arrays import Array
from cppca.recovery.algebra import whiten
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics
from cppca.sensing.moments import eigenpairs, smooth_kernel

# What a direct guess needs in each partition.
_FEWEST_PIXELS, _FEWEST_MEASUREMENTS = 12, 8
# What is left of white noise in a guess, at least, once declared noise is taken from it.
_LEAST_LEFT = 0.02
# Axes that stand less than this above the weakest are mostly chance.
_THRESHOLD = 1.25
# A strong axis hides among the other measurements of its partition, so its variance reads low.
_BOOST = 1.5
_MOST_AXES = 256


def can_guess_directly(data: Statistics) -> bool:
    enough = (
        np.median(data.counts) >= _FEWEST_PIXELS and len(data.distortion) >= _FEWEST_MEASUREMENTS
    )
    plain = data.projection.used.all() and not data.projection.n_learned
    return bool(enough and plain and data.covered)


def direct_guess(data: Statistics, mean: Array, floor: float, map: Map) -> Array:
    """Strong axes over white noise, in one pass. Its filter is about 1 dB short of the best.

    With Σ = WWᵀ + σ²I and Sⱼ a partition's covariance, the mean A of Pⱼ Sⱼ⁻¹ Pⱼᵀ has the
    inverse WWᵀ + σ²Q⁻¹, nearly, where Q is the mean of Pⱼ Pⱼᵀ.
    """
    n_bands, n_measurements = data.projection.matrices.shape[1:]
    spectrum = _spectrum(data)
    level = max(float(spectrum[:, spectrum.shape[1] // 2 :].mean()), floor)

    # With fewer pixels than measurements, a partition's covariance is singular.
    identity, noise = np.eye(n_measurements), data.projection.noise

    def observed(share: Statistics) -> Array:
        counts = share.counts[:, None, None]
        ridge = level * np.maximum(0.25 * counts, 0.6 * n_measurements) * identity
        return _precisions(share, (share.scatter_about(mean) + ridge) / counts)

    pooled = reduce(operator.add, map(observed, data.shares())) / data.n_pixels
    pooled[np.diag_indices(n_bands)] += 1e-13 * np.trace(pooled)
    coverage, white = data.coverage, level
    if noise is not None:
        declared = float(np.linalg.eigvalsh(noise[:4])[:, : -(-n_measurements // 2)].mean())
        white = max(level - declared, _LEAST_LEFT * level)
        coverage = _precisions(data, noise + (white + 0.25 * level) * identity) / data.n_pixels
    whitener = whiten(pooled)
    ratios, axes = eigenpairs(whitener @ coverage @ whitener.T, _MOST_AXES)
    weakest = np.trace(coverage) / np.trace(pooled)
    excess = np.maximum(1 - _THRESHOLD * weakest / np.maximum(ratios, 1e-300), 0)
    factors = (axes * np.sqrt(_BOOST * excess)[:, None]) @ whitener
    covariance: Array = factors.T @ factors
    covariance[np.diag_indices(n_bands)] += white
    return covariance


def _precisions(data: Statistics, covariances: Array) -> Array:
    """The sum over pixels of P C⁻¹ Pᵀ."""
    whiteners = whiten(covariances) * np.sqrt(data.counts)[:, None, None]
    rows = (whiteners @ data.projection.matrices.mT).reshape(-1, data.projection.matrices.shape[1])
    return np.asarray(rows.T @ rows)


def smooth_guess(data: Statistics, mean: Array, total: float) -> Array:
    """Smooth spectra, except along learned axes, whose covariance is measured outright."""
    matrices, n_learned = data.projection.matrices, data.projection.n_learned
    n_bands = matrices.shape[1]
    spread = np.where(data.varying | ~data.varying.any(), 1.0, 1e-3)
    kernel = smooth_kernel(n_bands, n_bands / 2) * np.outer(spread, spread)
    if not n_learned:
        scaled: Array = kernel * (total / np.trace(kernel))
        return scaled
    moments = data.scatter_about(mean).sum(axis=0) / data.n_pixels
    axes = matrices[0, :, :n_learned]
    outside = np.eye(n_bands) - axes @ axes.T
    kernel = outside @ kernel @ outside
    random = np.diagonal(moments)[n_learned:]
    level = random.mean() if random.size else np.diagonal(moments).min()
    kernel *= level * (n_bands - n_learned) / np.trace(kernel) if n_learned < n_bands else 0
    return np.asarray(kernel + axes @ moments[:n_learned, :n_learned] @ axes.T)


def is_noiseless(data: Statistics) -> bool:
    """Whether the fullest partitions' values lie in a subspace."""
    spectrum = _spectrum(data)
    rank = spectrum.shape[1]
    return rank > 3 and bool((spectrum[:, 3 * rank // 4] < 1e-9 * spectrum[:, 0]).all())


def _spectrum(data: Statistics) -> Array:
    """The principal variances of the fullest partitions, as many as their pixels can show."""
    fullest = np.argsort(-data.counts, kind="stable")[:4]
    counts = data.counts[fullest]
    if counts[-1] < 2:
        return np.zeros((1, 0))
    variances: Array = np.linalg.eigvalsh(data.scatter[fullest])[:, ::-1] / counts[:, None]
    return variances[:, : int(counts[-1]) - 1]
