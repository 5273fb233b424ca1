"""First guesses at the covariance of the spectra, for the likelihood fit to improve."""

import operator
from functools import reduce

import numpy as np

from cppca.arrays import Array
from cppca.recovery.algebra import LEAST_VARIANCE, whiten
from cppca.recovery.gaussian import LowRank
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics
from cppca.sensing.moments import eigenpairs, smooth_kernel

# What a direct guess needs in each partition.
_FEWEST_PIXELS, _FEWEST_MEASUREMENTS = 12, 8
# What is left of white noise in a guess, at least, once declared noise is taken from it.
_LEAST_LEFT = 0.02
# Axes that stand less than this above the weakest are mostly chance. With no iterations to
# weed them out, more are left out.
_THRESHOLD, _FINAL_THRESHOLD = 1.25, 1.8
# A strong axis hides among the other measurements of its partition, so its variance reads low.
_BOOST = 1.5
_MOST_AXES = 160
# The multiplications that a fit may take. They last up to about 1,200 bands.
_MOST_WORK = 1e11


def affordable_rounds(data: Statistics) -> int:
    """How many rounds of the likelihood fit are worth their time."""
    matrices = data.projection.matrices
    n_bands = matrices.shape[1]
    return int(_MOST_WORK / (n_bands * (10 * matrices.size + 24 * n_bands**2)))


def can_guess_directly(data: Statistics) -> bool:
    projection = data.projection
    if projection.n_learned and affordable_rounds(data):
        return False  # The guess that follows the learned axes ends up a little better.
    enough = (
        np.median(data.counts) >= _FEWEST_PIXELS and len(data.distortion) >= _FEWEST_MEASUREMENTS
    )
    return bool(enough and projection.used.all() and data.covered)


def direct_guess(data: Statistics, mean: Array, floor: float, map: Map) -> LowRank:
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
    pooled[np.diag_indices(n_bands)] += LEAST_VARIANCE * np.trace(pooled)
    coverage, white = data.coverage, level
    if noise is not None:
        declared = float(np.linalg.eigvalsh(noise[:4])[:, : -(-n_measurements // 2)].mean())
        white = max(level - declared, _LEAST_LEFT * level)
        coverage = _precisions(data, noise + (white + 0.25 * level) * identity) / data.n_pixels
    whitener = whiten(pooled)
    ratios, axes = eigenpairs(whitener @ coverage @ whitener.T, _MOST_AXES)
    weakest = np.trace(coverage) / np.trace(pooled)
    threshold = _THRESHOLD if affordable_rounds(data) else _FINAL_THRESHOLD
    excess = np.maximum(1 - threshold * weakest / np.maximum(ratios, 1e-300), 0)
    count = max(1, np.count_nonzero(excess))
    factors = (axes[:count] * np.sqrt(_BOOST * excess[:count])[:, None]) @ whitener
    return LowRank.of(mean, factors, white)


def rescaled(guess: LowRank, data: Statistics, map: Map) -> LowRank:
    """With the variances along its axes measured, by one step of expectation-maximisation."""

    def moments(share: Statistics) -> Array:
        seen, scores = guess.scores(share.projection)
        scatter, counts = share.scatter_about(guess.mean), share.counts[:, None, None]
        if share.projection.noise is not None:
            scatter -= counts * share.projection.noise
        unknown = counts * (np.eye(len(guess.factors)) - seen @ scores)
        return np.asarray((scores.mT @ scatter @ scores + unknown).sum(axis=0))

    variances, turns = eigenpairs(reduce(operator.add, map(moments, data.shares())) / data.n_pixels)
    return LowRank.of(
        guess.mean, (turns * np.sqrt(variances)[:, None]) @ guess.factors, guess.white
    )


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
