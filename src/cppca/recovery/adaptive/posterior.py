"""Distributions of what a prediction of each pixel misses, and mixtures of them by material."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.tile import GroupedTile, Instrument
from cppca.recovery.algebra import whiten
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
# An axis is strong from this many times the median variance.
_STRONG = 10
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


@dataclass(frozen=True, eq=False)
class StudentT:
    """A Gaussian with covariance root @ rootᵀ whose scale varies by pixel: a Student's t."""

    mean: Array
    root: Array


class ResidualWhitening:
    """What gives the residuals of a component unit covariance, in each partition."""

    def __init__(self, component: StudentT, instrument: Instrument, rows: Tensor) -> None:
        device, rows = instrument.device, instrument.device.double(rows)
        #: (partitions, measurements, measurements)
        self.matrices = device.working(device.whiten(rows @ rows.mT + instrument.noise))
        self._log_determinants = device.log_determinants(self.matrices)
        self._centres = device.put(component.mean[None]) @ instrument.rows.mT

    def innovations(self, tile: GroupedTile, residuals: Tensor) -> Tensor:
        """Whitened deviations of the residuals from what the mean would give."""
        return (residuals - tile.own(self._centres)) @ tile.own(self.matrices).mT

    def scales(self, tile: GroupedTile, innovations: Tensor) -> Tensor:
        """(groups, width, 1): each pixel's variance, relative to the component's."""
        return scales(tile, innovations, tile.own(self.matrices))

    def log_likelihood(self, tile: GroupedTile, innovations: Tensor) -> Tensor:
        return tile.own(self._log_determinants) + log_density(tile, self.scales(tile, innovations))


def scales(tile: GroupedTile, innovations: Tensor, whiteners: Tensor | None = None) -> Tensor:
    """Each pixel's variance, given its innovations and what made them from its values."""
    squares = tile.device.squares(innovations)
    if tile.distortion is not None:
        lost = tile.distortion_root() if whiteners is None else whiteners @ tile.distortion_root()
        squares += tile.device.xp.sum(lost * lost, axis=(1, 2), keepdims=True)
    return (_FREEDOM + squares / tile.instrument.n_measurements) / (_FREEDOM + 1)


def log_density(tile: GroupedTile, scales: Tensor) -> Tensor:
    """Of innovations with these scales, up to a constant."""
    return -(_FREEDOM + 1) * tile.instrument.n_measurements / 2 * tile.device.xp.log(scales)


class Posterior:
    """A component, as an instrument measures it."""

    def __init__(self, component: StudentT, instrument: Instrument) -> None:
        self.component, self.instrument = component, instrument
        rows = instrument.times(instrument.rows, component.root)
        self.whitening = ResidualWhitening(component, instrument, rows)
        #: (partitions, measurements, bands): how innovations measure root⁻¹ (u − mean).
        self.rows = self.whitening.matrices @ rows

    def gains(self, readout: Array) -> Tensor:
        """(partitions, measurements, outputs): innovations to (u − mean) @ readout."""
        return self.instrument.times(self.rows, self.component.root.T @ readout)

    def along(self, tile: GroupedTile, innovations: Tensor, directions: Array) -> Tensor:
        """(groups, width, 1): the estimate of u @ directions[partition]."""
        gains = self.rows @ tile.device.put((directions @ self.component.root)[..., None])
        offsets = tile.device.put((directions @ self.component.mean)[:, None, None])
        return innovations @ tile.own(gains) + tile.own(offsets)

    def coverage(self, tile: GroupedTile, weights: Tensor) -> Array:
        """G of the Wiener fit: the share of each whitened direction that a pixel measures."""
        xp = self.instrument.xp
        rows = tile.own(self.rows) * xp.sqrt(xp.sum(weights, axis=1, keepdims=True))
        rows = xp.reshape(rows, (-1, self.instrument.n_bands))
        return tile.device.fetch(rows.mT @ rows) / max(1.0, float(xp.sum(weights)))

    def refitted(
        self, tile: GroupedTile, residuals: Tensor, weights: Tensor, parent: StudentT | None = None
    ) -> "Posterior":
        """One step of the Wiener fit, shrunk towards the shape of `parent` if there is one."""
        instrument, old = self.instrument, self.component
        count = max(1.0, float(instrument.xp.sum(weights)))
        expected, identity = self.coverage(tile, weights), np.eye(instrument.n_bands)
        observed, gradient = (total / count for total in self._sums(tile, residuals, weights))
        whitener, prior = np.linalg.inv(old.root), _MEAN_PIXELS / count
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
        return Posterior(StudentT(old.mean + old.root @ shift, root), instrument)

    def _sums(self, tile: GroupedTile, residuals: Tensor, weights: Tensor) -> tuple[Array, Array]:
        """H of the Wiener fit and the mean's gradient, summed over the pixels."""
        xp, fetch, rows = self.instrument.xp, tile.device.fetch, tile.own(self.rows)
        innovations = self.whitening.innovations(tile, residuals)
        weights = weights / self.whitening.scales(tile, innovations)
        scatter = (innovations * weights).mT @ innovations
        if tile.distortion is not None:
            lost = tile.own(self.whitening.matrices) @ tile.distortion_root()
            scatter += xp.sum(weights, axis=1, keepdims=True) * (lost @ lost.mT)
        flat = xp.reshape(rows, (-1, self.instrument.n_bands))
        observed = fetch(xp.reshape(scatter @ rows, flat.shape).mT @ flat)
        return observed, fetch(xp.reshape(weights.mT @ innovations, (1, -1)) @ flat)[0]


def _structured(covariance: Array, share: float) -> Array:
    """Shrunk by this share to a factor model: strong axes, and noise that nearby bands share.

    Weak axes and far-off correlations are mostly chance, and there are very many of them.
    """
    n_bands = len(covariance)
    covariance = covariance + 1e-11 * np.diag(np.diagonal(covariance))
    noise = 1 / np.linalg.norm(whiten(covariance), axis=0)
    variances, axes = np.linalg.eigh(covariance / np.outer(noise, noise))
    variances = np.maximum(variances, 0)
    weak = variances / (1 + (variances / (_STRONG * np.median(variances))) ** 2)
    axes *= noise[:, None]
    far = ((axes * weak) @ axes.T) * (1 - smooth_kernel(n_bands, _TAPER * n_bands))
    return np.asarray(covariance - share * far)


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
