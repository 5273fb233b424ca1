"""The format page's basis, in plain NumPy. It shares no code with the package."""

import numpy as np

from .coded import Bytes
from .planes import read_planes


def gram_schmidt(vectors):
    """Of the rows, as columns."""
    done = np.zeros((0, np.shape(vectors)[1]))
    for vector in vectors:
        for _ in range(2):
            vector = vector - done.T @ (done @ vector)
        done = np.vstack([done, vector / np.linalg.norm(vector)])
    return done.T


def read_basis(source, sensors, n_learned, invertible):
    """The offset, and each partition's F, given the (partitions, N, K) matrices P."""
    n_partitions, n, k = np.shape(sensors)
    source = Bytes(source.take(source.varint()))
    (base,) = source.unpack("d")
    planes = read_planes(source, 1, n, 1 + min(k, 320))[0][:, 0]
    offset, axes = base + planes[0], planes[1:][planes[1:].any(axis=1)]
    if invertible:
        numbers, q = source.series(n), gram_schmidt(axes)
        pivots = np.cumsum(np.array(numbers[: len(axes)], int) + 1) - 1
        others = [band for band in range(n) if band not in pivots]
        ranks = dict(zip(others, np.cumsum(numbers[len(axes) :]), strict=True))
        u, s, vt = np.linalg.svd(q[pivots])
        c = q @ vt.T @ np.diag(1 / (1 + s)) @ vt
        c[pivots] = u @ vt
        rest = [np.eye(n)[band] - c @ q[band] for band in sorted(others, key=lambda b: -ranks[b])]
        return offset, np.array([np.column_stack([q, *rest])] * n_partitions)
    matrices = []
    for p in sensors:
        r = p[:, n_learned:]
        turn = gram_schmidt(np.vstack([axes @ r, np.eye(k - n_learned)])[: k - n_learned])
        matrices.append(np.hstack([p[:, :n_learned], r @ turn]))
    return offset, np.array(matrices)
