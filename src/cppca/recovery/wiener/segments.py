"""Cut a flight line where its scene changes, and give each part a Gaussian of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np

from cppca.arrays import Array
from cppca.recovery.algebra import shares
from cppca.recovery.gaussian import Gaussian, Map, Model
from cppca.recovery.statistics import Statistics, pool
from cppca.recovery.wiener.fit import can_guess_directly, fit_gaussian
from cppca.sensing.moments import eigenpairs
from cppca.sensing.strips import Projection

# Pixels a band: the fewest for which a covariance of their own can pay, and a time limit, from
# which a promising cut always pays and is not checked.
_SEGMENT_PIXELS, _PLENTY_OF_PIXELS = 10, 600
# Tuned: the gain in log-likelihood, per pixel and leading score, that makes a cut worth more fits.
_PROMISING = 0.15
# A time limit: a change of scene shows in this many principal scores.
_LEADING_SCORES = 12

AnyModel = TypeVar("AnyModel", bound=Model, covariant=True)


@dataclass(frozen=True, eq=False)
class Part(Generic[AnyModel]):
    """A run of blocks and their model."""

    n_blocks: int
    statistics: Statistics
    model: AnyModel


def fit_parts(blocks: Sequence[Statistics], *, map: Map = map) -> list[Part[Gaussian]]:
    """Model consecutive blocks of rows, as one part or as several if that lowers the error."""
    statistics = pool(blocks)
    n_bands = statistics.projection.matrices.shape[1]
    if statistics.n_pixels < _PLENTY_OF_PIXELS * n_bands or statistics.projection.invertible:
        whole = Part(len(blocks), statistics, fit_gaussian(statistics, map=map))
        parts = _split(blocks, whole.model, map)
        return parts if parts and sum(_error(part) for part in parts) < _error(whole) else [whole]
    # A rough model is enough to place the cuts.
    n_rounds = 0 if can_guess_directly(statistics.occupied()) else 1
    rough = fit_gaussian(statistics, most_rounds=n_rounds, map=map)
    parts = _split(blocks, rough, map)
    return parts or [Part(len(blocks), statistics, fit_gaussian(statistics, start=rough, map=map))]


def _split(blocks: Sequence[Statistics], model: Gaussian, map: Map) -> list[Part[Gaussian]]:
    """The parts between the cuts that look promising, or none if no cut does."""
    _, n_bands, n_measurements = blocks[0].projection.matrices.shape
    fewest = _SEGMENT_PIXELS * n_bands
    counts = np.cumsum([block.n_pixels for block in blocks])
    if n_measurements == n_bands or np.minimum(counts, counts[-1] - counts).max() < fewest:
        return []
    variances, axes = eigenpairs(model.covariance, min(_LEADING_SCORES, -(-n_measurements // 2)))
    readout = axes.T / np.sqrt(variances)
    gains: dict[Projection, Array] = {}
    for basis in {block.projection for block in blocks}:
        parts = (model.gains(basis.select(share)) @ readout for share in shares(basis.matrices))
        gains[basis] = np.concatenate(list(parts))
    moments = np.array([_moments(block, model, gains[block.projection]) for block in blocks])
    if not (cuts := _cuts(moments, fewest)):
        return []

    def fit(run: Sequence[Statistics]) -> Part[Gaussian]:
        statistics = pool(run)
        start = None if can_guess_directly(statistics.occupied()) else model
        return Part(len(run), statistics, fit_gaussian(statistics, start=start))

    return list(map(fit, [blocks[start:stop] for start, stop in pairwise([0, *cuts, len(blocks)])]))


def _cuts(moments: Array, fewest: int) -> list[int]:
    """Binary segmentation, by the Gaussian likelihood of the leading scores."""

    def cost(total: Array) -> float:
        count = total[-1, -1]
        return float(count * np.linalg.slogdet(total / count + 1e-3 * np.eye(len(total)))[1])

    sums = np.cumsum(moments, axis=0)
    counts, everything = sums[:, -1, -1], sums[-1]
    places = np.flatnonzero(np.minimum(counts, counts[-1] - counts) >= fewest)
    costs = [cost(sums[place]) + cost(everything - sums[place]) for place in places]
    worthwhile = 2 * _PROMISING * counts[-1] * (len(everything) - 1)
    if not costs or cost(everything) - min(costs) < worthwhile:
        return []
    cut = int(places[np.argmin(costs)]) + 1
    return [*_cuts(moments[:cut], fewest), cut, *(cut + c for c in _cuts(moments[cut:], fewest))]


def _moments(block: Statistics, model: Gaussian, gains: Array) -> Array:
    """Summed outer products of (scores, 1) over a block."""
    leading = gains[:, : block.means.shape[1]]
    means = np.pad((block.gaps(model.mean)[:, None] @ gains)[:, 0], ((0, 0), (0, 1)))
    means[:, -1] = 1
    moments: Array = (means.T * block.counts) @ means
    moments[:-1, :-1] += (leading.mT @ block.scatter @ leading).sum(axis=0)
    return moments


def _error(part: Part[Gaussian]) -> float:
    """The squared error that a part's model expects, plus what fitting so few pixels costs."""
    statistics = part.statistics
    _, n_bands, n_measurements = statistics.projection.matrices.shape
    variances = part.model.residual_variances
    expected = sum(s.counts @ variances(s.projection).sum(axis=1) for s in statistics.shares())
    return float(expected * (1 + n_bands**2 / (statistics.n_pixels * n_measurements)))
