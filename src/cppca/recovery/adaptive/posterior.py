"""Distributions of what a prediction of each pixel misses, and mixtures of them by material."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.tile import GroupedTile, Instrument
from cppca.recovery.algebra import invert, whiten
from cppca.recovery.wiener.fit import RIDGE, scaling_step
from cppca.sensing.moments import smooth_kernel

# The weight, in pixels, of the prior that a mean is zero. These constants are tuned on the
# benchmarks' scenes, where changing one of the others by a factor of 2.5 costs under 0.1 dB.
_MEAN_PIXELS = 20
# The weight, in pixels per measurement, with which a class shrinks to its parent's covariance.
_PARENT_PIXELS = 1.5
# Degrees of freedom of the t distribution, per measurement.
_FREEDOM = 3
# With this many pixels a band, a covariance goes halfway to its `_structured` form.
_STRUCTURE_PIXELS = 150
# An axis is strong from this many times the variance of the noise.
_STRONG = 12
# Correlations outside the strong axes fade over this share of the bands.
_TAPER = 0.08
# Limits on time and memory: the classes, and the entries of all their matrices.
_MOST_CLASSES, _MOST_ENTRIES = 8, 1 << 24
# A class needs about this many pixels for a covariance of its own to pay.
_CLASS_PIXELS = 300
# Classes are split by this many principal scores; a few tell materials apart.
_LEADING_SCORES = 6
# Further steps of EM once there are as many classes as there may be, while the probes gain.
_POLISHES = 4


class StudentT(NamedTuple):
    """A Gaussian with covariance root @ rootᵀ whose scale varies by pixel: a Student's t."""

    mean: Array
    #: Lower triangular.
    root: Array
    #: Of the pixels, if it is one class of several.
    share: float = 1.0


class Mixture:
    """Classes, as an instrument measures them. Tensors are (classes, partitions, ·, ·)."""

    def __init__(self, classes: Sequence[StudentT], instrument: Instrument) -> None:
        self.classes, self.instrument, device = classes, instrument, instrument.device

        def whitened(each: StudentT) -> tuple[Tensor, Tensor]:
            doubles = device.double(rows := instrument.times(instrument.rows, each.root))
            whiteners = device.working(device.whiten(doubles @ doubles.mT + instrument.noise))
            return whiteners @ rows, whiteners

        #: By class, (partitions, measurements, bands): how innovations measure root⁻¹ (u − mean).
        self.rows, whiteners = zip(*instrument.map(whitened, classes), strict=True)
        #: Residuals less the `centres`, times these, are *innovations*, which have unit covariance.
        self.whiteners = device.xp.stack(whiteners)
        self.means = np.array([each.mean for each in classes])
        self.centres = device.put(self.means[:, None, None]) @ instrument.rows.mT
        shares = device.put(np.reshape([each.share for each in classes], (-1, 1, 1, 1)))
        self.log_weights = device.log_det(self.whiteners) + device.xp.log(shares)

    def gains(self, readout: Array) -> list[Tensor]:
        """By class, (partitions, measurements, outputs): innovations to (u − mean) @ readout."""
        members = zip(self.rows, self.classes, strict=True)
        return [self.instrument.times(rows, each.root.T @ readout) for rows, each in members]


class Posterior:
    """What a mixture makes of a tile's residuals. Tensors are (classes, groups, width, ·)."""

    def __init__(self, mixture: Mixture, tile: GroupedTile, residuals: Tensor) -> None:
        self.mixture, self.tile, xp = mixture, tile, tile.device.xp
        whiteners = tile.own(mixture.whiteners)
        self.innovations = residuals @ whiteners.mT
        self.innovations -= tile.own(mixture.centres) @ whiteners.mT
        squares, count = tile.device.squares(self.innovations), tile.instrument.n_measurements
        if tile.distortion is not None:
            squares += xp.sum((whiteners @ tile.distortion_root()) ** 2, axis=(2, 3), keepdims=True)
        #: Each pixel's variance, relative to its class's.
        self.scales = (_FREEDOM + squares / count) / (_FREEDOM + 1)
        evidence = tile.own(mixture.log_weights) - (_FREEDOM + 1) * count / 2 * xp.log(self.scales)
        best = xp.max(evidence, axis=0)
        odds = tile.device.odds(evidence - best)
        total = xp.sum(odds, axis=0)
        #: How far each pixel belongs to each class; and its log-likelihood under all of them.
        self.memberships, self.evidence = odds / total, best + xp.log(total)

    def along(self, directions: Array) -> Tensor:
        """(groups, width, 1): the estimate of u @ directions[partition]."""
        tile, mixture, xp = self.tile, self.mixture, self.tile.device.xp
        estimates = self.innovations @ tile.own(xp.stack(mixture.gains(directions[..., None])))
        estimates += tile.own(tile.device.put((mixture.means @ directions.T)[..., None, None]))
        return xp.sum(estimates * self.memberships, axis=0)

    def coverage(self, index: int, weights: Tensor) -> Array:
        """G of the Wiener fit: the share of each whitened direction that a pixel measures."""
        tile, xp = self.tile, self.tile.device.xp
        rows = tile.own(self.mixture.rows[index]) * xp.sqrt(xp.sum(weights, axis=1, keepdims=True))
        rows = xp.reshape(rows, (-1, tile.instrument.n_bands))
        return tile.device.fetch(rows.mT @ rows) / max(1.0, float(xp.sum(weights)))

    def refitted(self, index: int, weights: Tensor, parent: StudentT | None = None) -> StudentT:
        """A class after one step of the Wiener fit, shrunk towards the shape of any `parent`."""
        instrument, old = self.tile.instrument, self.mixture.classes[index]
        count = max(1.0, float(instrument.xp.sum(weights)))
        expected, identity = self.coverage(index, weights), np.eye(instrument.n_bands)
        observed, gradient = (total / count for total in self._sums(index, weights))
        whitener, prior = invert(old.root.copy()), _MEAN_PIXELS / count
        shift = np.linalg.solve(expected + prior * identity, gradient - prior * whitener @ old.mean)
        target, shrinkage = identity, 0.0
        if parent is not None:
            shape = whitener @ parent.root
            target = shape @ shape.T * (instrument.n_bands / np.sum(shape**2))
            # The less is left unmeasured, the less a class can gain and the more chance costs.
            unmeasured = 1 - (instrument.n_measurements - 1) / instrument.n_bands
            weight = _PARENT_PIXELS * instrument.n_measurements / np.sqrt(instrument.random_share)
            shrinkage = weight / (unmeasured * count)
        gap = observed - expected + shrinkage * (target - identity)
        factor, _ = scaling_step(expected + (RIDGE + shrinkage) * identity, gap, 0.0, boost=1)
        root = instrument.root @ old.root @ factor
        share = 1 / (1 + count * instrument.random_share / (_STRUCTURE_PIXELS * len(root)))
        root = instrument.whitener @ np.linalg.cholesky(_structured(root @ root.T, share))
        return StudentT(old.mean + old.root @ shift, root, count / self.tile.n_pixels)

    def _sums(self, index: int, weights: Tensor) -> tuple[Array, Array]:
        """H of the Wiener fit and the mean's gradient, summed over the pixels."""
        tile, xp, fetch = self.tile, self.tile.device.xp, self.tile.device.fetch
        innovations, weights = self.innovations[index, ...], weights / self.scales[index, ...]
        scatter, rows = (innovations * weights).mT @ innovations, tile.own(self.mixture.rows[index])
        if tile.distortion is not None:
            lost = tile.own(self.mixture.whiteners[index, ...]) @ tile.distortion_root()
            scatter += xp.sum(weights, axis=1, keepdims=True) * (lost @ lost.mT)
        flat = xp.reshape(rows, (-1, tile.instrument.n_bands))
        observed = fetch(xp.reshape(scatter @ rows, flat.shape).mT @ flat)
        return observed, fetch(xp.reshape(weights.mT @ innovations, (1, -1)) @ flat)[0]


def _structured(covariance: Array, share: float) -> Array:
    """Shrunk by this share to a factor model: strong axes, and noise that nearby bands share.

    Weak axes and far-off correlations are mostly chance, and there are very many of them.
    """
    n_bands, identity = len(covariance), np.eye(len(covariance))
    covariance = covariance + 1e-11 * np.diag(np.diagonal(covariance))
    noise = 1 / np.linalg.norm(whiten(covariance), axis=0)
    strong = _STRONG * np.outer(noise, noise)
    # With r = 1 / (1 + v), an axis of variance v keeps the smoothstep r² (3 − 2r) of it as weak.
    whitener = whiten(covariance / strong + identity)
    r = whitener.T @ whitener
    weak = (r - r @ r) @ (3 * identity - 2 * r) * strong
    return np.asarray(covariance - share * weak * (1 - smooth_kernel(n_bands, _TAPER * n_bands)))


def finer(posterior: Posterior, residuals: Tensor) -> Iterator[Posterior]:
    """From one class: twice the classes each time, and then better fits of the last."""
    tile, classes, (whole,) = posterior.tile, posterior.mixture.classes, posterior.mixture.classes
    instrument, device, scores = tile.instrument, tile.device, _leading_scores(tile)
    entries = np.prod(instrument.rows.shape[:2]) * (instrument.n_bands + instrument.n_measurements)
    most = min(_MOST_CLASSES, tile.n_pixels // _CLASS_PIXELS, _MOST_ENTRIES // entries)
    n_splits = int(np.log2(max(1, most)))

    def successors(index: int) -> list[StudentT]:
        weights = posterior.memberships[index, ...] * tile.weights
        parts = _halves(scores, weights, device) if len(classes) < 2**n_splits else [weights]
        return [posterior.refitted(index, part, whole) for part in parts]

    for _ in range(n_splits + _POLISHES if n_splits else 0):
        classes = list(chain(*instrument.map(successors, range(len(classes)))))
        yield (posterior := Posterior(Mixture(classes, instrument), tile, residuals))


def _leading_scores(tile: GroupedTile) -> Array:
    """Principal scores, half whitened so that brightness does not decide everything."""
    instrument = tile.instrument
    variances, axes = np.linalg.eigh(instrument.root.T @ instrument.root)
    readout = (axes * np.abs(variances / variances[-1]) ** 0.25)[:, -_LEADING_SCORES:]
    return tile.device.fetch(tile.values @ tile.own(instrument.times(instrument.rows, readout)))


def _halves(scores: Array, weights: Tensor, device: Device) -> list[Tensor]:
    """The weights on each side of a cut through the mean, across the principal axis."""
    shares = device.fetch(weights).ravel() + 1e-30
    points = scores.reshape(len(shares), -1)
    points = points - shares @ points / shares.sum()
    first = points @ np.linalg.eigh((points.T * shares) @ points)[1][:, -1] > 0
    return [weights * device.put(side.reshape(weights.shape)) for side in (first, ~first)]
