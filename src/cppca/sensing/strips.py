"""Measured rows: the unit that sensors make, streams carry and decoders read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cppca.arrays import Array
from cppca.sensing.partitions import UNSENSED, multiply
from cppca.sensing.screening import SetAside


@dataclass(frozen=True, eq=False)
class Projection:
    """How a spectrum x of partition j became a value: matrices[j]ᵀ (x − offset) + noise."""

    #: (partitions, bands, measurements), with orthonormal columns.
    matrices: Array
    #: (bands,)
    offset: Array
    #: How many leading columns are learned axes; the others are random.
    n_learned: int = 0
    #: (partitions, measurements, measurements): the covariance of sensor noise, if any.
    noise: Array | None = None

    @cached_property
    def measured_offset(self) -> Array:
        """What the offset took from each partition's values: (partitions, measurements)."""
        measured: Array = self.offset @ self.matrices
        return measured

    def matches(self, other: "Projection") -> bool:
        """Whether both are one basis, such as copies that went to other processes."""
        pairs = (self.offset, other.offset), (self.matrices, other.matrices)
        return self is other or all(np.array_equal(*pair) for pair in pairs)

    def turn_to(self, other: "Projection") -> Array:
        """Rotations that take values to `other`, which must measure the same subspaces."""
        rotations: Array = self.matrices.mT @ other.matrices
        return rotations

    def with_basis(self, matrices: Array, offset: Array) -> "Projection":
        """The same measurements, taken about `offset` along other axes of the same subspaces."""
        turned = Projection(matrices, offset, self.n_learned)
        if self.noise is None:
            return turned
        rotations = self.turn_to(turned)
        return replace(turned, noise=rotations.mT @ self.noise @ rotations)


@dataclass(frozen=True, eq=False)
class Strip:
    """The measurements of consecutive rows."""

    first_row: int
    #: (rows, cols, planes). Planes past the last, up to the number of measurements, are zero.
    values: Array
    #: (rows, cols): each pixel's partition, or UNSENSED.
    assignment: Array
    projection: Projection
    #: (measurements,): the variance of each true value about its quantised one, if quantised.
    distortion: Array | None = None
    aside: SetAside = field(default_factory=SetAside)
    #: (rows, cols): the squared error that coding added to each spectrum, if the encoder said.
    coding_errors: Array | None = None

    @property
    def vectors(self) -> Array:
        """The values as (pixels, planes)."""
        return self.values.reshape(self.assignment.size, self.values.shape[2])

    @property
    def n_sensed(self) -> int:
        return int(np.count_nonzero(self.assignment != UNSENSED))

    def expressed_in(self, projection: Projection, dtype: np.dtype[np.generic]) -> "Strip":
        """The same measurements in another basis of the same subspaces."""
        own = self.projection
        if own.matches(projection):
            return self
        rotations = own.turn_to(projection)
        offsets = (own.offset - projection.offset) @ projection.matrices
        leading = rotations[:, : self.values.shape[2]]
        values = multiply(self.vectors, self.assignment, leading.astype(dtype), offsets)
        distortion = self.distortion
        if distortion is not None:
            distortion = (distortion @ rotations**2).mean(axis=0)
        values = values.reshape(*self.assignment.shape, -1)
        return replace(self, values=values, projection=projection, distortion=distortion)


def join(strips: Sequence[Strip], start: int, stop: int) -> Strip:
    """Rows `start` to `stop` of consecutive strips as one, without what they set aside."""
    fullest = max(strips, key=lambda strip: strip.n_sensed)
    dtype = np.result_type(*(strip.values for strip in strips))
    strips = [strip.expressed_in(fullest.projection, dtype) for strip in strips]
    n_planes = max(strip.values.shape[2] for strip in strips)
    values = np.concatenate(
        [np.pad(s.values, ((0, 0), (0, 0), (0, n_planes - s.values.shape[2]))) for s in strips]
    )
    assignment = np.concatenate([strip.assignment for strip in strips])
    errors = [s.distortion * s.n_sensed for s in strips if s.distortion is not None]
    n_sensed = max(1, sum(strip.n_sensed for strip in strips))
    distortion = np.sum(errors, axis=0) / n_sensed if errors else None
    rows = slice(start - strips[0].first_row, stop - strips[0].first_row)
    return Strip(start, values[rows], assignment[rows], fullest.projection, distortion)
