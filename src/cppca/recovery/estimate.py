"""How wrong the Wiener filter is, judged from the measurements alone.

A random measurement probes what the other K − 1 missed: its leave-one-out residual is
(C⁻¹r)ₖ / (C⁻¹)ₖₖ. The error that a model expects is scaled by how much larger those residuals
are than it expects, after declared noise is taken from both.

The error on training pixels is too low, so partitions are cross-validated. Uncertainties are
natural logarithms of a factor on the squared error, so 0.23 is 1 dB, and they add in quadrature.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError
from cppca.recovery.gaussian import Gaussian, Map
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import affordable_rounds, fit_gaussian, misfit
from cppca.sensing.moments import NOTHING, Moments
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import UNSENSED, Projection, Strip, multiply

# Tuned shares of the usual direction's coverage. Under the first a direction counts as unseen,
# and at the second the error is uncertain by a factor of e.
_UNSEEN, _UNEVEN = 0.02, 0.06
# Matrices that favour some directions overstate the error in the others, by the mean coverage
# over the median to this power, give or take the second. Tuned on five real scenes.
_BIAS, _BIAS_UNCERTAINTY = 0.15, 0.25
# The uncertainty with many well-behaved pixels, 0.3 dB, and with next to none, 60 dB.
_LEAST_UNCERTAINTY, _MOST_UNCERTAINTY = 0.07, 14.0
# With too many bands to iterate, the model is a first guess, whose probes can be 2 dB off.
_GUESSED = 0.6
# A stream states its distortions to within this factor, and the errors that it measured to this.
_STATED, _MEASURED = 2**0.25, 2**0.1
# A time limit: from this many pixels a band, and partitions, two folds do as well as four.
_MANY_PIXELS, _MANY_PARTITIONS = 200, 8
# Estimates whose error is under this share of their spread have the true spread, to about 0.2 dB.
_SMALL_ERROR = 0.03
# Tuned so that the interval holds for the models of five scenes, each on the others.
_WRONG_MODEL = 1.5
# Tuned: the share of a coarse stream's probes that is the scene's.
_LEAST_REAL = 0.2
# No mixture of normal errors grows by more than this factor when it is rounded.
_MOST_GROWTH = 1.4
# Errors that are all under ½ vanish. They may have a mean square of about this.
_VANISHING = 1 / 8
# Tuned: the usual and the largest share that clipping takes, if every sample lies at a limit.
_CLIPPED, _MOST_CLIPPED = 0.7, 0.85


class ErrorProbes(NamedTuple):
    """For each partition, the error that a model expects and the residuals that test it."""

    #: (partitions, K, K): they take residuals to a vector as long as the pixel's estimated error.
    matrices: Array
    #: (partitions,): the expected squared error, and the same only where nothing was measured.
    expected: Array
    unprobed: Array
    #: (partitions,): how much of the expected error, and of the probes' square, is sensor noise.
    noise: Array
    probed_noise: Array

    @classmethod
    def of(
        cls, model: Gaussian, projection: Projection, importance: Array | float
    ) -> "ErrorProbes":
        whiteners, cross = model.whitened(projection)
        variances, noise = model.covariance.diagonal(), projection.noise
        expected = np.maximum(((variances - np.square(cross).sum(axis=1)) * importance).sum(1), 0)
        precisions = whiteners.mT @ whiteners
        # Only random directions are fair probes; without any, the learned ones have to do.
        random = projection.random
        fair = np.where(random.any(axis=1, keepdims=True), random, projection.used)
        identity = np.eye(fair.shape[1])
        readings = identity * fair[:, None]
        if noise is not None:
            # Neither the quietest measurements nor the noisiest may drown the others.
            missed = (variances.sum() - np.square(cross).sum(axis=(1, 2))) / len(variances)
            usual = (len(identity) / np.einsum("jkk->j", precisions))[:, None, None]
            capped = usual * np.linalg.solve(noise + usual * identity, noise)
            readings = (capped + missed[:, None, None] * identity) @ readings
        matrices = precisions @ readings
        squares = (readings * matrices).sum(axis=(1, 2))
        matrices *= np.sqrt(expected / np.where(squares > 0, squares, 1))[:, None, None]
        passed = probed = np.zeros(len(expected))
        if noise is not None:
            gains = whiteners.mT @ cross
            passed = (gains * importance * (noise @ gains)).sum(axis=(1, 2))
            probed = (matrices * (noise @ matrices)).sum(axis=(1, 2))
        return cls(matrices, expected, expected * (squares == 0), passed, probed)


class PartitionErrors(NamedTuple):
    """Sums over the pixels of each partition."""

    #: The probes' squares.
    squares: Array
    #: The squared error: sensor noise that the filter lets through, and the rest.
    noise: Array
    missed: Array

    @classmethod
    def of(
        cls, data: Statistics, model: Gaussian, importance: Array | float, map: Map
    ) -> "PartitionErrors":
        parts = map(partial(_judge, model=model, importance=importance), data.shares)
        return cls(*np.concatenate(list(parts), axis=1))


def _judge(data: Statistics, model: Gaussian, importance: Array | float) -> Array:
    probes = ErrorProbes.of(model, data.projection, importance)
    scatter = data.scatter_about(model.mean)
    squares = np.maximum((probes.matrices * (scatter @ probes.matrices)).sum(axis=(1, 2)), 0)
    squares += data.counts * probes.unprobed
    # The noise is known, so only the scene's part of the probes says how wrong the model is.
    scene = np.maximum(probes.expected - probes.probed_noise, 1e-9 * probes.expected + 1e-300)
    wrongness = (squares - data.counts * probes.probed_noise) / scene
    missed = wrongness * (probes.expected - probes.noise)
    return np.array([squares, data.counts * probes.noise, missed])


def probe_bias(data: Statistics, *, seeded: bool) -> tuple[float, float, str | None]:
    """As logs, how far the probes read high and its uncertainty; and any reason to refuse.

    Unless the matrices are `seeded`, their directions may be far from random.
    """
    projection, n_bands = data.projection, len(data.coverage)
    n_used = data.counts @ projection.used.sum(axis=1) / data.n_pixels
    n_random = data.counts @ projection.random.sum(axis=1) / data.n_pixels
    # The best-covered directions are the learned ones, which every pixel sees.
    levels = np.linalg.eigvalsh(data.coverage)
    others = levels[: max(1, n_bands - round(n_used - n_random))]
    others = others / max(float(np.quantile(others, 0.75)), 1e-6 * levels[-1], 1e-300)
    skew = math.log(max(1.0, float(others.mean() / max(np.median(others), _UNSEEN))))
    uneven = (_UNEVEN / max(others[0], _UNSEEN)) ** 1.5
    uncertainty = math.hypot(uneven, 1 / max(1, n_random), _BIAS_UNCERTAINTY * skew)
    obstacle = None
    # With very few pixels, it is not seeded matrices that are at fault.
    if others[0] < _UNSEEN and (not seeded or n_used * data.n_pixels >= 4 * n_bands):
        count = np.count_nonzero(others < _UNSEEN)
        obstacle = f"the matrices hardly see {count} of the {n_bands} spectral directions"
    elif not seeded and n_used < min(1.5, n_bands):
        obstacle = "each pixel is measured in one direction, with no other to check it by"
    return _BIAS * skew * seeded, uncertainty, obstacle


@dataclass(frozen=True, eq=False)
class ErrorEstimate:
    """The squared error of one model's reconstruction, summed over its pixels."""

    #: (bands,): whether each band varies, and what its squared error counts for.
    varying: Array
    importance: Array | float
    n_samples: int
    #: Of the spectra's mean and of any fill, in the cube's units. Their spread is signal too.
    means: Moments = NOTHING
    #: The summed squared deviation of the true spectra from their mean, or NaN if it is unknown.
    signal: float = 0.0
    #: The best guess, and the ends of its interval.
    low: float = 0.0
    error: float = 0.0
    high: float = 0.0
    #: The model of fold f was fitted without the partitions j with j mod folds = f.
    folds: Sequence[Gaussian] = ()
    #: What takes the probes' summed squares to `error`.
    calibration: float = 1.0
    #: Why these figures cannot be trusted, if they cannot.
    obstacle: str | None = None
    #: Whether they are of samples that are rounded to the cube's type already.
    rounded: bool = False

    def check(self) -> None:
        if self.obstacle:
            raise InputError(
                f"The error cannot be estimated, since {self.obstacle}. Use more varied matrices "
                "or more shots, or compare the decoded cube with a known one."
            )


def estimate_error(
    statistics: Statistics, model: Gaussian, sensor: Sensor, *, fitted: bool, slack: float, map: Map
) -> ErrorEstimate:
    """Judge `model`, which was `fitted` to `statistics` or else to other pixels.

    The error that coding or mending added may be off by a further factor of `slack`.
    """
    n_bands, n_pixels, importance = sensor.n_bands, statistics.n_pixels, sensor.importance
    varying = statistics.varying
    made = partial(ErrorEstimate, varying, importance, n_pixels * varying.sum())

    def means(mean: Array) -> Moments:
        return statistics.fill + Moments(n_pixels, sensor.unweighted(mean), np.zeros(n_bands))

    def signal_of(scene: Moments | Gaussian) -> float:
        return n_pixels * float(np.sum(scene.covariance.diagonal() * importance))

    if not n_pixels:
        return made(means(model.mean))
    statistics = statistics.occupied()
    data, coding = statistics.unquantised(), _coding_error(statistics, model, importance)
    if data.projection.invertible:
        own = model if fitted else fit_gaussian(data)
        signal, final = signal_of(own), not math.isnan(statistics.coding_error)
        # What coding removed from the signal is known only roughly.
        slack *= (_MEASURED if final else _STATED) * (1 + min(coding / (signal or 1), 1))
        return made(means(own.mean), signal, coding / slack, coding, coding * slack, rounded=final)

    trained = PartitionErrors.of(data, model, importance, map)
    held_out, folds = trained, [model]
    if fitted:
        plenty = n_pixels > _MANY_PIXELS * n_bands and len(data.counts) >= _MANY_PARTITIONS
        held_out, folds = _cross_validate(data, 2 if plenty else 4, importance, map)
    # A median, so that an odd pixel, which only held-out errors reveal, still counts in full.
    present = (trained.squares > 0) & (held_out.squares > 0)
    ratios = held_out.squares[present] / trained.squares[present]
    gap = math.log(max(1.0, float(np.median(ratios)))) if present.any() else 0.0
    bias, bias_uncertainty, obstacle = probe_bias(data, seeded=sensor.custom is None)
    # The folds' models had fewer pixels than `model`, which explains this share of the gap.
    correction = math.exp(-gap / (2 * len(folds) - 1))
    noise, missed = float(trained.noise.sum()), float(held_out.missed.sum())
    unmeasured = noise + correction * max(0.0, missed) / math.exp(bias)
    # The relative standard error of the sum over the partitions.
    spread = float(np.linalg.norm(held_out.missed - data.counts * missed / n_pixels))
    chance = min(correction * spread / unmeasured, 2) if unmeasured else 0.0
    # Half of a small gap, and all of a wide one, where either end may be the truth. So the
    # interval held for tiny crops, few partitions and cameras' masks on seven scenes.
    margin = gap * (1 - math.exp(-gap) / 2)
    if not fitted:  # The misses of a wrong model lie far from the random directions' average.
        bias_uncertainty *= 1 + _WRONG_MODEL * math.log(max(1.0, misfit(data, model)))
    least = _GUESSED if fitted and not affordable_rounds(data) else _LEAST_UNCERTAINTY
    uncertainty = math.hypot(least, margin, 2 * chance, bias_uncertainty)
    # The probes take quantisation for scene too, so up to this much of what they show is not there.
    phantom = statistics.distortion.sum() * (n_bands / sensor.n_measurements - 1)
    real = max(0.0, unmeasured - float(phantom * np.mean(importance)))
    factor, slack = math.exp(min(uncertainty, _MOST_UNCERTAINTY)), slack * _STATED
    low, high = coding / slack + real / factor, coding * slack + unmeasured * factor
    unmeasured = max(real, _LEAST_REAL * unmeasured)
    calibration = unmeasured / (float(held_out.squares.sum()) or 1.0)
    # The estimates show the signal, unless a given model errs much: then it takes the scene's fit.
    scene: Moments | Gaussian = data.filtered(model.filter(data.projection, map))
    signal = signal_of(scene) + (unmeasured if fitted else 0)
    if not fitted and unmeasured >= _SMALL_ERROR * signal:
        scene = fit_gaussian(data, map=map) if data.well_posed else scene
        signal = signal_of(scene) if data.well_posed else math.nan
    errors = low, coding + unmeasured, high
    return made(means(scene.mean), signal, *errors, folds, calibration, obstacle)


def amplification(model: Gaussian, projection: Projection, importance: Array | float) -> Array:
    """Squared error in the spectrum per unit of error in a value: (partitions, measurements)."""
    gains = model.filter(projection).gains
    return np.asarray(np.vecdot(gains * importance, gains))


def _coding_error(statistics: Statistics, model: Gaussian, importance: Array | float) -> float:
    if not math.isnan(statistics.coding_error):
        return statistics.coding_error
    if not statistics.distortion.any():
        return 0.0
    factors = statistics.counts @ amplification(model, statistics.projection, importance)
    return float(factors @ statistics.distortion) / statistics.n_pixels


def _cross_validate(
    data: Statistics, n_folds: int, importance: Array | float, map: Map
) -> tuple[PartitionErrors, list[Gaussian]]:
    """Each partition as judged by a model that was fitted without it, and those models."""
    membership = data.projection.numbers % n_folds
    errors, folds = np.zeros((len(PartitionErrors._fields), len(membership))), []
    for fold in range(n_folds):
        inside = membership == fold
        if inside.all() or not inside.any():
            # With no other partition to learn from, the first guess has to do.
            folds.append(fit_gaussian(data, most_rounds=0))
        else:
            folds.append(fit_gaussian(data.select(np.flatnonzero(~inside)), map=map))
        if inside.any():
            members = data.select(np.flatnonzero(inside))
            errors[:, inside] = PartitionErrors.of(members, folds[-1], importance, map)
    return PartitionErrors(*errors), folds


class ErrorMapper(NamedTuple):
    """Gives each pixel's error, by probes of a model that was fitted without its partition."""

    #: (partitions, K, probes) and (partitions, probes): values to a vector as long as the error.
    matrices: Array
    offsets: Array
    #: (partitions,): the squared error where nothing was measured.
    unprobed: Array
    #: (partitions, K): squared error in the spectrum per unit of squared error in a value.
    factors: Array

    @classmethod
    def of(cls, estimate: ErrorEstimate, model: Gaussian, projection: Projection) -> "ErrorMapper":
        estimate.check()
        n_partitions, _, n_measurements = projection.matrices.shape
        n_probes = n_measurements if estimate.folds else 0
        shape = n_partitions, n_measurements, n_probes
        factors = amplification(model, projection, estimate.importance)
        made = cls(np.zeros(shape), np.zeros(shape[::2]), np.zeros(n_partitions), factors)
        for fold, held_out in enumerate(estimate.folds):
            if (own := np.flatnonzero(projection.numbers % len(estimate.folds) == fold)).size:
                part = projection.select(own)
                probes = ErrorProbes.of(held_out, part, estimate.importance)
                made.matrices[own] = matrices = probes.matrices * estimate.calibration**0.5
                made.offsets[own] = -(part.values_of(held_out.mean)[:, None] @ matrices)[:, 0]
                made.unprobed[own] = probes.unprobed * estimate.calibration
        return made

    def squares(self, strip: Strip) -> Array:
        """The estimated squared error of each pixel, summed over bands."""
        assignment, fixed = strip.assignment.ravel(), self.unprobed
        if strip.distortion is not None:
            fixed = fixed + np.vecdot(self.matrices, self.matrices) @ strip.distortion
            if strip.coding_errors is None:
                fixed += self.factors @ strip.distortion
        errors = fixed[assignment]
        if self.offsets.size:
            leading = self.matrices[:, : strip.values.shape[2]]
            residuals = multiply(strip.vectors, assignment, leading, self.offsets)
            errors += np.vecdot(residuals, residuals)
        if strip.coding_errors is not None:
            errors += strip.coding_errors.ravel()
        return np.where(assignment == UNSENSED, np.nan, errors)


def rounded_errors(
    likely: float, least: float, most: float, n_samples: float, extremity: float
) -> tuple[float, float, float]:
    """A summed squared error and its bounds, once the samples are rounded and clipped.

    `extremity` is the samples' variance as a share of the largest that their mean and type allow.
    """
    # Real errors have long tails, so they are taken to round as Laplace's distribution does.
    rate = math.sqrt(2 * n_samples / likely) if likely > 0 else math.inf
    likely = n_samples * math.exp(-rate / 2) * (1 + math.exp(-rate)) / math.expm1(-rate) ** 2
    least, piled = max(0.0, least - _VANISHING * n_samples), min(1.0, extremity) ** 2
    most = min(_MOST_GROWTH * most, most + n_samples / 12)
    return likely * (1 - _CLIPPED * piled), least * (1 - _MOST_CLIPPED * piled), most
