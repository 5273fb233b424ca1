"""Version 1's payloads: the setup, the strips that are read with it, and their coded data.

That is read with range asymmetric numeral systems (rANS). Its integers are held in floats, which
the transform wants. Nothing that steers decoding depends on floating-point rounding.
"""

import struct
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import numpy as np

from cppca.arrays import Array, slices
from cppca.checks import MAX_MAGNITUDE, MAX_METADATA, MAX_ROW_SAMPLES, check_cube
from cppca.modes import Mode
from cppca.screening.aside import SetAside
from cppca.sensing.designs import rotate_towards
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import check_rank
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import UNSENSED, Projection, Strip
from cppca.stream.fields import Fields, ensure, sample_type
from cppca.stream.jit import kernel
from cppca.stream.v2.lossy.lapped import dct_matrix
from cppca.stream.v2.setup import unpack_matrices

_HEAD = struct.Struct("<II6H2s2sBQddd")
_FLAT, _WEIGHTED = 1, 2
_STRIP_HEAD = struct.Struct("<dHB")
_MAX_FILLS = 8
_EXTRAS = struct.Struct("<BBHHI")
# The most steps that a coefficient may span in single precision.
_SINGLE_RANGE = 2.0**21
# Distortions are stored as powers of √2 of the squared step.
_LEAST_LEVEL, _MOST_LEVEL = -80, 40
#: The side of a square of the DCT.
_DCT_SIZE = 32
#: Coefficients are ordered by frequency within stretches of this many columns.
_STRETCH = 128
PRECISION = 24
#: Of tables 1 to 16. A value's weight falls as (width + 64 value²)⁻⁶. Values are clipped to
#: ±limit, and a group of them shares one symbol, which is quicker.
WIDTHS = (72, 96, 128, 176, 256, 384, 640, 1100, *(1 << bits for bits in range(11, 19)))
LIMITS = (2, 2, 2, 2, 3, 3, 4, 4, 7, 10, 14, 20, 28, 40, 56, 80)
GROUPS = (4, 4, 4, 4, 4, 4, 4, 4, 2, 2, 2, 2, 2, 1, 1, 1)
#: Class 0 is all zeros, and classes past the tables reuse the last two with low bits sent raw.
N_CLASSES = 96
#: Lengths that an excess over a table's limit may have, in bits.
N_LENGTHS = 50
_WIDE_ZERO_TABLES = 11
#: Coefficients share a class in blocks of this many, and a series is padded to a whole group.
BLOCK, _GROUP = 64, 4
_CHUNK_BITS, _CLASS_BITS = 16, 7
_NO_TABLE = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Version1Setup:
    """The sensor, and the basis in which its measurements are coded."""

    layout: Layout
    sensor: Sensor
    offset: Array
    #: (axes, bands) integers that the random directions are turned to follow.
    basis_axes: Array
    companions, tables = "", None
    #: Even with every band, the matrices are random.
    direct = False

    @cached_property
    def projection(self) -> Projection:
        plain = self.sensor.projection
        matrices = rotate_towards(plain.matrices, plain.n_learned, self.basis_axes)
        return plain.with_basis(matrices, self.offset)

    @property
    def mode(self) -> Mode:
        return Mode.TRANSFORM if self.sensor.invertible else Mode.COMPRESSIVE

    def unpack(self, payload: bytes, rows: range, columns: range) -> tuple[Strip, float]:
        layout, sensor, projection = self.layout, self.sensor, self.projection
        n_rows, n_columns, n_measurements = len(rows), layout.n_columns, sensor.n_measurements
        n_samples = n_rows * n_columns * layout.n_bands
        ensure(0 < n_samples <= MAX_ROW_SAMPLES, "its size is out of range")
        fields = Fields(payload)
        step, n_planes, double = fields.unpack(_STRIP_HEAD)
        ensure(1e-150 < step < MAX_MAGNITUDE, "its step is out of range")
        ensure(n_planes <= n_measurements and double <= 1, "its header is out of range")
        extras = fields.inflated(16 * n_samples + 128 * layout.n_bands + _EXTRAS.size)
        aside, assignment, (centres, steps) = _unpack_extras(extras, layout, n_rows * n_columns)
        if assignment is None:
            assignment = sensor.assignment(rows.start, n_rows, n_columns)
        ensure(((assignment >= 0) & (assignment < sensor.n_partitions)).all(), "bad partitions")
        assignment = assignment.reshape(n_rows, n_columns)
        if len(aside.fills):
            assignment.ravel()[aside.labels > 0] = UNSENSED

        reader, n_blocks = SymbolReader(fields.rest()), -(-n_rows * n_columns // BLOCK)
        levels = np.cumsum(reader.series(n_measurements))
        ensure(((levels >= _LEAST_LEVEL) & (levels <= _MOST_LEVEL)).all(), "bad distortions")
        # The encoder says whether single precision is enough, but the range is checked anyway.
        integers, reach = reader.blocks(n_planes, n_blocks), float(np.abs(projection.offset).max())
        single = not double and 1e-15 < step < 1e15 and reach < step * _SINGLE_RANGE
        if single and np.abs(integers).max(initial=0) <= 8 * _SINGLE_RANGE:
            integers = integers.astype(np.float32)
        if len(steps):
            flagged = reader.blocks(len(steps), n_blocks)
            flagged = _inverse_dct(flagged, n_rows, n_columns, steps) + centres
            aside = replace(aside, flagged=flagged.reshape(-1, len(steps)))
        reader.finish()
        values = _inverse_dct(integers, n_rows, n_columns, step)
        distortion = step**2 * 2 ** (levels / 2)
        return Strip(rows.start, values, assignment, projection, distortion, aside), step


def parse_setup(payload: bytes, pieces: object = None) -> Version1Setup:
    fields = Fields(payload)
    head = fields.unpack(_HEAD)
    n_rows, n_columns, *counts, code, custom_code, flags, seed, noise, base, unit = head
    n_bands, n_measurements, n_partitions, shift, n_learned, n_axes = counts
    dtype = sample_type(code)
    check_cube((max(1, n_rows), n_columns, n_bands), dtype)
    sizes = n_bands, n_measurements, n_partitions, shift, seed
    Sensor(*sizes)  # Its limits hold before anything is allocated.
    ensure(flags <= _FLAT + _WEIGHTED and (n_columns == 1 or not flags & _FLAT), "bad flags")
    ensure(shift < n_partitions, "its partition pattern is out of range")
    ensure(noise >= 0 and abs(base) + abs(unit) + noise**0.5 < MAX_MAGNITUDE, "bad offsets")
    metadata = fields.inflated(MAX_METADATA).rest().decode() or "{}"
    weights, custom = unpack_matrices(fields, sizes, flags & _WEIGHTED, custom_code)
    ensure(custom is None or (not n_learned and weights is None), "it mixes two kinds of sensor")
    ensure(n_learned + n_axes <= n_measurements, "it has more axes than measurements")
    reader = SymbolReader(fields.rest())
    spectra = reader.spectra(1 + n_learned + n_axes, n_bands)
    reader.finish()
    custom = None if custom is None else custom.astype(np.float64)
    sensor = Sensor(*sizes, spectra[1 : 1 + n_learned], weights, custom, noise)
    if custom is not None:
        check_rank(sensor)
        ensure(sensor.projection.n_learned + n_axes <= n_measurements, "too many axes")
    layout = Layout(n_rows, n_columns, n_bands, dtype, bool(flags & _FLAT), metadata)
    return Version1Setup(layout, sensor, base + unit * spectra[0], spectra[1 + n_learned :])


def _unpack_extras(
    fields: Fields, layout: Layout, n_pixels: int
) -> tuple[SetAside, Array | None, Array]:
    """What was set aside, any unusual assignment, and the flagged bands' centres and steps."""
    if not fields:
        return SetAside(), None, np.zeros((2, 0))
    unusual, n_fills, n_constants, n_flagged, n_samples = fields.unpack(_EXTRAS)
    n_bands, dtype = layout.n_bands, layout.dtype
    ensure(n_fills <= _MAX_FILLS and max(n_constants, n_flagged) <= n_bands, "bad counts")
    fills = fields.array(n_fills * n_bands, dtype).reshape(n_fills, n_bands)
    labels = fields.array(n_pixels if n_fills else 0, "u1")
    constant_bands, constants = fields.array(n_constants, "u2"), fields.array(n_constants, dtype)
    flagged_bands = fields.array(n_flagged, "u2")
    scales = fields.array(2 * n_flagged, "f8").reshape(2, n_flagged)
    gaps = fields.array(4 * n_samples, "u1").reshape(4, n_samples).T.copy().view("<u4")
    positions, samples = np.cumsum(gaps, dtype=np.int64), fields.array(n_samples, dtype)
    assignment = fields.array(n_pixels, "i2") if unusual else None
    ensure(not fields and (labels <= n_fills).all(), "its masks do not match its header")
    ensure((constant_bands < n_bands).all() and (flagged_bands < n_bands).all(), "bad bands")
    ensure((positions < n_pixels * n_bands).all(), "it sets aside samples that it does not have")
    ensure((np.abs(scales) < MAX_MAGNITUDE).all(), "its flagged bands are out of range")
    aside = SetAside(fills, labels, constant_bands, constants, positions, samples, flagged_bands)
    return aside, assignment, scales


def _inverse_dct(blocks: Array, n_rows: int, n_columns: int, scale: Array | float) -> Array:
    """(planes, blocks × 64) coefficients to (rows, cols, planes), each plane times its scale."""
    ordered = blocks[:, : n_rows * n_columns].T * np.asarray(scale, blocks.dtype)
    values = ordered.take(_places(n_rows, n_columns), axis=0)
    for shape in ((n_rows, n_columns, len(blocks)), (1, n_rows, n_columns * len(blocks))):
        for span in slices(shape[1], _DCT_SIZE):
            part = values.reshape(shape)[:, span]
            part[:] = dct_matrix(part.shape[1]).astype(part.dtype).T @ part
    return np.reshape(values, (n_rows, n_columns, len(blocks)))


@lru_cache(maxsize=8)
def _places(n_rows: int, n_columns: int) -> Array:
    """Where each coefficient stands, in the order that puts those of like size side by side."""
    down, across = _frequencies(n_rows)[:, None], _frequencies(n_columns)
    keys = (np.arange(n_columns) // _STRETCH << 16) + (down + 8) * (across + 8)
    return np.argsort(np.argsort(keys.ravel(), kind="stable"))


def _frequencies(length: int) -> Array:
    starts, places = np.divmod(np.arange(length), _DCT_SIZE)
    return np.asarray(places * 64 // np.minimum(_DCT_SIZE, length - starts * _DCT_SIZE))


@cache
def _table(number: int) -> tuple[Array, Array]:
    """Each symbol's group of values, and `_starts`. A limit stands for all values beyond it."""
    width, limit, group = WIDTHS[number - 1], LIMITS[number - 1], GROUPS[number - 1]
    weights = [(width**6 << 40) // (width + (8 * q + 1) ** 2) ** 6 for q in range(4 * limit)]
    # The quantiser's dead zone makes zero a wider bin.
    zero = 5 << 38 if number <= _WIDE_ZERO_TABLES else 1 << 40
    side = [*weights[1:limit], sum(weights[limit:])]
    single = [(weight << 30) // (zero + 2 * sum(side)) for weight in [*side[::-1], zero, *side]]
    joint = np.array(single)
    for _ in range(group - 1):
        joint = np.outer(joint, single).ravel() >> 30
    values = np.indices((len(single),) * group, np.float64).reshape(group, -1).T - limit
    return values.copy(), _starts(joint, likeliest=len(joint) // 2)


def _starts(chances: Array, likeliest: int) -> Array:
    """Chances out of 2³⁰ as cumulative frequencies, none of which is 0."""
    frequencies = 1 + (chances * ((1 << PRECISION) - len(chances)) >> 30)
    frequencies[likeliest] += (1 << PRECISION) - frequencies.sum()
    return np.cumsum([0, *frequencies], dtype=np.int64)


# Each further bit of an excess over a table's limit is half as likely.
_LENGTH_STARTS = _starts(np.int64(1 << 29) >> np.arange(N_LENGTHS), likeliest=0)


@kernel
def _take(words: Array, state: Array, starts: Array, symbols: Array) -> None:
    """Read symbols of a table. With no table, `symbols` holds the widths of raw ones."""
    value, left = state[0], np.int64(state[1])
    for index in range(len(symbols)):
        slot = np.int64(value & np.uint64((1 << PRECISION) - 1))
        if len(starts):
            symbol = np.searchsorted(starts, slot, side="right") - 1
            start, frequency = starts[symbol], starts[symbol + 1] - starts[symbol]
        else:
            frequency = 1 << (PRECISION - symbols[index])
            symbol = slot // frequency
            start = symbol * frequency
        symbols[index] = symbol
        value = (value >> np.uint64(PRECISION)) * np.uint64(frequency) + np.uint64(slot - start)
        if value >> np.uint64(32) == 0 and left:
            left -= 1
            value = value << np.uint64(32) | np.uint64(words[left])
    state[0], state[1] = value, left


class SymbolReader:
    def __init__(self, data: bytes) -> None:
        ensure(len(data) % 4 == 0 and data[-4:] != bytes(4), "its coded data does not end properly")
        self._words = np.frombuffer(data[:-8], "<u4").astype(np.uint32)
        #: The coder's value, and the number of words that are left.
        self._state = np.array([int.from_bytes(data[-8:], "little"), len(self._words)], np.uint64)

    def blocks(self, n_planes: int, n_blocks: int) -> Array:
        changes = self.series(n_planes * n_blocks).reshape(n_planes, n_blocks)
        changes[:1] = np.cumsum(changes[:1], axis=1)
        classes, rows = np.cumsum(changes, axis=0), np.zeros((changes.size, BLOCK))
        for size_class in map(int, np.unique(classes[classes != 0])):
            members = np.flatnonzero(classes == size_class)
            rows[members] = self._run(members.size * BLOCK, size_class).reshape(-1, BLOCK)
        return rows.reshape(n_planes, n_blocks * BLOCK)

    def series(self, count: int) -> Array:
        if not count or not (size_class := int(self._bits(1, _CLASS_BITS)[0])):
            return np.zeros(count)
        return self._run(count + -count % _GROUP, size_class)[:count]

    def spectra(self, n_rows: int, n_bands: int) -> Array:
        smooth = self._bits(n_rows, 1) > 0
        rows = np.array([self.series(n_bands) for _ in smooth]).reshape(n_rows, n_bands)
        rows[smooth] = np.cumsum(rows[smooth], axis=1)
        return rows

    def finish(self) -> None:
        ensure(not self._state.any(), "its coded data does not match its header")

    def _run(self, count: int, size_class: int) -> Array:
        ensure(0 < size_class < N_CLASSES, "it names a size class that does not exist")
        shift = max(0, (size_class - len(WIDTHS) + 1) // 2)  # The low bits that are sent raw.
        groups, starts = _table(size_class - 2 * shift)
        symbols = self._symbols(starts, np.empty(count // groups.shape[1], np.int64))
        values: Array = groups.take(symbols, axis=0).ravel()
        beyond = np.flatnonzero(np.abs(values) == groups[-1, 0])
        lengths = self._symbols(_LENGTH_STARTS, np.empty(beyond.size, np.int64))
        excess = (np.int64(1) << lengths) + self._bits(beyond.size, lengths) - 1
        values[beyond] += np.copysign(excess, values[beyond])
        return values * 2.0**shift + self._bits(count, shift) if shift else values

    def _bits(self, count: int, widths: Array | int) -> Array:
        """Raw bits go 16 at a time, lowest first."""
        values, widths = np.zeros(count, np.int64), np.full(count, widths, np.int64)
        for start in range(0, widths.max(initial=0), _CHUNK_BITS):
            chosen = widths > start
            chunks = self._symbols(_NO_TABLE, np.minimum(widths[chosen] - start, _CHUNK_BITS))
            values[chosen] += chunks << start
        return values

    def _symbols(self, starts: Array, symbols: Array) -> Array:
        _take(self._words, self._state, starts, symbols)
        return symbols
