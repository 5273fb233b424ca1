"""A tile's sensed pixels in groups that share a matrix, so that each step is one batched product.

Spectra are in whitened coordinates u, with x = mean + root @ u for the Wiener model. That model
is then the standard normal, everything is of order one, and single precision is enough.
Per-pixel tensors are (groups, width, values). Spare slots repeat a real pixel and weigh nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cppca.arrays import Array, slices
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.algebra import times, whiten
from cppca.recovery.gaussian import Gaussian, Map
from cppca.sensing.strips import UNSENSED, Projection, Strip

# Least variance of a whitened value: what single precision can tell from nothing.
_FLOOR = 1e-8
# Few enough slots for their temporaries to stay in cache.
_BATCH_SLOTS = 3000


class Instrument:
    """Matrices as `values` = `rows` @ u + noise, with unit covariance under the Wiener model."""

    def __init__(self, projection: Projection, model: Gaussian, device: Device, map: Map) -> None:
        self.projection, self.model, self.device, self.xp = projection, model, device, device.xp
        self.map = map
        _, self.n_bands, self.n_measurements = projection.matrices.shape
        #: Of the measurements. Only the random ones tell of what a pixel did not measure.
        self.random_share = max(1.0, projection.random.sum(axis=1).mean()) / self.n_measurements
        root = np.linalg.cholesky(model.covariance)
        #: `root` is in this unit, so that no radiance is too large or small for single precision.
        self.unit = float(np.abs(root).max())
        self.root, self.whitener = root / self.unit, whiten(model.covariance) * self.unit
        rows = times(projection.matrices.mT, root)
        noise = np.zeros(1) if projection.noise is None else projection.noise
        whiteners = whiten(rows @ rows.mT + noise)
        #: (partitions, measurements, bands)
        self.rows = device.put(whiteners @ rows)
        noise = noise if projection.noise is None else whiteners @ noise @ whiteners.mT
        self.noise = device.put(noise + _FLOOR * np.eye(self.n_measurements), np.float64)
        #: (partitions, measurements, measurements): what whitens a tile's `values`.
        self.whiteners = device.put(whiteners * (self.unit * projection.used[:, None]))
        self.centres = projection.values_of(model.mean)

    def times(self, stack: Tensor, matrix: Array) -> Tensor:
        """`stack @ matrix`, as one large product unless that is a stack too."""
        if matrix.ndim == 3:
            return stack @ self.device.put(matrix)
        flat = self.xp.reshape(stack, (-1, stack.shape[2])) @ self.device.put(matrix)
        return self.xp.reshape(flat, (*stack.shape[:2], matrix.shape[1]))


@dataclass(frozen=True, eq=False)
class GroupedTile:
    """The groups of a rectangle of pixels, or a batch of those groups."""

    instrument: Instrument
    strip: Strip
    #: (rows, cols): each pixel's slot.
    slots: Array
    #: (measurements,): the deviation of the quantisation error before whitening, if any.
    distortion: Tensor | None
    #: Which of the rectangle's groups these are, and (groups,) their partitions.
    span: slice
    partitions: Array
    #: (groups, width): each slot's pixel, and whether the slot is in use.
    pixels: Array
    used: Array
    #: (groups, width, measurements): deviations from the mean's values, whitened.
    values: Tensor

    @classmethod
    def of(cls, strip: Strip, instrument: Instrument) -> "GroupedTile":
        device, unit = instrument.device, instrument.unit
        pixels, used = _group(strip.assignment.ravel())
        partitions = strip.assignment.ravel()[pixels[:, 0]]
        slots = np.zeros(strip.assignment.shape, np.int64)
        slots.flat[pixels[used]] = np.flatnonzero(used)
        values = strip.vectors.take(pixels, axis=0)
        values = values.astype(np.result_type(values, device.precision), copy=False)
        values -= instrument.centres[partitions, None].astype(values.dtype)
        values /= unit
        distortion = None if strip.distortion is None else device.put(strip.distortion**0.5 / unit)
        span, raw = slice(0, len(pixels)), device.put(values)
        tile = cls(instrument, strip, slots, distortion, span, partitions, pixels, used, raw)
        return replace(tile, values=raw @ tile.own(instrument.whiteners).mT)

    @property
    def device(self) -> Device:
        return self.instrument.device

    @property
    def n_pixels(self) -> int:
        return int(np.count_nonzero(self.used))

    @property
    def weights(self) -> Tensor:
        """(groups, width, 1): `used`, on the device."""
        return self.device.put(self.used[..., None])

    def own(self, matrices: Tensor) -> Tensor:
        """Each group's matrix, from (..., partitions, ·, ·)."""
        if (self.partitions[1:] == self.partitions[:-1] + 1).all():
            return matrices[..., int(self.partitions[0]) : int(self.partitions[-1]) + 1, :, :]
        return self.device.xp.take(matrices, self.device.put(self.partitions, np.int64), axis=-3)

    def distortion_root(self) -> Tensor:
        """(groups, measurements, measurements): of the values' quantisation error's covariance."""
        return self.own(self.instrument.whiteners) * self.distortion

    def batches(self) -> Iterator["GroupedTile"]:
        n_groups, width = self.pixels.shape
        for span in slices(n_groups, _BATCH_SLOTS // width):
            names = "partitions", "pixels", "used", "values"
            yield replace(self, span=span, **{n: getattr(self, n)[span, ...] for n in names})


def _group(assignment: Array) -> tuple[Array, Array]:
    """(groups, width): each slot's pixel, and whether the slot is in use."""
    order = np.argsort(assignment, kind="stable")[np.count_nonzero(assignment == UNSENSED) :]
    counts = np.bincount(assignment[order])
    counts = counts[counts > 0]
    # A crowded partition takes several groups, or the others would be mostly spare slots.
    width = min(counts.max(), 2 * len(order) // len(counts))
    places = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    firsts = np.flatnonzero(places % width == 0)
    ends = np.append(firsts[1:], len(order))[:, None]
    ranks = firsts[:, None] + np.arange(width)
    return order[np.minimum(ranks, ends - 1)], ranks < ends
