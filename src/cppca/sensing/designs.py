"""The rules that turn a seed into integer directions, the same on every machine.

Each takes a seed, the numbers of some partitions, and the numbers of directions and bands, and
gives whole numbers as float64, shape (partitions, directions, bands). See docs/format/.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError

MAX_SEED = (1 << 64) - 1
# Fixed by the format. More bins than this see less than signed sums do.
_MOST_BINS = 16


def uniform(seed: int, partitions: Array, n_directions: int, n_bands: int) -> Array:
    """Independent odd integers from −65535 to 65535.

    Each run of four bands is one SplitMix64 output. An entry depends on its position and the
    seed alone, so a smaller matrix is a corner of a larger one.
    """
    direction, run = (np.arange(size, dtype=np.uint64) for size in (n_directions, -(-n_bands // 4)))
    word = (partitions.astype(np.uint64)[:, None, None] << 32) + (direction[:, None] << 16) + run
    word += np.uint64(1)
    word *= np.uint64(0x9E3779B97F4A7C15)
    word += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word ^= word >> shift
        word *= np.uint64(factor)
    word ^= word >> 31
    fields = word.astype("<u8", copy=False).view("<i2")[..., :n_bands]
    return np.asarray(2.0 * fields + 1.0)


def smooth(seed: int, partitions: Array, n_directions: int, n_bands: int) -> Array:
    """An AR(1) process along the bands, correlated over a third of them, plus white noise."""
    draws = uniform(seed, partitions, 2 * n_directions, n_bands)
    length = n_bands // 3 + 1
    walk = np.moveaxis(draws[:, ::2], 2, 0).astype(np.int64, order="C")
    walk[0] *= math.isqrt(length // 2 + 1)
    for before, step in itertools.pairwise(walk):
        step += before - before // length
    return np.asarray(np.moveaxis(walk, 0, 2) + math.isqrt(length // 20 + 1) * draws[:, 1::2])


def sums(seed: int, partitions: Array, n_directions: int, n_bands: int) -> Array:
    """Bins of nearby bands, and signed sums of scattered ones: three additions a band at most.

    Each bin's first band is in no signed sum, and each signed sum's first band is in no earlier
    one. Those bands alone form a triangular matrix, so the rank is always full.
    """
    draws = uniform(seed, partitions, 4, n_bands).astype(np.int64)
    starts, jitters, keys, hops = draws.swapaxes(0, 1)
    n_bins = max(1, min(_MOST_BINS, 7 * n_directions // 10))
    n_signed, ranks = n_directions - n_bins, np.arange(n_bands)
    rows = np.arange(len(partitions))[:, None]
    directions = np.zeros((len(partitions), n_directions, n_bands))
    # In these units a bin is 2¹⁷ N wide, and a band strays by up to half of that either way.
    places = (ranks + starts[:, :1]) % n_bands * n_bins * 2**17 + jitters * n_bands
    order, bins = np.argsort(places, kind="stable"), ranks * n_bins // n_bands
    directions[rows, bins, order] = 1
    if not n_signed:
        return directions
    others = order[:, np.diff(bins, prepend=-1) == 0]
    others = np.take_along_axis(others, np.argsort(keys[rows, others] >> 3, kind="stable"), axis=1)
    turn, first = np.divmod(ranks[: n_bands - n_bins], n_signed)
    choices = np.where(turn == 0, n_signed - 1 - first, n_signed - 1)
    second = (first + 1 + (hops[rows, others] >> 1) % np.maximum(choices, 1)) % n_signed
    signs = keys[rows, others]
    directions[rows, n_bins + first, others] = (signs & 2) - 1
    directions[rows, n_bins + second, others] += ((signs >> 1 & 2) - 1) * (choices > 0)
    return directions


class Design(NamedTuple):
    directions: Callable[[int, Array, int, int], Array]
    #: Whether a sensor applies the integers as they are, and not after Gram-Schmidt.
    whole: bool = False


#: A design's position here is its code in a stream.
DESIGNS: Mapping[str, Design] = {
    "uniform": Design(uniform),
    "smooth": Design(smooth),
    "sums": Design(sums, whole=True),
}


def check_design(name: object) -> Design:
    if not isinstance(name, str) or name not in DESIGNS:
        raise InputError(f"design is {name!r}; give one of {', '.join(map(repr, DESIGNS))}.")
    return DESIGNS[name]
