"""The setup packet: everything that strips need besides their custom data."""

import struct
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cppca.arrays import Array, check_cube
from cppca.errors import InputError, StreamError
from cppca.sensing.layout import Layout
from cppca.sensing.matrices import rotate_towards
from cppca.sensing.measurements import check_rank
from cppca.sensing.sensor import Sensor, check_weights
from cppca.sensing.strips import Projection
from cppca.stream.fields import Fields, deflated, ensure, raw, sample_type, type_code
from cppca.stream.v1.entropy import SymbolReader, SymbolWriter

MAX_METADATA = 1 << 24
#: No step, offset or noise level in a stream is larger than this, so their squares are finite.
MAX_MAGNITUDE = 1e40
_HEAD = struct.Struct("<II6H2s2sBQddd")
_FLAT, _WEIGHTED = 1, 2
_SEEDED = b"\0\0"


@dataclass(frozen=True, eq=False)
class Setup:
    """The sensor, and the basis in which its measurements are coded."""

    layout: Layout
    sensor: Sensor
    #: The offset spectrum is base + unit × offset_codes, with (bands,) integer offset_codes.
    base: float
    unit: float
    offset_codes: Array
    #: (axes, bands) integers that the random directions are turned to follow.
    basis_axes: Array

    @cached_property
    def projection(self) -> Projection:
        plain = self.sensor.projection
        matrices = rotate_towards(plain.matrices, plain.n_learned, self.basis_axes)
        return plain.with_basis(matrices, self.base + self.unit * self.offset_codes)

    @cached_property
    def identity(self) -> int:
        """What strips call this setup: the checksum of its payload."""
        return zlib.crc32(self.payload)

    @cached_property
    def payload(self) -> bytes:
        layout, sensor = self.layout, self.sensor
        custom = None if sensor.custom is None else _narrowest(sensor.custom)
        head = _HEAD.pack(
            layout.n_rows,
            layout.n_columns,
            layout.n_bands,
            sensor.n_measurements,
            sensor.n_partitions,
            sensor.shift,
            len(sensor.learned),
            len(self.basis_axes),
            type_code(layout.dtype),
            _SEEDED if custom is None else type_code(custom.dtype),
            _FLAT * layout.flat + _WEIGHTED * (sensor.weights is not None),
            sensor.seed,
            sensor.noise_variance,
            self.base,
            self.unit,
        )
        metadata = b"" if layout.metadata == "{}" else layout.metadata.encode()
        if len(metadata) > MAX_METADATA:
            raise InputError(f"The metadata is over {MAX_METADATA:,} bytes; drop some of it.")
        arrays = b"" if sensor.weights is None else raw(sensor.weights, "f4")
        arrays += b"" if custom is None else raw(custom, custom.dtype)
        writer = SymbolWriter()
        learned = sensor.learned.reshape(-1, layout.n_bands)
        writer.spectra(np.vstack([self.offset_codes, learned, self.basis_axes]))
        return head + deflated(metadata) + deflated(arrays) + writer.finish()

    @classmethod
    def parse(cls, payload: bytes) -> "Setup":
        try:
            return cls._parse(Fields(payload))
        except (InputError, UnicodeError) as error:
            raise StreamError(f"it is out of range ({str(error).split(';')[0]})") from None

    @classmethod
    def _parse(cls, fields: Fields) -> "Setup":
        n_rows, n_columns, *counts, code, custom_code, flags, seed, noise, base, unit = (
            fields.unpack(_HEAD)
        )
        n_bands, n_measurements, n_partitions, shift, n_learned, n_guides = counts
        dtype = sample_type(code)
        check_cube((max(1, n_rows), n_columns, n_bands), dtype)
        sizes = n_bands, n_measurements, n_partitions, shift, seed
        Sensor(*sizes)  # Its limits hold before anything is allocated.
        ensure(flags <= _FLAT + _WEIGHTED and (n_columns == 1 or not flags & _FLAT), "bad flags")
        ensure(shift < n_partitions, "its partition pattern is out of range")
        ensure(noise >= 0 and abs(base) + abs(unit) + noise**0.5 < MAX_MAGNITUDE, "bad offsets")
        metadata = fields.inflated(MAX_METADATA).rest().decode() or "{}"
        arrays = fields.inflated(4 * n_bands + 8 * n_partitions * n_bands * n_measurements)
        weights = check_weights(arrays.array(n_bands, "f4"), n_bands) if flags & _WEIGHTED else None
        custom = None
        if custom_code != _SEEDED:
            ensure(not n_learned and weights is None, "it mixes two kinds of sensor")
            custom = arrays.array(n_partitions * n_bands * n_measurements, sample_type(custom_code))
            custom = custom.astype(np.float64).reshape(n_partitions, n_bands, n_measurements)
        ensure(not arrays, "its arrays are longer than its header says")
        ensure(n_learned + n_guides <= n_measurements, "it has more axes than measurements")
        reader = SymbolReader(fields.rest())
        spectra = reader.spectra(1 + n_learned + n_guides, n_bands)
        reader.finish()
        sensor = Sensor(*sizes, spectra[1 : 1 + n_learned], weights, custom, noise)
        if custom is not None:
            check_rank(sensor)
            ensure(sensor.projection.n_learned + n_guides <= n_measurements, "too many axes")
        layout = Layout(n_rows, n_columns, n_bands, dtype, bool(flags & _FLAT), metadata)
        return cls(layout, sensor, base, unit, spectra[0], spectra[1 + n_learned :])


def _narrowest(matrices: Array) -> Array:
    """Masks and fixed-point matrices need far fewer than eight bytes an entry."""
    with np.errstate(invalid="ignore"):
        candidates = (matrices.astype(dtype) for dtype in ("i1", "i2", "f4", "f8"))
        return next(narrow for narrow in candidates if np.array_equal(narrow, matrices))
