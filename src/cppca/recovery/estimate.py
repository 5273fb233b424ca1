"""How wrong the Wiener filter is, judged from the measurements alone.

A random measurement probes what the other K − 1 missed: its leave-one-out residual is
(C⁻¹r)ₖ / (C⁻¹)ₖₖ. The error that a model expects is scaled by how much larger those residuals
are than it expects, after declared noise is taken from both. A model flatters the pixels it was
fitted to, so each partition is judged by a model that never saw it.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError
from cppca.recovery import wiener
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.strips import Projection, Strip

# What remains unknown with many well-behaved pixels, as a log of the error: 0.3 dB.
_LEAST_DOUBT = 0.07
# A stream states its distortions to within this factor.
_STATED = 2**0.25
# A direction that is measured this much less than the average is as good as unseen.
_UNSEEN = 0.01


@dataclass(frozen=True, eq=False)
class ErrorEstimate:
    """The squared error of one model's reconstruction, summed over its pixels."""

    #: The summed squared deviation of the true spectra from their mean.
    signal: float
    error: float
    low: float
    high: float
    #: Fold f holds out the partitions j with j mod folds = f.
    folds: list[Gaussian]
    #: What takes the probes' summed squares to `error`.
    calibration: float
    #: (bands,): what each band's squared error counts for.
    importance: Array | float
    #: Why these figures cannot be trusted, if they cannot.
    obstacle: str | None = None

    def check(self) -> None:
        if self.obstacle:
            raise InputError(
                f"The error cannot be estimated, since {self.obstacle}. Use more varied matrices "
                "or more shots, or compare the decoded cube with a known one."
            )

    def per_pixel(self, strip: Strip, model: Gaussian) -> Array:
        """The estimated squared error of each pixel of a strip, summed over bands."""
        self.check()
        assignment, projection = strip.assignment.ravel(), strip.projection
        errors = np.zeros(assignment.size)
        for fold, held_out in enumerate(self.folds):
            probes = _Probes.of(held_out, projection, self.importance)
            residuals = held_out.transform_residuals(strip, probes.matrices)
            squares = np.vecdot(residuals, residuals) + probes.unprobed[assignment]
            if strip.distortion is not None:
                squares += (strip.distortion @ probes.matrices**2).sum(axis=1)[assignment]
            members = projection.numbers[assignment] % len(self.folds) == fold
            errors[members] = self.calibration * squares[members]
        if strip.coding_errors is not None:
            errors += strip.coding_errors.ravel()
        elif strip.distortion is not None:
            factors = amplification(model, projection, self.importance)
            errors += (factors @ strip.distortion)[assignment]
        return np.where(assignment == UNSENSED, 0, errors)


def estimate_error(
    statistics: Statistics,
    model: Gaussian,
    importance: Array | float,
    *,
    fitted: bool = True,
    map: Map = map,
) -> ErrorEstimate:
    """Judge `model`, which was `fitted` to `statistics` or else to other pixels."""
    n_bands, n_pixels = len(model.mean), statistics.n_pixels
    if not n_pixels:
        return ErrorEstimate(0.0, 0.0, 0.0, 0.0, [], 1.0, importance)
    statistics = statistics.occupied()
    data, projection = statistics.unquantised(), statistics.projection
    if projection.invertible:
        coding = _coding_error(statistics, model, importance)
        spread = Gaussian(*wiener.exact_moments(data)) if not fitted else model
        signal = n_pixels * float((spread.covariance.diagonal() * importance).sum())
        return ErrorEstimate(
            signal, coding, coding / _STATED, coding * _STATED, [], 1.0, importance
        )

    own = _Verdict.of(data, model, importance, map)
    held_out, folds = own, [model]
    if fitted:
        n_folds = 2 if n_pixels > 200 * n_bands and len(data.counts) >= 8 else 4
        held_out, folds = _cross_validate(data, n_folds, importance, map)
    # The truth lies between the two. The typical partition sets the gap, so that an odd
    # pixel, which only held-out errors reveal, counts in full.
    present = (own.squares > 0) & (held_out.squares > 0)
    ratios = own.squares[present] / held_out.squares[present]
    gap = max(0.0, 1 - float(np.median(ratios))) if present.any() else 0.0
    kept = 1 - gap / (2 * len(folds) - 1)
    noise, missed = float(own.noise.sum()), float(held_out.missed.sum())
    unmeasured = noise + kept * max(0.0, missed + float(held_out.noise.sum()) - noise)
    surprises = held_out.missed - data.counts * missed / n_pixels
    chance = float(np.linalg.norm(surprises)) / unmeasured if unmeasured else 0.0
    n_probes = max(1.0, data.counts @ projection.random.sum(axis=1) / n_pixels)
    doubt = math.hypot(_LEAST_DOUBT, gap / 2, 2 * min(chance, 10), 1 / n_probes)
    coding = _coding_error(statistics, model, importance)
    low, error, high = (
        coding * _STATED**side + unmeasured * math.exp(side * doubt) for side in (-1, 0, 1)
    )
    calibration = unmeasured / (float(held_out.squares.sum()) or 1.0)
    signal = float(own.recovered.sum()) + unmeasured
    return ErrorEstimate(signal, error, low, high, folds, calibration, importance, _obstacle(data))


def rounded_error(variance: float) -> float:
    """The mean square of a normal error of this variance once it is rounded to an integer."""
    if variance > 0.5:
        return variance + 1 / 12
    scale = math.sqrt(2 * variance) or math.ulp(1)
    return sum((2 * step - 1) * math.erfc((step - 0.5) / scale) for step in range(1, 6))


def rounded_bounds(variance: float) -> tuple[float, float]:
    """The least and the most that rounding and clipping make of errors with this mean square.

    Real errors are larger in some samples than in others, which the normal curve does not allow.
    """
    normal = rounded_error(variance)
    return min(normal, variance), max(normal, min(1.4 * variance, variance + 1 / 12))


def amplification(model: Gaussian, projection: Projection, importance: Array | float) -> Array:
    """Squared error in the spectrum per unit of error in a value: (partitions, measurements)."""
    gains = model.gains(projection)
    factors: Array = np.einsum("jkn,jkn,n->jk", gains, gains, importance * np.ones(len(model.mean)))
    return factors


def _coding_error(statistics: Statistics, model: Gaussian, importance: Array | float) -> float:
    if not math.isnan(statistics.coding_error):
        return statistics.coding_error
    if not statistics.distortion.any():
        return 0.0
    factors = sum(
        share.counts @ amplification(model, share.projection, importance)
        for share in statistics.shares()
    )
    return float(factors @ statistics.distortion) / statistics.n_pixels


def _obstacle(data: Statistics) -> str | None:
    """What keeps these matrices from testing a model, given enough pixels to blame them."""
    n_bands = len(data.coverage)
    if data.counts @ data.projection.used.sum(axis=1) < 4 * n_bands:
        return None
    levels = np.linalg.eigvalsh(data.coverage)
    if n_unseen := np.count_nonzero(levels < _UNSEEN * levels.mean()):
        return f"the matrices hardly see {n_unseen} of the {n_bands} spectral directions"
    return None


class _Probes(NamedTuple):
    """How a model expects the pixels of each partition to fare."""

    #: (partitions, K, K): they take residuals to a vector as long as the pixel's estimated error.
    matrices: Array
    #: (partitions,): the expected error where nothing at all was measured.
    unprobed: Array
    #: (partitions,): the part of the expected error that is sensor noise.
    noise: Array
    #: (partitions,): the part of the probes' expected square that is sensor noise.
    probed_noise: Array
    #: (partitions,)
    expected: Array
    #: (partitions, K, K): takes a scatter of residuals to the summed square of the estimates.
    recovery: Array

    @classmethod
    def of(cls, model: Gaussian, projection: Projection, importance: Array | float) -> "_Probes":
        whiteners, cross = model.whitened(projection)
        overlaps = (cross * importance) @ cross.mT
        expected = (model.covariance.diagonal() * importance).sum() - np.einsum("jkk->j", overlaps)
        expected = np.maximum(expected, 0)
        precisions, recovery = whiteners.mT @ whiteners, whiteners.mT @ overlaps @ whiteners
        # Only random directions are fair probes; without any, the learned ones have to do.
        fair = projection.random
        fair = np.where(fair.any(axis=1, keepdims=True), fair, projection.used)
        usual = np.einsum("jkk,jk->j", precisions, fair)
        scale = np.sqrt(expected / np.where(usual > 0, usual, 1))
        matrices = precisions * (fair * scale[:, None])[:, None]
        noise = probed_noise = np.zeros(len(expected))
        if projection.noise is not None:
            noise = (recovery * projection.noise).sum(axis=(1, 2))
            probed_noise = (matrices * (projection.noise @ matrices)).sum(axis=(1, 2))
        return cls(matrices, expected * (usual == 0), noise, probed_noise, expected, recovery)


class _Verdict(NamedTuple):
    """Sums over the pixels of each partition."""

    #: Of the probes.
    squares: Array
    #: The error: sensor noise that the filter lets through, and the rest.
    noise: Array
    missed: Array
    #: The squared deviation of the estimates from the mean.
    recovered: Array

    @classmethod
    def of(
        cls, data: Statistics, model: Gaussian, importance: Array | float, map: Map
    ) -> "_Verdict":
        parts = map(partial(_judge, model=model, importance=importance), data.shares())
        return cls(*np.concatenate(list(parts), axis=1))


def _judge(data: Statistics, model: Gaussian, importance: Array | float) -> Array:
    probes, scatter = _Probes.of(model, data.projection, importance), data.scatter_about(model.mean)
    squares = np.maximum((probes.matrices * (scatter @ probes.matrices)).sum(axis=(1, 2)), 0)
    squares += data.counts * probes.unprobed
    # The noise is known, so only the scene's part of the probes says how wrong the model is.
    scene = np.maximum(probes.expected - probes.probed_noise, 1e-9 * probes.expected + 1e-300)
    missed = (squares - data.counts * probes.probed_noise) * (
        (probes.expected - probes.noise) / scene
    )
    recovered = (probes.recovery * scatter).sum(axis=(1, 2))
    return np.array([squares, data.counts * probes.noise, missed, recovered])


def _cross_validate(
    data: Statistics, n_folds: int, importance: Array | float, map: Map
) -> tuple[_Verdict, list[Gaussian]]:
    """Each partition as judged by a model that was fitted without it, and those models."""
    membership = data.projection.numbers % n_folds
    verdicts, folds = np.zeros((len(_Verdict._fields), len(membership))), []
    for fold in range(n_folds):
        inside = membership == fold
        if inside.all() or not inside.any():
            # With no other partition to learn from, the unfitted start is the witness.
            folds.append(wiener.fit(data, most_rounds=0))
        else:
            folds.append(wiener.fit(data.select(np.flatnonzero(~inside)), map=map))
        if inside.any():
            members = data.select(np.flatnonzero(inside))
            verdicts[:, inside] = _Verdict.of(members, folds[-1], importance, map)
    return _Verdict(*verdicts), folds
