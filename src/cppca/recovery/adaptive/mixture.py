"""A mixture of materials, since what a prediction misses differs between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.posterior import Posterior, ResidualWhitening
from cppca.recovery.adaptive.tile import GroupedTile

# Limits on time and memory: the classes, and the entries of all their matrices.
_MOST_CLASSES, _MOST_ENTRIES = 8, 1 << 24
# A class needs about this many pixels for a covariance of its own to pay.
_CLASS_PIXELS = 300
# Classes are split by this many principal scores; a few tell materials apart.
_LEADING_SCORES = 6
# Further steps of EM once there are as many classes as there may be, while the probes gain.
_POLISHES = 4


@dataclass(frozen=True, eq=False)
class Mixture:
    classes: Sequence[Posterior]
    #: (classes,): the share of the pixels that each has.
    shares: Array
    #: For each class: how far each pixel belongs to it, and its whitened residuals there.
    memberships: Sequence[Tensor]
    innovations: Sequence[Tensor]

    @classmethod
    def of(
        cls, tile: GroupedTile, residuals: Tensor, classes: Sequence[Posterior], shares: Array
    ) -> "Mixture":
        whitenings = [member.whitening for member in classes]
        return cls(classes, shares, *weigh(tile, residuals, whitenings, shares)[:2])

    def along(self, tile: GroupedTile, directions: Array) -> Tensor:
        """(groups, width, 1): the estimate of (u − prediction) @ directions[partition]."""
        members = zip(self.classes, self.memberships, self.innovations, strict=True)
        return sum(share * each.along(tile, values, directions) for each, share, values in members)


def weigh(
    tile: GroupedTile, residuals: Tensor, whitenings: Sequence[ResidualWhitening], shares: Array
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Each class's memberships and innovations, and the log-likelihood of them all."""
    xp = tile.device.xp
    innovations = [whitening.innovations(tile, residuals) for whitening in whitenings]
    members = zip(whitenings, innovations, np.log(shares).tolist(), strict=True)
    evidence = xp.stack([each.log_likelihood(tile, values) + log for each, values, log in members])
    best = xp.max(evidence, axis=0)
    odds = tile.device.odds(evidence - best)
    total = xp.sum(odds, axis=0)
    return list(xp.unstack(odds / total)), innovations, best + xp.log(total)


def finer(tile: GroupedTile, residuals: Tensor, mixture: Mixture) -> Iterator[Mixture]:
    """Mixtures with twice the classes each time, and then better fits of the last."""
    instrument, device, weights = tile.instrument, tile.device, tile.weights
    whole, scores = mixture.classes[0].component, _leading_scores(tile)
    entries = np.prod(instrument.rows.shape[:2]) * (instrument.n_bands + instrument.n_measurements)
    most = min(_MOST_CLASSES, tile.n_pixels // _CLASS_PIXELS, _MOST_ENTRIES // entries)
    n_splits = int(np.log2(max(1, most)))
    for step in range(n_splits + _POLISHES if n_splits else 0):
        members = list(zip(mixture.classes, mixture.memberships, strict=True))
        if step < n_splits:
            members = [
                (member, membership * device.put(half[..., None]))
                for member, membership in members
                for half in _halves(scores, device.fetch(membership * weights)[..., 0])
            ]
        classes = [each.refitted(tile, residuals, own * weights, whole) for each, own in members]
        counts = np.array([float(device.xp.sum(share * weights)) + 1 for _, share in members])
        yield (mixture := Mixture.of(tile, residuals, classes, counts / counts.sum()))


def _leading_scores(tile: GroupedTile) -> Array:
    """Principal scores, half whitened so that brightness does not decide everything."""
    instrument = tile.instrument
    variances, axes = np.linalg.eigh(instrument.root.T @ instrument.root)
    readout = (axes * np.abs(variances / variances[-1]) ** 0.25)[:, -_LEADING_SCORES:]
    return tile.device.fetch(tile.values @ tile.own(instrument.times(instrument.rows, readout)))


def _halves(scores: Array, weights: Array) -> tuple[Array, Array]:
    """The two sides of a cut through the mean, across the principal axis."""
    points, shares = scores.reshape(weights.size, -1), weights.ravel() + 1e-30
    points = points - shares @ points / shares.sum()
    first = points @ np.linalg.eigh((points.T * shares) @ points)[1][:, -1] > 0
    return first.reshape(weights.shape), ~first.reshape(weights.shape)
