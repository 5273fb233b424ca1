"""Version 1's setup: everything that strips need besides their own data."""

import struct
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cppca.arrays import Array
from cppca.checks import check_cube
from cppca.modes import Mode
from cppca.sensing.layout import Layout
from cppca.sensing.matrices import rotate_towards
from cppca.sensing.measurements import check_rank
from cppca.sensing.sensor import Sensor, check_weights
from cppca.sensing.strips import Projection, Strip
from cppca.stream.fields import MAX_MAGNITUDE, MAX_METADATA, Fields, ensure, sample_type
from cppca.stream.v1.entropy import SymbolReader
from cppca.stream.v1.payloads import unpack_strip

_HEAD = struct.Struct("<II6H2s2sBQddd")
_FLAT, _WEIGHTED = 1, 2
_SEEDED = b"\0\0"


@dataclass(frozen=True, eq=False)
class Version1Setup:
    """The sensor, and the basis in which its measurements are coded."""

    layout: Layout
    sensor: Sensor
    #: The offset spectrum is base + unit × offset_codes, which are (bands,) integers.
    base: float
    unit: float
    offset_codes: Array
    #: (axes, bands) integers that the random directions are turned to follow.
    basis_axes: Array
    companions = ""
    #: Even with every band, the matrices are random.
    direct = False

    @cached_property
    def projection(self) -> Projection:
        plain = self.sensor.projection
        matrices = rotate_towards(plain.matrices, plain.n_learned, self.basis_axes)
        return plain.with_basis(matrices, self.base + self.unit * self.offset_codes)

    @property
    def mode(self) -> Mode:
        return Mode.TRANSFORM if self.sensor.invertible else Mode.COMPRESSIVE

    def unpack(self, payload: bytes, rows: range, columns: range) -> tuple[Strip, float]:
        return unpack_strip(payload, rows, self.layout, self.sensor, self.projection)


def parse_setup(payload: bytes) -> Version1Setup:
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
    arrays = fields.inflated(4 * n_bands + 8 * n_partitions * n_bands * n_measurements)
    weights = check_weights(arrays.array(n_bands, "f4"), n_bands) if flags & _WEIGHTED else None
    custom = None
    if custom_code != _SEEDED:
        ensure(not n_learned and weights is None, "it mixes two kinds of sensor")
        custom = arrays.array(n_partitions * n_bands * n_measurements, sample_type(custom_code))
        custom = custom.astype(np.float64).reshape(n_partitions, n_bands, n_measurements)
    ensure(not arrays, "its arrays are longer than its header says")
    ensure(n_learned + n_axes <= n_measurements, "it has more axes than measurements")
    reader = SymbolReader(fields.rest())
    spectra = reader.spectra(1 + n_learned + n_axes, n_bands)
    reader.finish()
    sensor = Sensor(*sizes, spectra[1 : 1 + n_learned], weights, custom, noise)
    if custom is not None:
        check_rank(sensor)
        ensure(sensor.projection.n_learned + n_axes <= n_measurements, "too many axes")
    layout = Layout(n_rows, n_columns, n_bands, dtype, bool(flags & _FLAT), metadata)
    return Version1Setup(layout, sensor, base, unit, spectra[0], spectra[1 + n_learned :])
