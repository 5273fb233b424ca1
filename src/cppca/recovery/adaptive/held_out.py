"""Measurements that are held out of all learning, to check what was learned.

A direction is held out of a whole partition, and chosen by what the partition measures and not
by its number. Otherwise a neighbour behind the same mask would give the answer away.
"""

from dataclasses import dataclass, replace

import numpy as np

from cppca.arrays import Array
from cppca.sensing.designs import uniform
from cppca.sensing.strips import UNSENSED, Strip, multiply

# About one measurement in this many is held out, but from this share of the partitions at least,
# and from enough of them to give this many probes.
_ONE_IN, _LEAST_SHARE, _WANTED = 64, 1 / 5, 600
# Directions are drawn from a pool of this many, so that neighbours seldom share one.
_N_VECTORS = 256
# Standard errors are cluster-robust, with squares of this side as one kind of cluster.
_BLOCK = 8
# A squared miss of this many times the usual one is an outlier's, and gets half the weight.
_OUTLIER = 100
# How many standard errors a benefit must have before any of it is believed.
_SIGNIFICANT = 2.0


@dataclass(frozen=True, eq=False)
class HeldOutProbes:
    #: (partitions, bands): unit vectors, or zero where nothing is held out.
    directions: Array
    #: (probes,): their pixels and partitions, and each spectrum times its direction.
    pixels: Array
    partitions: Array
    values: Array
    #: Ways to number the probes so that those with one number are apt to err together.
    clusters: tuple[Array, ...]

    def misses(self, spectra: Array) -> Array:
        """What (pixels, bands) spectra fail to predict of each probe."""
        predicted = multiply(spectra[self.pixels], self.partitions, self.directions[..., None])
        return np.asarray(self.values - predicted[:, 0])


def hold_out(strip: Strip) -> tuple[Strip, HeldOutProbes]:
    """The strip with a zero column in place of each probe, and the probes."""
    projection = strip.projection
    n_partitions, n_bands, n_measurements = projection.matrices.shape
    # Vectors with no pattern in them, and the same on any machine.
    vectors = uniform(0x5EED, np.zeros(1), _N_VECTORS, n_bands)[0] / 2**16
    # A hash of each subspace: middle digits of a vector's length in it, whatever the axes.
    hashes = np.square(vectors[0] @ projection.matrices).sum(axis=1) * (1e3 / n_bands) % 1
    hashes = np.round(hashes, 6)
    present = np.isin(np.arange(n_partitions), strip.assignment) & projection.random.any(axis=1)
    n_random = projection.random.sum(axis=1).mean()
    wanted = min(_WANTED / max(1, strip.n_sensed), n_random / 4)  # At most a quarter of the values.
    share = np.clip(max(n_random / _ONE_IN, wanted), _LEAST_SHARE, 1)
    varied = len(np.unique(hashes[present])) > 1  # One subspace cannot show what lies outside it.
    held = present & (varied and hashes <= np.quantile(hashes[present], share))
    toward = vectors[(hashes * 1e4).astype(int) % (_N_VECTORS - 1) + 1]
    axes = (toward[:, None] @ projection.matrices)[:, 0] * projection.random * held[:, None]
    axes /= np.maximum(np.linalg.norm(axes, axis=1, keepdims=True), 1e-300)

    # A Householder reflection puts each probe in the place of the column nearest to it.
    pivots = np.eye(n_measurements)[np.abs(axes).argmax(axis=1)] * held[:, None]
    mirrors = axes + pivots * np.sign(axes)
    mirrors /= np.maximum(np.linalg.norm(mirrors, axis=1, keepdims=True), 1e-300)
    turns = np.eye(n_measurements) - 2 * mirrors[:, :, None] * mirrors[:, None]
    turns *= 1 - pivots[:, None]
    noise = pivots[:, None] * np.eye(n_measurements)
    if projection.noise is not None:
        noise += turns.mT @ projection.noise @ turns
    both = np.concatenate([turns, axes[..., None]], axis=2)
    values = multiply(strip.vectors, strip.assignment, both.astype(strip.values.dtype))
    rest = replace(projection, matrices=projection.matrices @ turns, noise=noise)
    images = values[:, :-1].reshape(*strip.assignment.shape, -1)
    kept = replace(strip, values=images, projection=rest)
    directions = (projection.matrices @ axes[..., None])[..., 0]
    assignment = strip.assignment.ravel()
    pixels = np.flatnonzero(held[assignment] & (assignment != UNSENSED))
    probed = values[pixels, -1] + (directions @ projection.offset)[assignment[pixels]]
    rows, columns = (place // _BLOCK for place in np.divmod(pixels, strip.assignment.shape[1]))
    blocks = rows * (columns.max(initial=0) + 1) + columns
    clusters = np.arange(len(pixels)), assignment[pixels], blocks
    return kept, HeldOutProbes(directions, pixels, assignment[pixels], probed, clusters)


def robust_weights(misses: Array) -> Array:
    """Weights that keep a few outliers from deciding what suits the rest."""
    squares = misses**2
    usual = np.minimum(squares, np.quantile(squares, 0.99)).mean()
    return np.asarray(1 / (1 + (squares / (_OUTLIER * usual + 1e-300)) ** 2))


def judge(probes: HeldOutProbes, before: Array, after: Array) -> tuple[float, float]:
    """The share of a correction to trust, and the squared error that this saves.

    Any share up to twice the best one does no harm, and this is at most the best.
    """
    scale = np.abs(before).max() or 1.0
    misses, changes = before / scale, (before - after) / scale
    agreement, size = misses @ changes, changes @ changes
    if not agreement > 0:
        return 0.0, 0.0
    scores = (misses - agreement / size * changes) * changes
    chance = _SIGNIFICANT * max(np.linalg.norm(np.bincount(c, scores)) for c in probes.clusters)
    trust = float(np.clip(agreement / size * (1 - (chance / agreement) ** 2), 0, 1))
    return trust, float(trust * (2 * agreement - trust * size))
