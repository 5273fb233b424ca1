"""How wrong the Wiener filter is, judged from the measurements alone.

A model flatters the pixels it was fitted to, so each partition is also judged by a model that
never saw it.
"""

import math
from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError
from cppca.recovery.algebra import shares
from cppca.recovery.estimate.probes import PartitionErrors, probe_bias
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import fit_gaussian, sample_moments
from cppca.sensing.strips import Projection

# What remains unknown with many well-behaved pixels, as a log of the error: 0.3 dB. And with
# next to none: 30 dB.
_LEAST_DOUBT, _MOST_DOUBT = 0.07, 7.0
# A stream states its distortions to within this factor, and the errors that it measured to this.
_STATED, _MEASURED = 2**0.25, 2**0.1
# A fit seldom hides more than this factor of its error. Held-out errors that are higher still
# come from fits that had too few partitions left.
_MOST_FLATTERY = 2.0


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
    map: Map = map,
) -> ErrorEstimate:
    """Judge `model`, which was `fitted` to `statistics` or else to other pixels.

    Unless the matrices are `seeded`, their directions may be far from random.
    """
    n_bands, n_pixels = len(model.mean), statistics.n_pixels
    if not n_pixels:
        return ErrorEstimate(0.0, 0.0, 0.0, 0.0, [], 1.0, importance)
    statistics = statistics.occupied()
    data, projection = statistics.unquantised(), statistics.projection
    if projection.invertible:
        coding = _coding_error(statistics, model, importance)
        spread = Gaussian(*sample_moments(data)) if not fitted else model
        signal = n_pixels * float((spread.covariance.diagonal() * importance).sum())
        final = not math.isnan(statistics.coding_error)
        # What coding removed from the signal is known only roughly.
        slack = (_MEASURED if final else _STATED) * (1 + min(coding / (signal or 1), 1))
        bounds = coding / slack, coding * slack
        return ErrorEstimate(signal, coding, *bounds, [], 1.0, importance, rounded=final)

    own = PartitionErrors.of(data, model, importance, map)
    held_out, folds = own, [model]
    if fitted:
        n_folds = 2 if n_pixels > 200 * n_bands and len(data.counts) >= 8 else 4
        held_out, folds = _cross_validate(data, n_folds, importance, map)
    # The truth lies between the two. The typical partition sets the gap, so that an odd
    # pixel, which only held-out errors reveal, counts in full.
    present = (own.squares > 0) & (held_out.squares > 0)
    ratios = own.squares[present] / held_out.squares[present]
    share = min(1.0, float(np.median(ratios))) if present.any() else 1.0
    gap = 1 - share
    kept = min(1 - gap / (2 * len(folds) - 1), _MOST_FLATTERY * share)
    noise, missed = float(own.noise.sum()), float(held_out.missed.sum())
    bias, unfair, obstacle = probe_bias(data, seeded=seeded)
    unmeasured = noise + kept * max(0.0, missed) / math.exp(bias)
    surprises = held_out.missed - data.counts * missed / n_pixels
    chance = kept * float(np.linalg.norm(surprises)) / unmeasured if unmeasured else 0.0
    doubt = math.hypot(_LEAST_DOUBT, gap / 2, 2 * min(chance, 2), unfair)
    doubts = math.hypot(doubt, gap * math.log(kept / share)), 0, math.hypot(doubt, math.log(kept))
    coding = _coding_error(statistics, model, importance)
    low, error, high = (
        coding * _STATED**side + unmeasured * math.exp(side * min(doubts[side + 1], _MOST_DOUBT))
        for side in (-1, 0, 1)
    )
    calibration = unmeasured / (float(held_out.squares.sum()) or 1.0)
    signal = float(own.recovered.sum()) + unmeasured
    return ErrorEstimate(signal, error, low, high, folds, calibration, importance, obstacle)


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
    verdicts, folds = np.zeros((len(PartitionErrors._fields), len(membership))), []
    for fold in range(n_folds):
        inside = membership == fold
        if inside.all() or not inside.any():
            # With no other partition to learn from, the unfitted start is the witness.
            folds.append(fit_gaussian(data, most_rounds=0))
        else:
            folds.append(fit_gaussian(data.select(np.flatnonzero(~inside)), map=map))
        if inside.any():
            members = data.select(np.flatnonzero(inside))
            verdicts[:, inside] = PartitionErrors.of(members, folds[-1], importance, map)
    return PartitionErrors(*verdicts), folds
