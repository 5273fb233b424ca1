"""Values that are missing, saturated or unusually noisy, estimated from their pixel's others.

With Λ the precision of a partition's values, r their residuals, and D the extra variance of the
doubtful ones A, those have the covariance U = (Λ_AA + D⁻¹)⁻¹ and move by −U (Λr)_A. A filter that
knows nothing of D then gives just what one that knew it would.
"""

import math
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array, slices
from cppca.sensing.partitions import multiply

# Clipping piles values up: at least this many at the top, and this many times the next value's.
_FEWEST_CLIPPED, _PILED = 3, 2
# Past this many deviations a normal tail is taken for exponential, before it underflows.
_FAR_TAIL = 20.0
# A limit on memory.
_BATCH_VALUES = 1 << 20


class Completed(NamedTuple):
    #: (pixels, K)
    values: Array
    #: (partitions, K, K): the sum of U.
    uncertainty: Array
    #: (pixels,): the squared error that U adds to the spectrum.
    errors: Array


def find_saturated(values: Array, assignment: Array) -> Array:
    """Which of (pixels, K) values were clipped. Each shot may have a top of its own.

    Copies of one pixel tie without any clipping, so they count once.
    """
    tops, saturated = np.fmax.reduce(values, axis=0), np.zeros(values.shape, bool)
    reached = values == tops
    for top in np.unique(tops[~np.isnan(tops)]):
        shots = np.flatnonzero(tops == top)
        if (count := np.count_nonzero(at_top := reached[:, shots])) < _FEWEST_CLIPPED:
            continue
        pixels, own = at_top.any(axis=1), values[:, shots]
        rows = np.column_stack([assignment[pixels], np.nan_to_num(values[pixels])])
        n_next = np.count_nonzero(own == own.max(where=own < top, initial=-np.inf))
        if len(np.unique(rows, axis=0)) >= _FEWEST_CLIPPED and count > _PILED * n_next > 0:
            saturated[:, shots] = at_top
    return saturated


def complete(
    values: Array,
    assignment: Array,
    excess: Array,
    saturated: Array,
    centres: Array,
    precisions: Array,
    costs: Array,
) -> Completed:
    """The conditional means of (pixels, K) values, each with an `excess` of variance.

    That is infinite for a missing or `saturated` value. Each partition has the mean of its
    values, their precision, and the `costs` C that make an error e in them eᵀCe in the spectrum.
    """
    n_measurements, doubtful = centres.shape[1], excess > 0
    known = np.where(np.isnan(values), centres[assignment], values)
    pulls = multiply(known - centres[assignment], assignment, precisions)
    made = Completed(known, np.zeros(precisions.shape), np.zeros(len(values)))
    counts = doubtful.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for pixels in (alike[batch] for batch in slices(len(alike), _BATCH_VALUES // count**2)):
            shots = np.nonzero(doubtful[pixels])[1].reshape(-1, count)
            own = pixels[:, None], shots
            rows = assignment[pixels, None].astype(np.intp) * n_measurements + shots
            entries = rows[..., None] * n_measurements + shots[:, None]
            covariances = np.linalg.inv(
                precisions.take(entries) + np.eye(count) / excess[own][:, None]
            )
            means = known[own] - (covariances @ pulls[own][..., None])[..., 0]
            _truncate(means, covariances, np.where(saturated[own], values[own], np.nan))
            made.values[own] = means
            made.errors[pixels] = (covariances * costs.take(entries)).sum(axis=(1, 2))
            np.add.at(made.uncertainty.ravel(), entries.ravel(), covariances.ravel())
    return made


def _truncate(means: Array, covariances: Array, limits: Array) -> None:
    """Condition Gaussians on their lower limits, one at a time: assumed density filtering."""
    for shot in np.flatnonzero(~np.isnan(limits).all(axis=0)):
        own = np.flatnonzero(~np.isnan(limits[:, shot]))
        spread = np.sqrt(covariances[own, shot, shot])
        gap = (limits[own, shot] - means[own, shot]) / spread
        near = np.clip(gap, -_FAR_TAIL, _FAR_TAIL)
        tail = np.vectorize(math.erfc)(near / math.sqrt(2)) * math.sqrt(math.pi / 2)
        hazard = np.exp(-(near**2) / 2) / tail
        slopes = covariances[own, shot] / spread[:, None]
        means[own] += slopes * (hazard + np.maximum(gap - near, 0))[:, None]
        covariances[own] -= (
            (hazard * (hazard - near))[:, None, None] * slopes[:, None] * slopes[..., None]
        )
