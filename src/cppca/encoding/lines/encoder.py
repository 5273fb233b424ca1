"""The encoder of a push-broom sensor: lines in, bytes out, in one pass and bounded memory."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from cppca.arrays import Array
from cppca.checks import MAX_BANDS, MAX_COLUMNS, MAX_ROW_SAMPLES, check_cube, whole_number
from cppca.cube.metadata import Metadata
from cppca.cube.validity import Validity
from cppca.decoding.camera_files import open_sensor
from cppca.decoding.models import ModelLike
from cppca.encoding.detector import given_tables
from cppca.encoding.lines.lossy import LossyAim, LossyLines, MeasuredLines
from cppca.encoding.lines.setups import ExactLines, LineCoder, StripBudget
from cppca.encoding.lines.steering import Steering
from cppca.encoding.lines.tiling import CodedTile, Downlink
from cppca.encoding.sensors import PriorLike, SensorOptions
from cppca.encoding.targets import LossyTarget, MaxError, choose_target
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.formats.spectra import per_band
from cppca.modes import Coding, Mode, exact_mode
from cppca.parallel.blas import single_threaded_blas
from cppca.quality import EXACT, ErrorSums, SignalSums, summarise
from cppca.sensing.layout import Layout
from cppca.sensing.sensor import Sensor
from cppca.stream.container.packets import HEADER_SIZE, MAX_PAYLOAD
from cppca.stream.container.summary import END_SIZE
from cppca.stream.container.writer import StreamWriter, setup_size

# By default a strip holds at least this many pixels, to pay for its headers.
_STRIP_PIXELS = 512
# What a packet's header can count.
_MOST_LINES = (1 << 16) - 1
# A setup is sent again after this many times its size, then four times as many, up to the most.
# So a short pass has a copy in its middle, and a long one spends under 2% on them.
_FIRST_SPACING, _MOST_SPACING = 8, 64
# Bytes of a budget that no setup may take, since a last strip may be short of its header's worth.
_RESERVE = 256
# What a tile of one pixel needs besides its samples, and for each. Wider ones seldom hold more.
_TILE_BYTES, _SAMPLE_BYTES = 80, 4


@dataclass
class _Copies:
    """Of the setup or the tables in use. One follows their first tile, and one their last."""

    source: object = None
    size: int = 0
    write: Callable[[], bytes] = bytes
    #: The stream's size after the latest copy, and how many times their size may come between.
    sent_at: int = 0
    spacing: int = _FIRST_SPACING

    def replace(self, source: object, size: int, write: Callable[[], bytes]) -> bytes:
        """Gives the last copy of what was in use."""
        last = self.write()
        self.source, self.size, self.write = source, size, write
        return last


class StreamEncoder:
    """Feed it lines with `push`, send on the bytes that it returns, and end with `finish`.

    With no target nothing is lost. Otherwise give `max_error`; or `step` or `bits_per_sample`, with
    or without a `subrate`. `from_sensor` makes an encoder for values that are measured already.

    Args:
        n_columns, n_bands, dtype: A line is (n_columns, n_bands) samples of this type.
        max_error: No valid sample is off by more than this: a number, one for each band, a
            percentage such as "1%", or "noise".
        bits_per_sample: The bytes so far never exceed bits_per_sample × samples so far / 8 +
            `allowance`.
        step: A steady quality: the quantiser's step, in the units of the samples. It adds an RMS
            error of about 0.3 step or less.
        subrate: Keep only round(subrate × bands) random projections of each pixel.
        model: With a step or a budget: a `SceneModel` or its path, so that nothing is fitted on
            board. One of the wrong scene makes a step cost more bytes.
        design, seed, n_partitions, weights: As for `encode`; the weights are numbers.
        prior: At a subrate: a `Prior` or its path, or "self" to steer by the measurements.
        dark, gain: For raw counts, the detector's (columns, bands) tables or their paths, as for
            `encode`. Without them, a subrate or a model, tables are learned as the lines come, if
            they pay.
        latency: The lines that are held before their bytes come out; by default about 16.
        packet_bytes: The most that a packet may take. Each decodes alone, so losses stay small.
        metadata: Wavelengths, the no-data value and so on, as `Metadata`.

    Attributes:
        latency, allowance: In lines, and the bytes that headers and given tables may take beyond a
            budget.

    Examples:
        >>> import cppca, numpy as np
        >>> scene = np.asarray(cppca.synthetic_scene(32, 40, 20))
        >>> encoder = cppca.StreamEncoder(40, 20, "int16", max_error=2, packet_bytes=1024)
        >>> downlink = b"".join(encoder.push(line) for line in scene) + encoder.finish()
        >>> int(np.abs(cppca.decode(downlink) - scene).max())
        2
    """

    @single_threaded_blas()
    def __init__(
        self,
        n_columns: int,
        n_bands: int,
        dtype: npt.DTypeLike,
        *,
        max_error: MaxError | None = None,
        bits_per_sample: float | None = None,
        subrate: float | None = None,
        step: float | None = None,
        model: ModelLike | None = None,
        design: str | None = None,
        prior: PriorLike = None,
        weights: Any = None,
        seed: int = 0,
        n_partitions: int | None = None,
        dark: Any = None,
        gain: Any = None,
        latency: int | None = None,
        packet_bytes: int | None = None,
        metadata: Metadata | None = None,
    ) -> None:
        aim = LossyAim(bits_per_sample, step, model)
        asked = aim._asdict() | {"subrate": subrate}
        lossy = any(value is not None for value in asked.values())
        link = self._start(n_columns, n_bands, dtype, latency, metadata, packet_bytes)
        n_bands, wavelengths = link.layout.n_bands, link.validity.metadata.nanometres()
        max_error = per_band(max_error, "max_error", n_bands, wavelengths)
        target = choose_target(n_bands, lossy, max_error=max_error, **asked)
        options = SensorOptions(subrate, design, seed, n_partitions, prior, weights)
        if options.self_prior and not options.compressive(n_bands):
            raise InputError("prior='self' steers random projections; give a subrate under 1.")
        if options.self_prior and model is not None:
            raise InputError("prior='self' fits on board, which a model is to spare; choose one.")
        options = options.for_stream(n_bands, wavelengths)
        steering = Steering(n_bands, options) if options.self_prior else None
        self.sensor = steering.sensor if steering else options.build(n_bands)
        given = given_tables(dark, gain, link.layout.shape[1:], exact=not lossy)
        self._coder: LineCoder
        if not isinstance(target, LossyTarget):
            self._coder = ExactLines(link, given, target)
        else:
            self._coder = LossyLines(link, given, steering or self.sensor, aim)

    @classmethod
    @single_threaded_blas()
    def from_sensor(
        cls,
        sensor: Sensor | PathLike,
        n_columns: int,
        *,
        bits_per_sample: float | None = None,
        step: float | None = None,
        model: ModelLike | None = None,
        latency: int | None = None,
        packet_bytes: int | None = None,
        metadata: Metadata | None = None,
    ) -> "StreamEncoder":
        """An encoder for hardware that takes the measurements itself. It decodes to float32.

        Push lines of (n_columns, K) values. Floats are `spectrum @ sensor.matrices[partition]`, and
        a NaN or a masked value is filled in from the pixel's others. Integers are the sums of the
        `fixed_matrices` that `export_sensor` writes.

        Args:
            sensor (Sensor or path): What `make_sensor` returned, whose fixed-point matrices then
                have 16 bits; or the .npz of `export_sensor`, or one with a camera's own `matrices`.
            n_columns, bits_per_sample, step, model, latency, packet_bytes, metadata: As for the
                class. A budget counts the samples of the decoded cube.

        Examples:
            >>> import cppca, numpy as np
            >>> scene = np.asarray(cppca.synthetic_scene(32, 40, 20))
            >>> sensor = cppca.make_sensor(20, subrate=0.3)
            >>> matrices = sensor.matrices[sensor.assignment(0, 32, 40)]
            >>> values = np.einsum("rcb,rcbk->rck", scene, matrices)
            >>> encoder = cppca.StreamEncoder.from_sensor(sensor, 40, step=8)
            >>> cppca.decode(encoder.push(values) + encoder.finish()).shape
            (32, 40, 20)
        """
        self = cls.__new__(cls)
        sensors, scale = open_sensor(sensor)
        self.sensor, n_bands = sensors[0], sensors[0].n_bands
        link = self._start(n_columns, n_bands, np.float32, latency, metadata, packet_bytes)
        if link.validity.bad_bands.size:
            raise InputError("The sensor has mixed in the bands flagged bad; leave the flags out.")
        self._coder = MeasuredLines(link, sensors, scale, LossyAim(bits_per_sample, step, model))
        return self

    def _start(
        self, n_columns: int, n_bands: int, dtype: Any, latency: Any, metadata: Any, packets: Any
    ) -> Downlink:
        """Check the lines and the size of the packets, and begin with none."""
        n_columns = whole_number("n_columns", n_columns, 1, MAX_COLUMNS)
        n_bands = whole_number("n_bands", n_bands, 1, MAX_BANDS)
        try:
            sample_type = np.dtype(dtype).newbyteorder("=")
        except TypeError:
            raise InputError(f"dtype is {dtype!r}; give a NumPy type such as 'uint16'.") from None
        check_cube((1, n_columns, n_bands), sample_type)
        metadata = (metadata or Metadata()).checked_for(n_bands, sample_type)
        layout = Layout(0, n_columns, n_bands, sample_type, False, metadata.to_json())
        if packets is not None:
            packets = whole_number("packet_bytes", packets, 1, MAX_PAYLOAD)
            least = HEADER_SIZE + _TILE_BYTES + n_bands * min(sample_type.itemsize, _SAMPLE_BYTES)
            if packets < least:
                raise InputError(f"packet_bytes cannot hold one pixel; give at least {least}.")
        latency = layout.strip_height(_STRIP_PIXELS) if latency is None else latency
        most = min(_MOST_LINES, MAX_ROW_SAMPLES // (n_columns * n_bands))
        self.latency = whole_number("latency", latency, 1, most)
        self._held: list[Array] = []
        self._pending = bytearray()
        self._writer: StreamWriter | None = None
        self._copies = _Copies(), _Copies()
        self._sums: tuple[SignalSums, ErrorSums] | None = None
        self._open = self._unfinished = True
        self._link = Downlink(layout, Validity(metadata), packets)
        return self._link

    @property
    def allowance(self) -> int:
        return self._coder.allowance

    @property
    def n_lines(self) -> int:
        """The lines that were taken, less any that an error kept from being coded."""
        return (self._writer.n_rows if self._writer else 0) + len(self._held)

    @property
    def guarantee(self) -> str:
        """What the decoded samples can be trusted to be, in a sentence."""
        if isinstance(self._coder, ExactLines):
            return Coding(exact_mode(self._coder.bounds), self._coder.bounds).guarantee
        return Coding(Mode.TRANSFORM if self.sensor.invertible else Mode.COMPRESSIVE).guarantee

    def push(self, lines: Any) -> bytes:
        """Take one (cols, bands) line or a (lines, cols, bands) block. Return finished bytes."""
        if not self._open:
            raise InputError("This stream is finished; make a new StreamEncoder for another.")
        block = self._coder.checked(lines)
        check_cube((self.n_lines + len(block), *self._link.layout.shape[1:]), block.dtype)
        for line in block:
            self._held.append(line.astype(self._coder.dtype, order="C"))
            if len(self._held) == self.latency:
                self._flush()
        return self._take()

    def finish(self) -> bytes:
        """Return the last bytes. After an error, they close the stream as far as it was coded."""
        if not self._unfinished:
            raise InputError("This stream is finished; make a new StreamEncoder for another.")
        if self._held:
            self._flush()
        if not (writer := self._writer):
            raise InputError("No line was coded, so there is no stream; push at least one.")
        self._open = self._unfinished = False
        quality = summarise(*self._sums, self._link.validity.bad_bands) if self._sums else None
        if isinstance(self._coder, ExactLines):
            quality = quality or EXACT
        last_copies = b"".join(copies.write() for copies in self._copies)
        return self._take() + last_copies + writer.end(quality)

    def _take(self) -> bytes:
        data, self._pending = bytes(self._pending), bytearray()
        return data

    @single_threaded_blas()
    def _flush(self) -> None:
        block, stop = np.array(self._held), self.n_lines
        self._held, self._open = [], False  # After an error below, only `finish` is left.
        share, credit = self._coder.line_bytes * len(block), self._credit(stop)
        # A leaky bucket: overspending is recovered from later strips, and savings are spent slowly.
        owed = min(max(self.allowance + share - credit, -share / 4), share / 16)
        budget = StripBudget(share - owed, credit, credit - share / 2 - _RESERVE)
        budget = budget if math.isfinite(share) else StripBudget()
        tiles = self._coder.code(stop - len(block), block, budget)
        self._send(block, tiles, stop)
        for signal, errors in ((tile.cost.signal, tile.cost.errors) for tile in tiles):
            if signal and errors:
                if self._sums:
                    signal, errors = self._sums[0] + signal, self._sums[1] + errors
                self._sums = signal, errors
        self._open = True

    def _credit(self, n_lines: int) -> float:
        """The bytes that may still be spent by this line, with the closing packets paid for."""
        spent = 0
        if self._writer:
            spent = self._writer.n_bytes + sum(copies.size for copies in self._copies)
        return self._coder.line_bytes * n_lines + self.allowance - END_SIZE - spent

    def _send(self, block: Array, tiles: list[CodedTile], n_lines: int) -> None:
        assert self._coder.encoder
        setup = self._coder.encoder.setup.payload
        if not self._writer:
            identity = zlib.crc32(block.tobytes(), zlib.crc32(setup))
            self._writer = StreamWriter(identity, packet_bytes=self._link.packet_bytes)
        writer, parcel = self._writer, self._coder.tables.parcel
        setups, tables = self._copies
        renewed = []
        if setup is not setups.source:
            size = setup_size(setup, self._link.packet_bytes)
            self._pending += setups.replace(setup, size, writer.setup)
            writer.use(setup)
            renewed.append(setups)
        if parcel and parcel is not tables.source:
            write = partial(writer.tables, parcel.stored.identity, parcel.pieces)
            self._pending += tables.replace(parcel, parcel.size, write)
            renewed.append(tables)
        for rows, columns, payload, _ in tiles:
            self._pending += writer.tile(rows, columns, payload)
            for copies in renewed:  # The very first bytes of a pass are the likeliest lost.
                self._pending += copies.write()
                copies.sent_at = writer.n_bytes
            renewed = []
        for copies in self._copies:
            due = writer.n_bytes - copies.sent_at >= copies.spacing * copies.size
            if due and 0 < copies.size <= self._credit(n_lines) - _RESERVE:
                self._pending += copies.write()
                copies.spacing = min(4 * copies.spacing, _MOST_SPACING)
                copies.sent_at = writer.n_bytes
