"""Fit the Gaussian that makes the measurements most likely, from statistics alone.

With Σ = F Fᵀ, Bⱼ = FᵀPⱼ and Cⱼ = BⱼᵀBⱼ + noise, the likelihood is stationary where

    G = Σⱼ wⱼ Bⱼ Cⱼ⁻¹ Bⱼᵀ   equals   H = Σⱼ wⱼ Bⱼ Cⱼ⁻¹ Sⱼ Cⱼ⁻¹ Bⱼᵀ,

what the model expects its estimates to scatter and what they do. Each iteration multiplies F by
about (G⁻¹H)^½, which would be exact in one step if every band were measured.
"""

import operator
from functools import partial, reduce
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.recovery.algebra import LEAST_VARIANCE, invert, lifted, times, whiten
from cppca.recovery.gaussian import Gaussian, Map
from cppca.recovery.statistics import Statistics
from cppca.sensing.moments import eigenpairs, smooth_kernel

# Over-relaxation, in one round of steps: a boost repeats a step along the directions that are
# seldom measured, and the plain step after it takes back what it overshot.
_BOOSTS = (3, 0, 3, 0)
# Levenberg-Marquardt damping. After the first steps, which are rough, each pair of steps that
# gains no likelihood moves G this share of the way to I, where a step is about that of EM.
_UNDAMPED_STEPS, _DAMPING = 6, 0.25
# Mean square of G⁻¹H − I under which more steps gain less than about 0.02 dB.
_SETTLED = 0.005
# With this many pixels a band, boosts are longer, and the fit may stop after its third step.
_PLENTY = 200
#: Added to G, so that the step stays finite in directions that are hardly measured.
RIDGE = 1e-3
# Single precision serves until the weakest direction has this share of the variance.
_SINGLE = 1e-10
# Tuned on five kinds of matrix, for a fit from the prior: its most steps, the factor by which each
# one's damping falls, and the weight of the prior, to which that of one spectrum is added.
_MOST_STEPS, _EASING, _PRIOR_WEIGHT = 24, 0.75, 0.08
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


def fit_gaussian(
    statistics: Statistics, *, start: Gaussian | None = None, most_rounds: int = 6, map: Map = map
) -> Gaussian:
    """The most likely Gaussian, shrunk as far as the number of pixels calls for."""
    n_bands = statistics.projection.matrices.shape[1]
    if not statistics.n_pixels:
        return Gaussian(statistics.projection.offset, np.eye(n_bands))
    data = statistics.occupied().unquantised()
    if data.projection.invertible:
        mean, covariance = _sample_moments(data)
        return Gaussian(mean, lifted(covariance, LEAST_VARIANCE * _total(data, mean)))
    if not data.well_posed:
        return _from_prior(data, _MOST_STEPS if most_rounds else 0, map)
    mean = data.least_squares_mean() if start is None else start.mean
    total, direct = _total(data, mean), can_guess_directly(data)
    most_rounds = min(most_rounds, max(affordable_rounds(data), 0 if direct else 2))
    if data.n_pixels < 4 * n_bands and not is_noiseless(data):
        most_rounds = min(most_rounds, 3)  # So few pixels settle slowly, and gain nothing by it.
    if start is None and direct:
        start = direct_guess(data, mean, LEAST_VARIANCE * total, map)
    elif start is None:
        start = Gaussian(mean, lifted(smooth_guess(data, mean, total), LEAST_VARIANCE * total))
    if not most_rounds:
        return start
    mean, covariance = _improve(data, start, total, most_rounds, map)
    return Gaussian(mean, lifted(covariance, LEAST_VARIANCE * total))


def _sample_moments(data: Statistics) -> tuple[Array, Array]:
    """The mean and covariance of spectra whose every direction was measured."""
    mean, matrices = data.least_squares_mean(), data.projection.matrices
    scatter = data.scatter_about(mean)
    if np.count_nonzero(matrices) > len(mean) or (matrices[0].diagonal() != 1).any():
        scatter = matrices @ scatter @ matrices.mT  # Not for the identity: it takes N³.
    return mean, scatter.sum(axis=0) / data.n_pixels


def misfit(data: Statistics, model: Gaussian) -> float:
    """The mean square of the values once `model` has whitened them, which is 1 if it is right."""
    whiteners = whiten(model.measured_covariance(data.projection))
    squares = np.vdot(whiteners @ data.scatter_about(model.mean), whiteners)
    return float(squares / max(1, data.counts @ data.projection.used.sum(axis=1)))


def _total(data: Statistics, mean: Array) -> float:
    """About the summed variance of the bands; never 0."""
    gaps = np.square(data.gaps(mean)).sum(axis=1)
    squares = np.einsum("jkk->", data.scatter) + data.counts @ gaps
    total = squares / max(1, data.counts @ data.projection.used.sum(axis=1)) * len(mean)
    return float(max(total, (1e-15 * np.abs(mean).max()) ** 2)) or 1.0


def _from_prior(data: Statistics, n_steps: int, map: Map) -> Gaussian:
    """Expectation-maximisation (EM) from the smooth prior, regularised by stopping early.

    EM changes only what was measured, so unseen directions keep the prior's regression on the
    others. A step with damping d does the work of 1 / d steps of EM, and there are no more of
    those than independent spectra.
    """
    _, n_bands, n_measurements = data.projection.matrices.shape
    subrate = n_measurements / n_bands
    mean, prior = np.zeros(n_bands), smooth_prior(n_bands)
    covariance, total = prior, _total(data, mean)
    total *= max(misfit(data, Gaussian(mean, prior * total)), LEAST_VARIANCE)
    dampings = _EASING ** np.arange(min(n_steps, len(_BOOSTS) * affordable_rounds(data)))
    for damping in dampings[np.cumsum(1 / dampings) <= data.n_samples]:
        root = np.linalg.cholesky(lifted(covariance, LEAST_VARIANCE))
        expected, observed, gradient, _ = _summed(data.shares, root, mean, total, map)
        gap = observed - expected - np.outer(gradient, gradient)
        expected += damping * (np.eye(n_bands) - expected)
        mean = mean + np.sqrt(total) * (root @ np.linalg.solve(expected, gradient))
        # The prior is scaled to what is left of it, so that it sets no floor under the error.
        whitener = invert(root.copy())
        scale = n_bands / np.vdot(whitener @ prior, whitener) / np.sqrt(damping)
        factor = scaling_step(expected, gap, 0.0, 0)[0]
        covariance = root @ (factor @ factor.T if damping < 1 else np.eye(n_bands) + gap) @ root.T
        covariance += (_PRIOR_WEIGHT * subrate + 1 / data.n_samples) * scale * prior
    return Gaussian(mean, lifted(covariance * total, LEAST_VARIANCE * total))


def _improve(
    data: Statistics, start: Gaussian, total: float, most_rounds: int, map: Map
) -> tuple[Array, Array]:
    """Iterate in units of `total`, which keep everything within the range of single precision."""
    n_partitions, n_bands, n_measurements = data.projection.matrices.shape
    mean, covariance, shrinkage = start.mean, start.covariance / total, _shrinkage(data)
    # Early steps are rough anyway, so they use only about 30 pixels a band and 8 partitions, both
    # divided by the subrate.
    spare = min(data.n_pixels / (30 * n_bands), n_partitions / 8) * n_measurements / n_bands
    everything, plenty = data.shares, data.n_pixels >= _PLENTY * n_bands
    shares, damping, costs = everything[:: max(1, int(spare))], 0.0, []
    identity, taper = np.eye(n_bands), smooth_kernel(n_bands, n_bands / 10).astype(np.float32)
    for number, boost in enumerate(_BOOSTS * most_rounds, start=1):
        root = np.linalg.cholesky(lifted(covariance, LEAST_VARIANCE))
        expected, observed, gradient, cost = _summed(shares, root, mean, total, map)
        # A step takes each direction to be measured as often as G says. An outlier's direction
        # is known from one partition alone, where the step overshoots and would never settle.
        costs.append(cost)
        if len(costs) > _UNDAMPED_STEPS and costs[-1] > costs[-3]:
            damping += _DAMPING * (1 - damping)
        gap = observed - expected
        if shrinkage:
            gap += shrinkage * (_target(root, expected, taper) - identity)
        expected += RIDGE * identity
        mean = mean + np.sqrt(total) * (root @ np.linalg.solve(expected, gradient))
        # Strong shrinkage moves its own target, which long steps would chase.
        stride = boost and boost + plenty
        stride = min(stride, round(0.25 / shrinkage)) if shrinkage else stride
        expected += damping * (identity - expected)
        factor, change = scaling_step(expected, gap, shrinkage, stride)
        root = root @ factor
        covariance = root @ root.T
        if number >= len(_BOOSTS) - plenty and (plenty or not boost):
            if len(shares) == len(everything):
                if change < _SETTLED:
                    break
            elif change < 4 * _SETTLED or number >= (most_rounds - 1) * len(_BOOSTS):
                shares, costs = everything, []
    # The target has next to nothing along the leading axes; give back what it took from them.
    return mean, covariance * (total * (1 + shrinkage))


def scaling_step(expected: Array, gap: Array, shrinkage: float, boost: int) -> tuple[Array, float]:
    """What multiplies F, given G and H − G, and about the mean square of G⁻¹H − I.

    (3G + H)⁻¹(G + 3H) stands in for the square root of G⁻¹H. It needs no eigenvectors, and it
    levels off where the two are far apart. Each boost repeats it where G is small.
    """
    identity = np.eye(len(gap), dtype=np.float32)
    whitener = whiten(expected + shrinkage * identity + gap / 4).astype(np.float32)
    change = whitener.T @ (whitener @ gap.astype(np.float32))
    factor = identity + change / 2
    if boost:
        weak = identity + (identity - expected.astype(np.float32)) @ change / 2
        factor = factor @ np.linalg.matrix_power(weak, boost)
    return factor, float(np.vdot(change, change.T)) / len(gap)


def _shrinkage(data: Statistics) -> float:
    """The weight of the shrinkage target, in pixels per real pixel."""
    if is_noiseless(data):
        return 0.0
    _, n_bands, n_measurements = data.projection.matrices.shape
    # Tuned. The second term is for a few pixels with many measurements, which overfit most.
    weight = 3 / np.sqrt(data.n_pixels) + 60 * n_measurements / n_bands / data.n_pixels
    # Only the random directions tell of what lies outside the learned axes.
    n_random = data.projection.random.sum(axis=1).mean()
    return float(weight * np.sqrt(n_measurements / max(1, n_random)))


def _target(root: Array, expected: Array, taper: Array) -> Array:
    """The shrinkage target, whitened: the covariance of the filter's error, tapered.

    The taper removes correlations between distant bands, which few pixels fit mostly to chance.
    """
    precision = _precision(root)
    factor, whitener = root.astype(precision), invert(root.copy()).astype(precision)
    unexplained = ((1 + 1e-4) * np.eye(len(root)) - expected).astype(precision)
    target: Array = whitener @ ((factor @ unexplained @ factor.T) * taper) @ whitener.T
    return np.asarray((target + target.T) * (len(root) / 2 / np.trace(target)))


def _precision(root: Array) -> type[np.floating[Any]]:
    return np.float32 if root.diagonal().min() ** 2 > _SINGLE else np.float64


def _summed(
    shares: list[Statistics], root: Array, mean: Array, total: float, map: Map
) -> tuple[Array, Array, Array, float]:
    """Means over the pixels: G, H, the mean's gradient, and −2 log-likelihood."""
    parts = map(partial(_moments, root=root, mean=mean, total=total), shares)
    sums = reduce(operator.add, parts).astype(np.float64) / sum(s.n_pixels for s in shares)
    return sums[: len(root)], sums[len(root) : -2], sums[-2], sums[-1, 0]


def _moments(data: Statistics, root: Array, mean: Array, total: float) -> Array:
    """One share's part of `_summed`, as stacked rows."""
    projection, precision = data.projection, _precision(root)
    rows = projection.single_rows if precision is np.float32 else projection.matrices.mT
    rows = times(rows, root.astype(precision))
    doubles = rows.astype(np.float64, copy=False)
    measured = doubles @ doubles.mT
    if projection.noise is not None:
        measured += projection.noise / total
    np.einsum("jkk->jk", measured)[:] += LEAST_VARIANCE
    whiteners, counts = whiten(measured), data.counts[:, None]
    gaps = (whiteners @ data.gaps(mean)[..., None])[..., 0] / np.sqrt(total)
    scatter = whiteners @ data.scatter @ whiteners.mT / (total * counts[..., None])
    scatter += gaps[:, None] * gaps[..., None]
    # Once whitened, everything is of order one, and single precision is enough.
    weighted = (whiteners * np.sqrt(counts[..., None])).astype(precision) @ rows
    weighted = weighted.astype(np.float32, copy=False)
    flat = weighted.reshape(-1, len(root))
    observed = (scatter.astype(np.float32) @ weighted).reshape(flat.shape).T @ flat
    gradient = (gaps * np.sqrt(counts)).astype(np.float32).ravel() @ flat
    costs = np.einsum("jkk->j", scatter) - 2 * np.log(np.einsum("jkk->jk", whiteners)).sum(axis=1)
    cost = np.full_like(gradient, data.counts @ costs)
    return np.vstack([flat.T @ flat, observed, gradient, cost])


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

    pooled = reduce(operator.add, map(precisions, data.shares)) / data.n_pixels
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
