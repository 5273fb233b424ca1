"""Seeded orthonormal matrices, defined from integers so that every machine gets the same."""

from functools import lru_cache

import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError

MAX_SEED = (1 << 64) - 1
MAX_MATRIX_ENTRIES = 1 << 25
_INDEPENDENT = 1e-9


def random_integers(seed: int, n_partitions: int, n_directions: int, n_bands: int) -> Array:
    """Odd integers from −65535 to 65535, shape (partitions, directions, bands).

    Each run of four bands is one SplitMix64 output. An entry depends on its position and the
    seed alone, so a smaller matrix is a corner of a larger one.
    """
    partition, direction, run = (
        np.arange(size, dtype=np.uint64) for size in (n_partitions, n_directions, -(-n_bands // 4))
    )
    word = (partition[:, None, None] << 32) + (direction[:, None] << 16) + (run + 1)
    word *= np.uint64(0x9E3779B97F4A7C15)
    word += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word ^= word >> shift
        word *= np.uint64(factor)
    word ^= word >> 31
    fields = word.astype("<u8", copy=False).view("<i2")[..., :n_bands]
    integers: Array = 2.0 * fields + 1.0
    return integers


def orthonormalise(columns: Array) -> Array:
    """Gram-Schmidt on the columns of each matrix: QR with the signs that make it unique."""
    orthonormal, triangle = np.linalg.qr(columns)
    diagonal = np.diagonal(triangle, axis1=-2, axis2=-1)
    # Rounding would choose the direction of a dependent column, differently on each machine.
    if not (np.abs(diagonal) > _INDEPENDENT * np.abs(triangle).max(axis=-2)).all():
        raise InputError("The axes are not linearly independent; use others, or another seed.")
    unique: Array = orthonormal * np.sign(diagonal)[..., None, :]
    return unique


def sensing_matrices(seed: int, n_partitions: int, n_measurements: int, learned: Array) -> Array:
    """Orthonormal matrices, shape (partitions, bands, measurements).

    Every matrix starts with the `learned` axes, shape (axes, bands), and goes on with its own
    random directions orthogonal to them. Blind sensing has no learned axes.
    """
    if not len(learned):
        return _blind_matrices(seed, n_partitions, n_measurements, learned.shape[1])
    n_learned, n_bands = learned.shape
    random = random_integers(seed, n_partitions, n_measurements - n_learned, n_bands)
    shared = np.broadcast_to(learned, (n_partitions, n_learned, n_bands))
    return orthonormalise(np.concatenate([shared, random], axis=1).mT)


@lru_cache(maxsize=1)
def _blind_matrices(seed: int, n_partitions: int, n_measurements: int, n_bands: int) -> Array:
    """Kept, since one sensor usually takes many scenes."""
    matrices = orthonormalise(random_integers(seed, n_partitions, n_measurements, n_bands).mT)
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
