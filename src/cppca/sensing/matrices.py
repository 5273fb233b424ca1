"""Orthonormal matrices: from a design's integers, or spanning a camera's own columns."""

from functools import lru_cache

import numpy as np

from cppca.arrays import Array, slices
from cppca.errors import InputError
from cppca.sensing.designs import DESIGNS

#: Of all the matrices of a seeded sensor: 256 MB.
MAX_MATRIX_ENTRIES = 1 << 25
# Below these shares, what is new in a column is rounding: of its own size for a design's, and of
# its matrix's longest column for a camera's.
_INDEPENDENT, _NEW = 1e-9, 1e-8
# Entries worked on at once, so that temporary arrays stay small beside the result.
_GROUP_ENTRIES = 1 << 18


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
    """Orthonormal matrices, shape (partitions, bands, measurements).

    Every matrix starts with the `learned` axes, shape (axes, bands), and goes on with its own
    random directions orthogonal to them. Blind sensing has no learned axes.
    """
    if len(learned):
        return _build(design, seed, n_partitions, n_measurements, learned)
    return _blind(design, seed, n_partitions, n_measurements, learned.shape[1])


def _build(design: str, seed: int, n_partitions: int, n_measurements: int, learned: Array) -> Array:
    n_learned, n_bands = learned.shape
    matrices = np.empty((n_partitions, n_bands, n_measurements))
    for group in slices(n_partitions, _GROUP_ENTRIES // (n_bands * n_measurements)):
        partitions = np.arange(n_partitions)[group]
        random = DESIGNS[design].directions(seed, partitions, n_measurements - n_learned, n_bands)
        shared = np.broadcast_to(learned, (len(partitions), n_learned, n_bands))
        matrices[group] = orthonormalise(np.concatenate([shared, random], axis=1).mT)
    return matrices


@lru_cache(maxsize=1)
def _blind(design: str, seed: int, n_partitions: int, n_measurements: int, n_bands: int) -> Array:
    """Cached, since one sensor usually takes many scenes."""
    matrices = _build(design, seed, n_partitions, n_measurements, np.zeros((0, n_bands)))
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
