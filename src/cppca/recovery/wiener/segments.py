"""Cut a flight line where its scene changes, and give each part a Gaussian of its own."""

import math
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from cppca.recovery.gaussian import Gaussian, Map
from cppca.recovery.statistics import Statistics, pool
from cppca.recovery.wiener.fit import can_guess_directly, fit_gaussian
from cppca.sensing.moments import Moments, eigenpairs

# Pixels a band: the fewest for which a covariance of their own can pay, and a time limit, from
# which a promising cut always pays and is not checked.
_SEGMENT_PIXELS, _PLENTY_OF_PIXELS = 10, 600
# Tuned: the gain in log-likelihood, per pixel and leading score, that makes a cut worth more fits.
_PROMISING = 0.15
# A time limit: a change of scene shows in this many principal scores.
_LEADING_SCORES = 12


class Part(NamedTuple):
    """A run of blocks and their model."""

    blocks: slice
    statistics: Statistics
    model: Gaussian


def fit_parts(blocks: Iterable[Statistics], *, map: Map = map) -> list[Part]:
    """Model consecutive blocks of rows, as one part or as several if that lowers the error."""
    statistics = pool(blocks := list(blocks))
    data, n_bands = statistics.occupied().unquantised(), len(statistics.varying)
    if statistics.n_pixels < _PLENTY_OF_PIXELS * n_bands or statistics.projection.invertible:
        whole = Part(slice(None), statistics, fit_gaussian(data, map=map))
        parts = _split(blocks, whole.model, map)
        return parts if parts and sum(_error(part) for part in parts) < _error(whole) else [whole]
    # A rough model is enough to place the cuts.
    rough = fit_gaussian(data, most_rounds=0 if can_guess_directly(data) else 1, map=map)
    parts = _split(blocks, rough, map)
    return parts or [Part(slice(None), statistics, fit_gaussian(data, start=rough, map=map))]


def _split(blocks: list[Statistics], model: Gaussian, map: Map) -> list[Part]:
    """The parts between the cuts that look promising, or none. This uses up `blocks`."""
    _, n_bands, n_measurements = blocks[0].projection.matrices.shape
    fewest = _SEGMENT_PIXELS * n_bands
    counts = np.cumsum([block.n_pixels for block in blocks])
    if n_measurements == n_bands or np.minimum(counts, counts[-1] - counts).max() < fewest:
        return []
    variances, axes = eigenpairs(model.covariance, min(_LEADING_SCORES, -(-n_measurements // 2)))
    axes = axes.T / np.sqrt(variances)
    scorer = cache(lambda projection: model.filter(projection, map).scores(axes, model.mean))
    cuts = _cuts([block.filtered(scorer(block.projection)) for block in blocks], fewest)
    runs = list(starmap(slice, pairwise([0, *cuts, None]))) if cuts else []
    pooled = list(map(pool, (blocks[run] for run in runs)))
    blocks.clear()  # They take more memory than the fits do.

    def fit(run: slice, statistics: Statistics) -> Part:
        start = None if can_guess_directly(statistics.occupied()) else model
        return Part(run, statistics, fit_gaussian(statistics, start=start))

    return list(map(lambda pair: fit(*pair), zip(runs, pooled, strict=True)))


def _cuts(scores: list[Moments], fewest: int) -> list[int]:
    """Binary segmentation, by the Gaussian likelihood of each block's leading scores."""

    def cost(run: Moments) -> float:
        return run.count * math.log(np.linalg.det(run.covariance + 1e-3 * np.eye(len(run.mean))))

    (*above, whole), below = accumulate(scores), list(accumulate(scores[:0:-1]))[::-1]
    sides = enumerate(zip(above, below, strict=True), start=1)
    costs = {cut: cost(a) + cost(b) for cut, (a, b) in sides if min(a.count, b.count) >= fewest}
    worthwhile = 2 * _PROMISING * whole.count * len(whole.mean)
    if not costs or cost(whole) - min(costs.values()) < worthwhile:
        return []
    cut = min(costs, key=costs.__getitem__)
    return [*_cuts(scores[:cut], fewest), cut, *(cut + c for c in _cuts(scores[cut:], fewest))]


def _error(part: Part) -> float:
    """The squared error that a part's model expects, plus what fitting so few pixels costs."""
    statistics = part.statistics
    _, n_bands, n_measurements = statistics.projection.matrices.shape
    variances = part.model.residual_variances
    expected = sum(s.counts @ variances(s.projection).sum(axis=1) for s in statistics.shares)
    return float(expected * (1 + n_bands**2 / (statistics.n_pixels * n_measurements)))
