"""Measured rows, which sensors make and decoders read, and which matrix measures which pixel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from cppca.arrays import Array, equal_slices, round_within, slices, type_limits
from cppca.checks import MAX_MATRIX_ENTRIES, MAX_PARTITIONS
from cppca.screening.aside import SetAside

UNSENSED = -1

# A batch is small enough to stay in cache, and large enough to make few calls.
_BATCH_VALUES, _LEAST_BATCH = 1 << 18, 64
# A share of the matrices fits in cache. Its size never depends on threads, which would change sums.
_SHARE_ENTRIES = 1 << 18


def default_partitions(n_measurements: int, n_bands: int, *, learned: bool, design: str) -> int:
    """The count past which the decoders gain almost nothing; see docs/method.md.

    It is part of a stored format and must never change: measurements that were saved beside only
    a seed are decoded with this count.
    """
    if n_measurements == n_bands:
        return 1
    subrate = n_measurements / n_bands
    wanted = min(256, max(64, 13 / subrate)) if subrate < 0.55 else max(8, 128 * (1 - subrate))
    if learned:  # Each partition then has few random directions of its own.
        wanted = min(256, 2 * wanted)
    # A fit costs partitions × measurements × bands², so very many bands get fewer.
    # They still see each direction 4 times, or 2.5 times at a cost of about 0.3 dB.
    looks = 4 if learned or design == "uniform" else 2.5
    affordable = max(looks / subrate, 2**31 / (n_measurements * n_bands**2))
    return min(round(min(wanted, affordable)), MAX_MATRIX_ENTRIES // (n_bands * n_measurements))


@cache
def row_shift(n_partitions: int) -> int:
    """The shift between rows that puts pixels of one partition farthest apart."""
    rows = np.arange(1, 2 * math.isqrt(n_partitions) + 2)
    shifts = np.array([s for s in range(n_partitions) if math.gcd(s, n_partitions) == 1])
    offsets = shifts[:, None] * rows % n_partitions
    distances = np.minimum(offsets, n_partitions - offsets) ** 2 + rows**2
    return int(shifts[distances.min(axis=1).argmax()])


def partition_type(n_partitions: int) -> type[np.signedinteger[Any]]:
    """The type of an assignment. NumPy sorts 16-bit numbers several times faster."""
    return np.int16 if n_partitions <= MAX_PARTITIONS else np.int32


def pattern(first_row: int, n_rows: int, n_columns: int, n_partitions: int, shift: int) -> Array:
    """Each pixel's partition, (column + shift × row) mod partitions."""
    kind = partition_type(n_partitions)
    rows = np.arange(first_row, first_row + n_rows) * shift % n_partitions
    columns = np.arange(n_columns) % n_partitions
    return np.asarray(np.add.outer(rows.astype(kind), columns.astype(kind)) % kind(n_partitions))


def batches(assignment: Array, n_values: int) -> Iterator[tuple[slice | Array, Array, Array]]:
    """Visit every sensed pixel, in batches sized for `n_values` numbers a pixel.

    A batch is some partitions, a row of pixels for each, and how many of those are distinct:
    short rows repeat their last pixel.
    """
    assignment = assignment.ravel()
    order = np.argsort(assignment, kind="stable")
    sizes = np.bincount(assignment + 1, minlength=1)
    present = np.flatnonzero(sizes[1:])
    starts, counts = np.cumsum(sizes)[present], sizes[1:][present]
    capacity = max(_LEAST_BATCH, _BATCH_VALUES // max(1, n_values))
    together = capacity // int(counts.max(initial=1))
    gapless = len(present) == len(sizes) - 1
    for group in slices(len(present), together):
        count, longest = counts[group], int(counts[group].max())
        for start in range(0, longest, capacity):
            ranks = np.arange(start, min(start + capacity, longest))
            pixels = order[starts[group, None] + np.minimum(ranks, count[:, None] - 1)]
            distinct = np.minimum(count - start, len(ranks))
            yield group if gapless else present[group], pixels, distinct


def multiply(
    vectors: Array,
    assignment: Array,
    matrices: Array,
    offsets: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Each pixel's vector times its partition's matrix, plus its partition's offset.

    `vectors` is (pixels, inputs) and `matrices` (partitions, inputs, outputs), whose type sets
    the precision. Unsensed pixels give zeros. An integer `out` is rounded and clipped.
    """
    if out is None:
        out = np.empty((len(vectors), matrices.shape[2]), matrices.dtype)
    limits, unsensed = type_limits(out.dtype, matrices.dtype), assignment.ravel() == UNSENSED
    parts: Iterator[tuple[Any, Any]]
    if len(matrices) == 1 and not unsensed.any():  # One partition needs no gathering.
        size = max(_LEAST_BATCH, _BATCH_VALUES // max(matrices.shape[1:]))
        parts = ((0, part) for part in slices(len(vectors), size))
    else:
        vectors = np.ascontiguousarray(vectors)  # Or `take` would copy it all for every batch.
        parts = (batch[:2] for batch in batches(assignment, max(matrices.shape[1:])))
    for partitions, pixels in parts:
        chosen = vectors[pixels] if isinstance(pixels, slice) else vectors.take(pixels, axis=0)
        product = chosen.astype(matrices.dtype, copy=False) @ matrices[partitions]
        if offsets is not None:
            product += offsets[partitions, None]
        out[pixels] = round_within(product, out.dtype, limits).astype(out.dtype, copy=False)
    out[unsensed] = 0
    return out


@dataclass(frozen=True, eq=False)
class Projection:
    """How a spectrum x of partition j became a value: matrices[j]ᵀ (x − offset) + noise."""

    #: (partitions, bands, measurements), with columns that are orthonormal or zero, unless these
    #: are a sensor's `masks`.
    matrices: Array
    #: (bands,)
    offset: Array
    #: How many leading columns are learned axes that all partitions share.
    n_learned: int = 0
    #: (partitions, measurements, measurements): the covariance of sensor noise, if any.
    noise: Array | None = None
    #: (partitions, 2), if these are not one sensor's partitions in order: each one's number in
    #: its own sensor, and how many of its leading columns are learned.
    origins: Array | None = None

    @classmethod
    def union(cls, members: Sequence["Projection"]) -> "Projection":
        """The partitions of all the members, one after another, about the first one's offset."""
        if len(members) == 1:
            return members[0]
        matrices, noise = np.concatenate([member.matrices for member in members]), None
        if any(member.noise is not None for member in members):
            size = matrices.shape[2]
            parts = [(m.noise, (len(m.matrices), size, size)) for m in members]
            noise = np.concatenate([np.zeros(shape) if n is None else n for n, shape in parts])
        origins = np.concatenate([member._origins for member in members])
        return cls(matrices, members[0].offset, 0, noise, origins)

    def select(self, partitions: Array | slice) -> "Projection":
        """Some partitions only. A slice copies nothing."""
        noise = None if self.noise is None else self.noise[partitions]
        matrices, origins = self.matrices[partitions], self._origins[partitions]
        return replace(self, matrices=matrices, noise=noise, origins=origins)

    @cached_property
    def shares(self) -> list[tuple[slice, "Projection"]]:
        """The partitions in at least two runs, for threads to work on. All fits use the same."""
        runs = equal_slices(len(self.matrices), max(2, self.matrices.size // _SHARE_ENTRIES))
        return [(run, self.select(run)) for run in runs]

    @cached_property
    def single_rows(self) -> Array:
        """Each Pᵀ in single precision."""
        return self.matrices.mT.astype(np.float32, order="C")

    @property
    def numbers(self) -> Array:
        """Each partition's number in its own sensor."""
        return self._origins[:, 0]

    @cached_property
    def used(self) -> Array:
        """(partitions, measurements): the columns that are not zero."""
        if self.noise is None:
            return np.ones(self.matrices.shape[::2], bool)
        return np.asarray(self.matrices.any(axis=1))

    @property
    def random(self) -> Array:
        """(partitions, measurements): the columns that are neither zero nor learned."""
        return np.asarray(self.used & (np.arange(self.matrices.shape[2]) >= self._origins[:, 1:]))

    @property
    def invertible(self) -> bool:
        """Whether the values fix the spectrum."""
        return self.noise is None and self.matrices.shape[1] == self.matrices.shape[2]

    @cached_property
    def measured_offset(self) -> Array:
        """What the offset took from each partition's values: (partitions, measurements)."""
        return np.asarray(self.offset @ self.matrices)

    def values_of(self, spectrum: Array) -> Array:
        """What each partition measures of one spectrum: (partitions, measurements)."""
        return np.asarray((spectrum - self.offset) @ self.matrices)

    def matches(self, other: "Projection") -> bool:
        """Whether both are one basis, such as copies that went to other processes."""
        pairs = (self.offset, other.offset), (self.matrices, other.matrices)
        return self is other or all(np.array_equal(*pair) for pair in pairs)

    def spans_like(self, other: "Projection") -> bool:
        """Whether each partition measures the same subspace in both, along whatever axes."""
        if self is other or self.matrices.shape != other.matrices.shape:
            return self is other
        return bool(np.abs(self._fingerprints - other._fingerprints).max() < 1e-9)

    def turn_to(self, other: "Projection") -> Array:
        """Rotations that take values to `other`, which must measure the same subspaces."""
        return np.asarray(self.matrices.mT @ other.matrices)

    def with_basis(self, matrices: Array, offset: Array) -> "Projection":
        """The same measurements, taken about `offset` along other axes of the same subspaces."""
        turned = replace(self, matrices=matrices, offset=offset)
        if self.noise is None:
            return turned
        rotations = self.turn_to(turned)
        unused = np.eye(matrices.shape[2]) * ~turned.used[:, None]
        return replace(turned, noise=rotations.mT @ self.noise @ rotations + unused)

    @cached_property
    def _origins(self) -> Array:
        if self.origins is not None:
            return self.origins
        numbers = np.arange(len(self.matrices))
        return np.stack([numbers, np.full_like(numbers, self.n_learned)], axis=1)

    @cached_property
    def _fingerprints(self) -> Array:
        """The share of one arbitrary vector that lies in each partition's subspace."""
        vector = np.sin(np.arange(1.0, self.matrices.shape[1] + 1) ** 2)
        return np.asarray(np.square(vector @ self.matrices).sum(axis=1) / (vector @ vector))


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
    #: (rows, cols): the squared error that coding or completion added to each spectrum, if known.
    coding_errors: Array | None = None

    @property
    def vectors(self) -> Array:
        """The values as (pixels, planes)."""
        return self.values.reshape(self.assignment.size, self.values.shape[2])

    @property
    def n_sensed(self) -> int:
        return int(np.count_nonzero(self.assignment != UNSENSED))

    def compact(self) -> "Strip":
        """The same measurements, with a projection of just the partitions that have pixels."""
        sensed = self.assignment != UNSENSED
        present, numbers = np.unique(self.assignment[sensed], return_inverse=True)
        assignment = np.full(sensed.shape, UNSENSED, partition_type(len(present)))
        assignment[sensed] = numbers
        first, last = present[[0, -1]] if present.size else (0, 0)
        chosen = slice(first, last + 1) if last - first < max(1, len(present)) else present
        return replace(self, assignment=assignment, projection=self.projection.select(chosen))

    def expressed_in(self, projection: Projection, dtype: np.dtype[np.generic]) -> "Strip":
        """The same measurements in another basis of the same subspaces."""
        own = self.projection
        if own.matches(projection):
            return self
        rotations = own.turn_to(projection)
        offsets = projection.values_of(own.offset)
        leading = rotations[:, : self.values.shape[2]]
        values = multiply(self.vectors, self.assignment, leading.astype(dtype), offsets)
        distortion = None if self.distortion is None else (self.distortion @ rotations**2).mean(0)
        values = values.reshape(*self.assignment.shape, -1)
        return replace(self, values=values, projection=projection, distortion=distortion)


def within(part: range, whole: range) -> slice:
    """Where some rows or columns lie in an array that holds the `whole` of them."""
    return slice(part.start - whole.start, part.stop - whole.start)


def join(strips: Sequence[Strip]) -> Strip:
    """One under another with every plane, less what they set aside.

    Strips of different sensors get the union of their partitions.
    """
    members: list[Projection] = []
    for strip in sorted(strips, key=lambda strip: -strip.n_sensed):
        if not any(member.spans_like(strip.projection) for member in members):
            members.append(strip.projection)
    union, dtype = Projection.union(members), np.result_type(*(strip.values for strip in strips))
    members[1:] = [replace(member, offset=union.offset) for member in members[1:]]
    firsts = np.cumsum([0, *(len(member.matrices) for member in members)])
    assignment = np.vstack([s.assignment for s in strips], dtype=partition_type(firsts[-1]))
    values, errors, top = np.zeros((*assignment.shape, union.matrices.shape[2]), dtype), [], 0
    for strip in strips:
        place = next(i for i, member in enumerate(members) if member.spans_like(strip.projection))
        own, rows = strip.expressed_in(members[place], dtype), slice(top, top + len(strip.values))
        values[rows, :, : own.values.shape[2]], top = own.values, rows.stop
        assignment[rows][own.assignment != UNSENSED] += firsts[place]
        errors += [] if own.distortion is None else [own.distortion * own.n_sensed]
    distortion = np.sum(errors, axis=0) / max(1, (assignment != UNSENSED).sum()) if errors else None
    return Strip(strips[0].first_row, values, assignment, union, distortion)


def measure_strip(
    first_row: int,
    spectra: Array,
    aside: SetAside,
    assignment: Array,
    projection: Projection,
    matrices: Array | None,
    out: Array | None = None,
) -> Strip:
    """Measure what `screen` gave. `assignment` is the pattern there; its fill becomes UNSENSED.

    `matrices` take stored spectra to the values of `projection`, and their type sets the
    precision. Without any, the values are the samples themselves.
    """
    fill = np.flatnonzero(aside.labels)
    assignment.ravel()[fill] = UNSENSED
    if matrices is None:
        values = spectra.astype(np.result_type(spectra.dtype, np.float32))
        values[fill] = 0
    else:
        centred = projection.offset.any()
        offsets = -projection.measured_offset.astype(matrices.dtype) if centred else None
        values = multiply(spectra, assignment, matrices, offsets, out)
    values = values.reshape(*assignment.shape, values.shape[1])
    return Strip(first_row, values, assignment, projection, None, aside)
