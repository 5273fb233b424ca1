"""Orthonormal matrices: from a design's integers, or spanning a camera's own columns.

A design turns a seed into integer directions, the same on every machine. It takes the seed, the
numbers of some partitions, and the numbers of directions and bands, and gives whole numbers as
float64, shape (partitions, directions, bands). See docs/format/.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array, slices
from cppca.errors import InputError

# Fixed by the format. More bins than this see less than signed sums do.
_MOST_BINS = 16
# Below these shares, what is new in a column is rounding: of its own size for a design's, and of
# its matrix's longest column for a camera's.
_INDEPENDENT, _NEW = 1e-9, 1e-8
# Entries worked on at once, so that temporary arrays stay small beside the result.
_GROUP_ENTRIES = 1 << 18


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


def orthonormalise(columns: Array) -> Array:
    """Gram-Schmidt on the columns of each matrix: QR with the signs that make it unique."""
    orthonormal, triangle = np.linalg.qr(columns)
    diagonal = np.diagonal(triangle, axis1=-2, axis2=-1)
    # Rounding would choose the direction of a dependent column, differently on each machine.
    if not (np.abs(diagonal) > _INDEPENDENT * np.abs(triangle).max(axis=-2)).all():
        raise InputError("The axes are not linearly independent; use others, or another seed.")
    orthonormal *= np.sign(diagonal)[..., None, :]
    return orthonormal


def span(matrices: Array) -> Array:
    """Gram-Schmidt on any columns: one that adds nothing to those before it becomes zero."""
    n_partitions, n_bands, n_measurements = matrices.shape
    result = np.empty(matrices.shape)
    for group in slices(n_partitions, _GROUP_ENTRIES // (n_bands * n_measurements)):
        columns = matrices[group].astype(np.float64)
        least = np.maximum(_NEW * np.linalg.norm(columns, axis=1).max(axis=1), 1e-30)[:, None]
        orthonormal, triangle = np.linalg.qr(columns)
        diagonal = np.diagonal(triangle, axis1=1, axis2=2)
        orthonormal *= np.sign(diagonal)[:, None]
        if (weak := (np.abs(diagonal) <= least).any(axis=1)).any():
            orthonormal[weak] = _skipping_repeats(columns[weak], least[weak])
        result[group] = orthonormal
    return result


def _skipping_repeats(columns: Array, least: Array) -> Array:
    """QR would invent a direction for a repeated column, and take it from the later ones."""
    for index in range(columns.shape[2]):
        earlier, column = columns[..., :index], columns[..., index : index + 1]
        for _ in range(2):  # Twice is enough to stay orthogonal.
            column -= earlier @ (earlier.mT @ column)
        length = np.linalg.norm(column, axis=1)
        column /= np.where(length > least, length, np.inf)[:, None]
    return columns


def unmixing(orthonormal: Array, matrices: Array) -> Array:
    """What takes the values of `matrices` to those of their `span`; repeats are averaged."""
    n_partitions, n_bands, n_measurements = matrices.shape
    result = np.empty((n_partitions, n_measurements, n_measurements))
    for group in slices(n_partitions, _GROUP_ENTRIES // (n_bands * n_measurements)):
        mixing = orthonormal[group].mT @ matrices[group]
        present: Array = np.count_nonzero(mixing, axis=2) > 0
        full, part = present.all(axis=1), result[group]
        part[full] = np.linalg.inv(mixing[full])
        part[~full] = np.linalg.pinv(mixing[~full]) * present[~full, None]
    return result


def sensing_matrices(
    design: str, seed: int, n_partitions: int, n_measurements: int, learned: Array
) -> Array:
    """(partitions, bands, measurements): orthonormal, unless the design's are `whole` numbers.

    Every matrix starts with the `learned` axes, shape (axes, bands), and goes on with its own
    random directions orthogonal to them. Blind sensing has no learned axes.
    """
    sizes = n_partitions, learned.shape[1], n_measurements
    return _latest_matrices(design, seed, sizes, tuple(learned.ravel().tolist()))


@lru_cache(maxsize=1)  # One sensor usually takes many scenes.
def _latest_matrices(design: str, seed: int, shape: tuple[int, ...], axes: tuple[float]) -> Array:
    n_partitions, n_bands, n_measurements = shape
    matrices, learned = np.empty(shape), np.reshape(axes, (-1, n_bands))
    for group in slices(n_partitions, _GROUP_ENTRIES // (n_bands * n_measurements)):
        partitions, n_random = np.arange(n_partitions)[group], n_measurements - len(learned)
        random = DESIGNS[design].directions(seed, partitions, n_random, n_bands)
        shared = np.broadcast_to(learned, (len(partitions), *learned.shape))
        columns = np.concatenate([shared, random], axis=1).mT
        matrices[group] = columns if DESIGNS[design].whole else orthonormalise(columns)
    matrices.flags.writeable = False
    return matrices


def rotate_towards(matrices: Array, n_learned: int, axes: Array) -> Array:
    """Turn each matrix's random directions, within their span, to follow `axes` in order.

    The result measures the same subspace, but its leading measurements now mean about the
    same in every partition, so they form images and the rest is small.
    """
    if not len(axes):
        return matrices
    random = matrices[..., n_learned:]
    n_partitions, _, n_random = random.shape
    spare = np.eye(n_random, n_random - len(axes))
    wanted = [random.mT @ axes.T, np.broadcast_to(spare, (n_partitions, *spare.shape))]
    turned = random @ orthonormalise(np.concatenate(wanted, axis=2))
    return np.concatenate([matrices[..., :n_learned], turned], axis=2)
