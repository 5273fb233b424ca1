"""How wrong the Wiener filter is, judged from the measurements alone.

The error on training pixels is too low, so partitions are cross-validated. Uncertainties are
natural logarithms of a factor on the squared error, so 0.23 is 1 dB, and they add in quadrature.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError
from cppca.recovery.algebra import shares
from cppca.recovery.estimate.leave_one_out import ErrorProbes, PartitionErrors, probe_bias
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import fit_gaussian, misfit
from cppca.recovery.wiener.start import affordable_rounds
from cppca.sensing.partitions import UNSENSED, multiply
from cppca.sensing.strips import Projection, Strip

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


@dataclass(frozen=True, eq=False)
class ErrorEstimate:
    """The squared error of one model's reconstruction, summed over its pixels."""

    #: The true spectra's mean, and their summed squared deviation from it; NaN if that is unknown.
    mean: Array
    signal: float
    #: The best guess, and the ends of its interval.
    error: float
    low: float
    high: float
    #: The model of fold f was fitted without the partitions j with j mod folds = f.
    folds: list[Gaussian]
    #: What takes the probes' summed squares to `error`.
    calibration: float
    #: (bands,): what each band's squared error counts for.
    importance: Array | float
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
    statistics: Statistics,
    model: Gaussian,
    importance: Array | float,
    *,
    fitted: bool = True,
    seeded: bool = True,
    slack: float = 1.0,
    map: Map = map,
) -> ErrorEstimate:
    """Judge `model`, which was `fitted` to `statistics` or else to other pixels.

    Unless the matrices are `seeded`, their directions may be far from random. The error that
    coding or mending added may be off by a further factor of `slack`.
    """
    n_bands, n_pixels = len(model.mean), statistics.n_pixels
    if not n_pixels:
        return ErrorEstimate(model.mean, 0.0, 0.0, 0.0, 0.0, [], 1.0, importance)
    statistics = statistics.occupied()
    data, projection = statistics.unquantised(), statistics.projection
    if projection.invertible:
        coding = _coding_error(statistics, model, importance)
        own = model if fitted else fit_gaussian(data)
        signal = n_pixels * float((own.covariance.diagonal() * importance).sum())
        final = not math.isnan(statistics.coding_error)
        # What coding removed from the signal is known only roughly.
        slack *= (_MEASURED if final else _STATED) * (1 + min(coding / (signal or 1), 1))
        bounds = coding / slack, coding * slack
        return ErrorEstimate(own.mean, signal, coding, *bounds, [], 1.0, importance, rounded=final)

    trained = PartitionErrors.of(data, model, importance, map)
    held_out, folds = trained, [model]
    if fitted:
        plenty = n_pixels > _MANY_PIXELS * n_bands and len(data.counts) >= _MANY_PARTITIONS
        held_out, folds = _cross_validate(data, 2 if plenty else 4, importance, map)
    # A median, so that an odd pixel, which only held-out errors reveal, still counts in full.
    present = (trained.squares > 0) & (held_out.squares > 0)
    ratios = held_out.squares[present] / trained.squares[present]
    gap = math.log(max(1.0, float(np.median(ratios)))) if present.any() else 0.0
    bias, bias_uncertainty, obstacle = probe_bias(data, seeded=seeded)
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
    coding = _coding_error(statistics, model, importance)
    # The probes take quantisation for scene too, so up to this much of what they show is not there.
    _, _, n_measurements = projection.matrices.shape
    phantom = (n_bands / n_measurements - 1) * statistics.distortion.sum() * np.mean(importance)
    real = max(0.0, 1 - float(phantom) / (unmeasured or 1))
    shares_of = {-1: real, 0: max(real, _LEAST_REAL), 1: 1.0}
    low, error, high = (
        coding * (slack * _STATED) ** side
        + share * unmeasured * math.exp(side * min(uncertainty, _MOST_UNCERTAINTY))
        for side, share in shares_of.items()
    )
    unmeasured *= shares_of[0]
    calibration = unmeasured / (float(held_out.squares.sum()) or 1.0)
    mean, signal = model.mean, float(trained.recovered.sum()) + unmeasured
    if not fitted:
        mean, signal = _scene_signal(data, model, importance, unmeasured, map)
    return ErrorEstimate(mean, signal, error, low, high, folds, calibration, importance, obstacle)


def _scene_signal(
    data: Statistics, model: Gaussian, importance: Array | float, error: float, map: Map
) -> tuple[Array, float]:
    """The mean and signal of a scene that `model` was not fitted to, and may be wrong about.

    The estimates show them if their `error` is small. Otherwise it takes the scene's own fit.
    """
    gains, offsets = model.filter(data.projection)
    means = (data.means[:, None] @ gains)[:, 0] + offsets
    mean = data.counts @ means / data.n_pixels
    squares = (gains * (data.scatter @ gains)).sum(axis=(0, 1)) + data.counts @ (means - mean) ** 2
    if error < _SMALL_ERROR * (signal := float(np.sum(squares * importance))):
        return mean, signal
    if not data.well_posed:
        return mean, math.nan
    own = fit_gaussian(data, map=map)
    return own.mean, data.n_pixels * float(np.sum(own.covariance.diagonal() * importance))


def amplification(model: Gaussian, projection: Projection, importance: Array | float) -> Array:
    """Squared error in the spectrum per unit of error in a value: (partitions, measurements)."""
    weights = importance * np.ones(len(model.mean))
    gains = (model.gains(projection.select(share)) for share in shares(projection.matrices))
    return np.concatenate([np.einsum("jkn,jkn,n->jk", part, part, weights) for part in gains])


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
        made = cls(
            np.zeros((n_partitions, n_measurements, n_probes)),
            np.zeros((n_partitions, n_probes)),
            np.zeros(n_partitions),
            amplification(model, projection, estimate.importance),
        )
        for share in shares(projection.matrices):
            for fold, held_out in enumerate(estimate.folds):
                members = projection.numbers[share] % len(estimate.folds) == fold
                if (chosen := share.start + np.flatnonzero(members)).size:
                    part = projection.select(chosen)
                    probes = ErrorProbes.of(held_out, part, estimate.importance)
                    matrices = made.matrices[chosen] = probes.matrices * estimate.calibration**0.5
                    centres = part.values_of(held_out.mean)
                    made.offsets[chosen] = -(centres[:, None] @ matrices)[:, 0]
                    made.unprobed[chosen] = probes.unprobed * estimate.calibration
        return made

    def squares(self, strip: Strip) -> Array:
        """The estimated squared error of each pixel, summed over bands."""
        assignment, fixed = strip.assignment.ravel(), self.unprobed
        if strip.distortion is not None:
            fixed = fixed + np.einsum(
                "jkp,jkp,k->j", self.matrices, self.matrices, strip.distortion
            )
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
