"""Cut a flight line where its scene changes, and give each part a Gaussian of its own."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Generic, TypeVar

import numpy as np

from cppca.arrays import Array
from cppca.decoders import wiener
from cppca.decoders.gaussian import Gaussian
from cppca.decoders.model import Map, Model
from cppca.decoders.statistics import Statistics

# A part needs this many pixels a band before a covariance of its own can pay.
_FEWEST_PIXELS = 10
# Gain in log-likelihood, per pixel and leading score, that makes a cut worth two more fits.
_PROMISING = 0.15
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
    return _split(blocks, _fit(blocks, map), map)


def share_left_by_parts(blocks: Sequence[Statistics], model: Gaussian, *, map: Map = map) -> float:
    """The share of `model`'s error on these blocks that is left once `fit_parts` has cut them."""
    whole = Part(len(blocks), reduce(operator.add, blocks), model)
    parts = _split(blocks, whole, map)
    return sum(_error(part) for part in parts) / _error(whole) if len(parts) > 1 else 1.0


def _fit(blocks: Sequence[Statistics], map: Map, start: Gaussian | None = None) -> Part[Gaussian]:
    statistics = reduce(operator.add, blocks)
    return Part(len(blocks), statistics, wiener.fit(statistics, start=start, map=map))


def _split(blocks: Sequence[Statistics], whole: Part[Gaussian], map: Map) -> list[Part[Gaussian]]:
    cut = _promising_cut(blocks, whole.model)
    if not cut:
        return [whole]
    sides = (blocks[:cut], blocks[cut:])
    parts = [part for side in sides for part in _split(side, _fit(side, map, whole.model), map)]
    return parts if sum(_error(part) for part in parts) < _error(whole) else [whole]


def _promising_cut(blocks: Sequence[Statistics], model: Gaussian) -> int:
    """Where the leading scores change most, or 0 if they hardly do."""
    _, n_bands, n_measurements = blocks[0].projection.matrices.shape
    counts = np.cumsum([block.n_pixels for block in blocks])
    cuts = np.flatnonzero(np.minimum(counts, counts[-1] - counts) >= _FEWEST_PIXELS * n_bands)
    if not cuts.size or n_measurements == n_bands:
        return 0
    n_scores = min(_LEADING_SCORES, -(-n_measurements // 2))
    variances, axes = np.linalg.eigh(model.covariance)
    readout = axes[:, -n_scores:] / np.sqrt(variances[-n_scores:])
    gains = {frame: model.gains(frame) @ readout for frame in {b.projection for b in blocks}}
    moments = list(accumulate(_moments(b, model, gains[b.projection]) for b in blocks))

    def volume(total: Array, count: int) -> float:
        return count * float(np.linalg.slogdet(total / count + 1e-3 * np.eye(n_scores + 1))[1])

    everything, n_pixels = moments[-1], counts[-1]
    costs = [
        volume(moments[cut], counts[cut])
        + volume(everything - moments[cut], n_pixels - counts[cut])
        for cut in cuts
    ]
    gain = (volume(everything, n_pixels) - min(costs)) / (2 * n_pixels * n_scores)
    return int(cuts[np.argmin(costs)]) + 1 if gain > _PROMISING else 0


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
    expected = statistics.counts @ part.model.residual_variances(statistics.projection).sum(axis=1)
    return float(expected * (1 + n_bands**2 / (statistics.n_pixels * n_measurements)))
