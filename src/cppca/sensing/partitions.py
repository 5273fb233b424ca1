"""Which matrix measures which pixel, and how to visit pixels one partition at a time."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array, round_within, slices, type_limits
from cppca.sensing.matrices import MAX_MATRIX_ENTRIES

#: Of a seeded sensor. A camera's own matrices may be one for each pixel.
MAX_PARTITIONS = 1 << 14
UNSENSED = -1

# A batch is small enough to stay in cache, and large enough to make few calls.
_BATCH_VALUES, _LEAST_BATCH = 1 << 19, 64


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


class Batch(NamedTuple):
    """Pixels of a few partitions, one partition to a row of `pixels`.

    Short rows repeat their last pixel; `counts` says how many are distinct.
    """

    partitions: slice | Array
    pixels: Array
    counts: Array


def batches(assignment: Array, n_values: int) -> Iterator[Batch]:
    """Visit every sensed pixel, in batches sized for `n_values` numbers a pixel."""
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
            yield Batch(group if gapless else present[group], pixels, distinct)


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
        parts = ((b.partitions, b.pixels) for b in batches(assignment, max(matrices.shape[1:])))
    for partitions, pixels in parts:
        chosen = vectors[pixels] if isinstance(pixels, slice) else vectors.take(pixels, axis=0)
        product = chosen.astype(matrices.dtype, copy=False) @ matrices[partitions]
        if offsets is not None:
            product += offsets[partitions, None]
        out[pixels] = round_within(product, out.dtype, limits).astype(out.dtype, copy=False)
    out[unsensed] = 0
    return out
