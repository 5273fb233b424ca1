"""The decoder of Li and Fowler: Ritz vectors, POCS and a pseudoinverse."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_BANDS, positive_number, whole_number
from cppca.errors import InputError
from cppca.recovery.estimate import PartitionErrors
from cppca.recovery.gaussian import Filter, Gaussian, Map
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import fit_gaussian, smooth_prior
from cppca.sensing.moments import eigenpairs
from cppca.sensing.strips import Projection

Components: TypeAlias = int | Literal["heuristic", "validate"]

#: The paper searches L from 1 to this.
SEARCH_LIMIT = 30
# Lanczos steps, which reach the limit of POCS to six digits; and a limit on their memory.
_KRYLOV_STEPS, _AXES_AT_ONCE = 40, 64
# Coverage is uneven at this many times the scatter that uniform matrices have by chance, or
# if some direction gets under this share of the mean.
_UNEVEN, _UNSEEN = 3, 1e-3
# A ridge, as a share of the mean coverage: it keeps the axes out of unmeasured directions.
_RIDGE = 1e-2
# The axes are kept if they promise under this share of the smooth prior's error: by leave-one-out
# residuals, which flatter them where partitions are few, or else by the Wiener fit.
_SURELY_LESS, _LESS = 0.35, 0.8
# A time limit: the directions whose residuals are taken.
_PROBES = 120


def heuristic_components(n_measurements: int, n_bands: int, alpha: float = 1.0) -> int:
    """The paper's number of components, L = round(α K / ln N), within 1…K: `classic`'s default.

    Args:
        n_measurements: K, the measurements of each pixel, from 1 to `n_bands`.
        n_bands: N, the bands of a spectrum.
        alpha: α, which the paper fits to each scene and finds to be near 1.

    Examples:
        >>> import cppca
        >>> cppca.heuristic_components(45, 224)
        8
    """
    n_bands = whole_number("n_bands", n_bands, 1, MAX_BANDS)
    n_measurements = whole_number("n_measurements", n_measurements, 1, n_bands)
    alpha = positive_number("alpha", alpha)
    if n_bands == 1:
        return 1
    return max(1, min(n_measurements, math.floor(alpha * n_measurements / math.log(n_bands) + 0.5)))


@dataclass(frozen=True, eq=False)
class Subspace(Gaussian):
    """Spectra that vary only along a few recovered axes, so that the filter is least squares."""

    #: Ψ, shape (bands, components)
    axes: Array

    def gains(self, projection: Projection) -> Array:
        return np.asarray(_solvers(projection, self.axes).mT @ self.axes.T)


def check_components(n_components: Components, n_measurements: int) -> None:
    """Refuse an L that the decoder cannot recover from K measurements."""
    if not isinstance(n_components, str):
        name = f"With {n_measurements} measurements a pixel, n_components"
        whole_number(name, n_components, 1, n_measurements)
    elif n_components not in ("heuristic", "validate"):
        raise InputError(
            f"n_components is {n_components!r}; give 'heuristic', 'validate' or a whole number."
        )


def fit(statistics: Statistics, n_components: Components = "heuristic") -> Subspace:
    """Recover the mean and L principal axes."""
    _, n_bands, n_measurements = statistics.projection.matrices.shape
    check_components(n_components, n_measurements)
    if not statistics.n_pixels:
        return Subspace(statistics.projection.offset, np.zeros((n_bands,) * 2), np.eye(n_bands, 1))
    heuristic = heuristic_components(n_measurements, n_bands)
    if not isinstance(n_components, str):
        count = int(n_components)
    elif n_components == "validate":
        count = min(n_measurements, max(SEARCH_LIMIT, 2 * heuristic))
    else:
        # With every direction measured there is nothing to recover, and nothing need be lost.
        count = n_bands if n_measurements == n_bands else heuristic
    data = statistics.occupied().unquantised()
    mean = data.least_squares_mean()
    n_learned = data.projection.n_learned
    # With few random directions, POCS drifts to what none of them measures.
    led = min(count, n_learned) if n_learned >= min(count, n_measurements / 2) else 0
    axes = _extend_learned_axes(data, mean, led) if led else np.zeros((n_bands, 0))
    if led < count:
        axes = np.hstack([axes, recover_axes(data, mean, count)[:, led:]])
    if n_components == "validate":
        axes = axes[:, : _validated_count(data, mean, axes)]
    return with_axes(data, mean, axes)


def at_least_smooth(model: Subspace, statistics: Statistics, map: Map) -> Gaussian:
    """`model`, unless the smooth prior would recover more; then the Wiener fit.

    Leave-one-out errors settle most cases with no such fit. For them, least squares is the filter
    of a Gaussian that has next to no variance outside the axes.
    """
    if not statistics.n_pixels or statistics.projection.invertible:
        return model
    data, n_bands = statistics.occupied().unquantised(), len(model.mean)
    if not data.well_posed:
        return fit_gaussian(data, map=map)
    some = data.select(np.s_[: 1 + _PROBES // data.projection.matrices.shape[2]])
    scale = 1e6 * (np.trace(model.covariance) + model.mean @ model.mean) or 1.0
    own = Gaussian(model.mean, scale * (model.axes @ model.axes.T + 1e-6 * np.eye(n_bands)))
    smooth = Gaussian(np.zeros(n_bands), scale * smooth_prior(n_bands))
    errors = [PartitionErrors.of(some, each, 1.0, map).squares.sum() for each in (own, smooth)]
    if data.covered and errors[0] <= _SURELY_LESS * errors[1]:
        return model
    best = fit_gaussian(data, map=map)
    filters = (each.filter(data.projection, map) for each in (best, model, smooth))
    errors = list(map(partial(_distance, data, next(filters)), filters))
    return model if errors[0] <= _LESS * errors[1] else best


def _distance(data: Statistics, first: Filter, second: Filter) -> float:
    """The mean squared difference between two filters' estimates of the spectra."""
    gaps = data.filtered(Filter(first.gains - second.gains, first.offsets - second.offsets))
    return float(np.trace(gaps.covariance) + gaps.mean @ gaps.mean)


def with_axes(data: Statistics, mean: Array, axes: Array) -> Subspace:
    """The decoder that uses `axes`, with the rough `mean` refined against them."""
    matrices = data.projection.matrices
    weights = data.counts / data.n_pixels
    solvers = _solvers(data.projection, axes)
    # Partition means differ by chance mostly along the axes, so only the rest counts here.
    residual = np.eye(matrices.shape[2]) - matrices.mT @ axes @ solvers
    rows = (np.sqrt(weights)[:, None, None] * residual @ matrices.mT).reshape(-1, len(mean))
    gaps = (np.sqrt(weights)[:, None] * data.gaps(mean)).ravel()
    mean = mean + np.linalg.solve(rows.T @ rows + 1e-3 * np.eye(len(mean)), gaps @ rows)
    moments = (solvers @ data.scatter_about(mean) @ solvers.mT).sum(axis=0) / data.n_pixels
    return Subspace(mean, axes @ moments @ axes.T, axes)


def ritz_vectors(data: Statistics, mean: Array, count: int) -> Array:
    """Each partition's leading Ritz vectors, shape (partitions, bands, count)."""
    eigenvectors = np.linalg.eigh(data.scatter_about(mean))[1][..., ::-1]
    return np.asarray(data.projection.matrices @ eigenvectors[..., :count])


def recover_axes(data: Statistics, mean: Array, count: int) -> Array:
    """The limit of the paper's averaged projections onto convex sets, shape (bands, count).

    That iteration is a power iteration on (1/J) Σⱼ (I − PⱼPⱼᵀ + uⱼuⱼᵀ), so this takes the top
    eigenvector of the operator from the Krylov space of the same start.
    """
    n_partitions, n_bands, _ = data.projection.matrices.shape
    ritz = np.ascontiguousarray(ritz_vectors(data, mean, count).transpose(2, 0, 1))
    rows = data.projection.matrices.mT.reshape(-1, n_bands)
    coverage = rows.T @ rows / n_partitions
    if not _is_even(coverage, n_partitions):
        return _best_covered(coverage, ritz)
    unmeasured = np.eye(n_bands) - coverage
    groups = np.split(ritz, range(_AXES_AT_ONCE, count, _AXES_AT_ONCE))
    return np.hstack([_top_eigenvectors(unmeasured, group) for group in groups])


def _is_even(coverage: Array, n_partitions: int) -> bool:
    """Whether the mean of PⱼPⱼᵀ sees every direction about alike, as the paper assumes."""
    n_bands = len(coverage)
    subrate = np.trace(coverage) / n_bands
    by_chance = n_bands * subrate * (1 - subrate) / n_partitions
    if np.square(coverage - subrate * np.eye(n_bands)).sum() > _UNEVEN * by_chance + 1e-9:
        return False
    return bool(np.linalg.eigvalsh(coverage)[0] > _UNSEEN * subrate)


def _best_covered(coverage: Array, ritz: Array) -> Array:
    """For each axis, the direction w with the greatest Σⱼ (uⱼᵀw)² / Σⱼ ‖Pⱼᵀw‖².

    POCS would drift to the directions that are seldom measured, which lie near all its sets.
    With even coverage the two agree.
    """
    shares, directions = np.linalg.eigh(coverage)
    whitener = directions / np.sqrt(shares + _RIDGE * shares.mean())
    axes = whitener @ _top_eigenvectors(0 * coverage, ritz @ whitener)
    return np.asarray(axes / np.linalg.norm(axes, axis=0))


def _top_eigenvectors(unmeasured: Array, ritz: Array) -> Array:
    """Of `unmeasured` + the mean of u uᵀ, for each axis's (partitions, bands) Ritz vectors u."""
    count, n_partitions, n_bands = ritz.shape
    signs = np.where(np.vecdot(ritz, ritz[:, :1]) < 0, -1.0, 1.0)
    vector = (signs[:, None] @ ritz)[:, 0]
    n_steps = min(_KRYLOV_STEPS, n_bands)
    basis, images = np.zeros((2, count, n_steps, n_bands))
    for step in range(n_steps):
        for _ in range(2):  # Gram-Schmidt, twice to stay orthogonal.
            vector = vector - (np.vecdot(basis, vector[:, None])[:, None] @ basis)[:, 0]
        length = np.linalg.norm(vector, axis=1, keepdims=True)
        basis[:, step] = vector = vector / np.where(length > 1e-10, length, np.inf)
        along = (np.vecdot(ritz, vector[:, None])[:, None] @ ritz)[:, 0]
        images[:, step] = vector = vector @ unmeasured + along / n_partitions
    top = np.linalg.eigh(basis @ images.mT)[1][..., -1]
    return np.asarray((top[:, None] @ basis)[:, 0].T)


def _extend_learned_axes(data: Statistics, mean: Array, count: int) -> Array:
    """The principal axes within a prior's, extended by what the random directions see of them.

    All partitions share those scores, so each fixes an axis's projection and not just its line.
    """
    n_learned, scatter = data.projection.n_learned, data.scatter_about(mean)
    leading = eigenpairs(scatter[:, :n_learned, :n_learned].sum(axis=0))[1][:count]
    cross = leading @ scatter[:, :n_learned]
    moments = cross[..., :n_learned] @ leading.T
    ridge = 1e-3 * np.diag(np.diagonal(moments.mean(axis=0))) + 1e-300 * np.eye(count)
    slopes = np.linalg.solve(moments + ridge, cross)
    slopes[..., :n_learned] = leading
    views = data.projection.matrices @ slopes.mT
    axes = np.linalg.solve(data.coverage + 1e-3 * np.eye(len(mean)), (views.T @ data.counts).T)
    return np.asarray(axes / np.linalg.norm(axes, axis=0))


def _solvers(projection: Projection, axes: Array) -> Array:
    """pinv(PⱼᵀΨ) for each partition."""
    return np.linalg.pinv(projection.matrices.mT @ axes, rtol=1e-8)


def _validated_count(data: Statistics, mean: Array, axes: Array) -> int:
    """The L whose least-squares fit best predicts a measurement that it was not given.

    This is the leave-one-out error in its generalised form, which is the same along any axes
    of a partition's subspace.
    """
    _, n_bands, n_measurements = data.projection.matrices.shape
    if n_measurements in (1, n_bands):
        return int(axes.shape[1])
    nested = np.linalg.qr(data.projection.matrices.mT @ axes[:, : n_measurements - 1])[0]
    scatter = data.scatter_about(mean)
    explained = np.cumsum((nested * (scatter @ nested)).sum(axis=(0, 1)))
    spare = n_measurements - np.arange(1, len(explained) + 1)
    return int(np.argmin((np.trace(scatter.sum(axis=0)) - explained) / spare**2)) + 1
