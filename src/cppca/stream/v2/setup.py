"""The setup: everything that tiles need besides their own data."""

import struct
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_MAGNITUDE, MAX_METADATA, check_cube
from cppca.cube.validity import Validity
from cppca.errors import InputError
from cppca.modes import Bounds, Mode, exact_mode
from cppca.screening.detector import DetectorTables
from cppca.sensing.designs import DESIGNS
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import check_rank
from cppca.sensing.sensor import MAX_CUSTOM_ENTRIES, Sensor, check_weights
from cppca.sensing.strips import Projection, Strip
from cppca.stream.fields import Fields, deflated, ensure, raw, sample_type, type_code
from cppca.stream.v2.entropy.series import pack_changes, unpack_changes
from cppca.stream.v2.error_map import unpack_errors
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.tile import unpack_samples
from cppca.stream.v2.lossy.basis import Basis, to_spectra
from cppca.stream.v2.lossy.tile import unpack_tile
from cppca.stream.v2.tables import Pieces, StoredTables

_CUBE = struct.Struct("<IIH2sB")
_FLAT, _EXACT, _TABLES = 1, 2, 4
_SENSOR = struct.Struct("<HIIHB2sBQd")
# In place of the type of a camera's own matrices.
_SEEDED = b"\0\0"


@dataclass(frozen=True, eq=False)
class _Setup:
    layout: Layout
    #: What describes the companion arrays, as JSON.
    companions: str
    tables: StoredTables | None = field(default=None, kw_only=True)

    def tables_at(self, columns: range) -> DetectorTables | None:
        return self.tables.at(columns) if self.tables else None

    def _describe(self, flags: int) -> bytes:
        layout = self.layout
        metadata = "" if layout.metadata == "{}" else layout.metadata
        text = f"{metadata}\n{self.companions}".removesuffix("\n").encode()
        if len(text) > MAX_METADATA:
            raise InputError(f"The metadata is over {MAX_METADATA:,} bytes; drop some of it.")
        flags += _FLAT * layout.flat + _TABLES * bool(self.tables)
        head = _CUBE.pack(*layout.shape, type_code(layout.dtype), flags)
        return head + deflated(text) + (self.tables.header if self.tables else b"")


@dataclass(frozen=True, eq=False)
class ExactSetup(_Setup):
    """Tiles hold samples, each within its band's bound."""

    predictor: Predictor
    direct = True

    @cached_property
    def payload(self) -> bytes:
        return self._describe(_EXACT) + self.predictor.payload

    @property
    def mode(self) -> Mode:
        return exact_mode(self.bounds)

    @property
    def bounds(self) -> Bounds:
        return self.predictor.bounds

    def describe_bounds(self) -> Any:
        grid = self.predictor.grid
        return grid.curve.describe() if grid.curve else grid.bounds.tolist()

    def unpack_samples(
        self, payload: bytes, out: Array, nodata: float | None, columns: range = range(0)
    ) -> Array:
        fields, grid = Fields(payload), out.shape[:2]
        errors = unpack_errors(fields, *grid) if self.mode is Mode.BOUNDED else np.zeros(grid)
        unpack_samples(fields.rest(), self.predictor, out, nodata, self.tables_at(columns))
        return errors


@dataclass(frozen=True, eq=False)
class LossySetup(_Setup):
    """Tiles hold a sensor's measurements, turned to a basis."""

    sensor: Sensor
    basis: Basis
    bounds = None

    @cached_property
    def payload(self) -> bytes:
        return self._describe(0) + _pack_sensor(self.sensor) + self.basis.payload

    @property
    def mode(self) -> Mode:
        return Mode.TRANSFORM if self.sensor.invertible else Mode.COMPRESSIVE

    @property
    def direct(self) -> bool:
        return self.mode is Mode.TRANSFORM

    @property
    def n_axes(self) -> int:
        return self.basis.n_axes

    @cached_property
    def projection(self) -> Projection:
        return self.basis.projection(self.sensor)

    def pattern(self, rows: range, columns: range) -> Array:
        """The partitions of a tile's pixels, unless it lists them."""
        whole = self.sensor.assignment(rows.start, len(rows), columns.stop)
        return np.ascontiguousarray(whole[:, columns.start :])

    def unpack(self, payload: bytes, rows: range, columns: range) -> tuple[Strip, float]:
        pattern = self.pattern(rows, columns)
        strip, step = unpack_tile(payload, rows, pattern, self.layout, self.projection)
        if self.tables and self.tables.at(columns):
            # Tiles are joined before they become spectra, so each carries the whole tables.
            strip = replace(strip, aside=replace(strip.aside, tables=self.tables.whole))
        return strip, step

    def to_spectra(self, strip: Strip, validity: Validity, out: Array) -> None:
        to_spectra(strip, self.sensor, validity, out)


def parse_setup(payload: bytes, pieces: Pieces = lambda identity: ()) -> ExactSetup | LossySetup:
    fields = Fields(payload)
    n_rows, n_columns, n_bands, code, flags = fields.unpack(_CUBE)
    dtype = sample_type(code)
    check_cube((max(1, n_rows), n_columns, n_bands), dtype)
    ensure(flags < 2 * _TABLES and (n_columns == 1 or not flags & _FLAT), "it has bad flags")
    metadata, _, companions = fields.inflated(MAX_METADATA).rest().decode().partition("\n")
    layout = Layout(n_rows, n_columns, n_bands, dtype, bool(flags & _FLAT), metadata or "{}")
    tables = StoredTables.parse(fields, n_columns, n_bands, pieces) if flags & _TABLES else None
    setup: ExactSetup | LossySetup
    if flags & _EXACT:
        predictor = Predictor.parse(fields, n_bands, dtype)
        setup = ExactSetup(layout, companions, predictor, tables=tables)
    else:
        sensor = _unpack_sensor(fields, n_bands)
        setup = LossySetup(layout, companions, sensor, Basis.parse(fields, sensor), tables=tables)
    ensure(not fields, "it is longer than its contents")
    return setup


def _pack_sensor(sensor: Sensor) -> bytes:
    custom = None if sensor.custom is None else _narrowest(sensor.custom)
    head = _SENSOR.pack(
        sensor.n_measurements,
        sensor.n_partitions,
        sensor.shift,
        len(sensor.learned),
        list(DESIGNS).index(sensor.design),
        _SEEDED if custom is None else type_code(custom.dtype),
        sensor.weights is not None,
        sensor.seed,
        sensor.noise_variance,
    )
    arrays = b"" if sensor.weights is None else raw(sensor.weights, "f4")
    arrays += b"" if custom is None else raw(custom, custom.dtype)
    axes = (pack_changes(axis.astype(np.int64)) for axis in sensor.learned)
    return head + deflated(arrays) + b"".join(axes)


def unpack_matrices(
    fields: Fields, sizes: tuple[int, ...], weighted: int, custom_code: bytes
) -> tuple[Array | None, Array | None]:
    """Any weights, and any matrices of a camera's own, for a `Sensor` that starts with `sizes`."""
    n_bands, n_measurements, n_partitions, *_ = sizes
    n_entries = 0 if custom_code == _SEEDED else n_partitions * n_bands * n_measurements
    ensure(n_entries <= MAX_CUSTOM_ENTRIES, "it is too large")
    arrays, custom = fields.inflated(4 * n_bands + 8 * n_entries), None
    weights = check_weights(arrays.array(n_bands, "f4"), n_bands) if weighted else None
    if n_entries:
        custom = arrays.array(n_entries, sample_type(custom_code))
        custom = custom.reshape(n_partitions, n_bands, n_measurements)
    ensure(not arrays, "its arrays are longer than its header says")
    return weights, custom


def _unpack_sensor(fields: Fields, n_bands: int) -> Sensor:
    *counts, n_learned, design, custom_code, weighted, seed, noise = fields.unpack(_SENSOR)
    n_measurements, n_partitions, shift = counts
    ensure(n_learned <= n_measurements <= n_bands and shift < n_partitions, "its sizes disagree")
    ensure(design < len(DESIGNS) and weighted <= 1, "its sensor is of an unknown kind")
    ensure(0 <= noise < MAX_MAGNITUDE**2, "it is too large")
    sizes = n_bands, n_measurements, n_partitions, shift, seed
    weights, custom = unpack_matrices(fields, sizes, weighted, custom_code)
    ensure(custom is None or not (n_learned or weighted or design), "it mixes two kinds of sensor")
    learned = np.array([unpack_changes(fields, n_bands) for _ in range(n_learned)], np.float64)
    learned = learned.reshape(n_learned, n_bands)
    sensor = Sensor(*sizes, learned, weights, custom, noise, list(DESIGNS)[design])
    if custom is not None:
        check_rank(sensor)
    return sensor


def _narrowest(matrices: Array) -> Array:
    """Masks and fixed-point matrices need far fewer than eight bytes an entry."""
    with np.errstate(invalid="ignore", over="ignore"):
        candidates = (matrices.astype(dtype) for dtype in ("i1", "i2", "f4", "f8"))
        return next((narrow for narrow in candidates if np.array_equal(narrow, matrices)), matrices)
