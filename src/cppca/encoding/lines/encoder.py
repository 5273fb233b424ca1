"""The encoder of a push-broom sensor: lines in, bytes out, in one pass and bounded memory."""

import math
import zlib
from typing import Any

import numpy as np
import numpy.typing as npt

from cppca.arrays import Array
from cppca.checks import (
    MAX_BANDS,
    MAX_COLUMNS,
    MAX_ROW_SAMPLES,
    check_cube,
    positive_number,
    real_array,
    whole_number,
)
from cppca.cube.metadata import Metadata
from cppca.cube.validity import Validity
from cppca.encoding.lines.setups import MAX_STEP, ExactLines, LineCoder, LossyLines, StripBudget
from cppca.encoding.lines.steering import Steering
from cppca.encoding.lines.tiling import CodedTile, least_packet
from cppca.encoding.lossy.basis import choose_basis
from cppca.encoding.sensors import PriorLike, SensorOptions
from cppca.encoding.targets import Bound, MaxError, choose_target
from cppca.errors import InputError
from cppca.modes import Coding, Mode
from cppca.parallel.blas import single_threaded_blas
from cppca.quality import EXACT, ErrorSums, SignalSums, summarise
from cppca.sensing.layout import Layout
from cppca.stream.container.ending import END_SIZE
from cppca.stream.container.packets import MAX_PAYLOAD
from cppca.stream.container.writer import StreamWriter, setup_size
from cppca.stream.v2.setup import LossySetup

# By default a strip holds at least this many pixels, to pay for its headers.
_STRIP_PIXELS = 512
# What a packet's header can count.
_MOST_LINES = (1 << 16) - 1
# A setup is sent again after this many times its size, then four times as many, up to the most.
# So a short pass has a copy in its middle, and a long one spends under 2% on them.
_FIRST_SPACING, _MOST_SPACING = 8, 64
# Bytes of a budget that no setup may take, since a last strip may be short of its header's worth.
_RESERVE = 256


class StreamEncoder:
    """Feed it lines with `push`, send on the bytes that it returns, and end with `finish`.

    With no target nothing is lost. Otherwise give `max_error`, or `bits_per_sample`, or a
    `subrate` with either a `step` or `bits_per_sample`.

    Parameters
    ----------
    n_columns, n_bands, dtype
        A line is (n_columns, n_bands) samples of this type.
    max_error
        No valid sample is off by more than this: a number, one for each band, or "noise" for
        each band's noise as the first strip shows it.
    bits_per_sample
        The bytes so far never exceed bits_per_sample × samples so far / 8 + `allowance`.
    subrate, step
        Keep round(subrate × bands) random projections of each pixel, and quantise them with this
        step, in the units of the samples.
    design, seed, n_partitions, weights
        As for `encode`; the weights are numbers.
    prior
        At a subrate: a `Prior` or its path, or "self" to steer by the sensor's own measurements.
    latency
        The lines that are held before their bytes come out; by default about 16.
    packet_bytes
        The most that a packet may take. Each decodes alone, so a loss costs only its pixels.
    metadata
        Wavelengths, the no-data value and so on, as `Metadata`.

    Attributes
    ----------
    latency, allowance
        In lines, and the bytes that headers may take beyond a budget.

    Examples
    --------
    >>> import cppca, numpy as np
    >>> scene = np.asarray(cppca.synthetic_scene(32, 40, 20))
    >>> encoder = cppca.StreamEncoder(40, 20, "int16", max_error=2, latency=8, packet_bytes=1024)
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
        design: str | None = None,
        prior: PriorLike = None,
        weights: Any = None,
        seed: int = 0,
        n_partitions: int | None = None,
        latency: int | None = None,
        packet_bytes: int | None = None,
        metadata: Metadata | None = None,
    ) -> None:
        n_columns = whole_number("n_columns", n_columns, 1, MAX_COLUMNS)
        n_bands = whole_number("n_bands", n_bands, 1, MAX_BANDS)
        try:
            sample_type = np.dtype(dtype).newbyteorder("=")
        except TypeError:
            raise InputError(f"dtype is {dtype!r}; give a NumPy type such as 'uint16'.") from None
        check_cube((1, n_columns, n_bands), sample_type)
        metadata = (metadata or Metadata()).checked_for(n_bands, sample_type)
        self._layout = layout = Layout(
            0, n_columns, n_bands, sample_type, False, metadata.to_json()
        )
        self._validity, self._packet_bytes = Validity(metadata), packet_bytes
        latency = layout.strip_height(_STRIP_PIXELS) if latency is None else latency
        most = min(_MOST_LINES, MAX_ROW_SAMPLES // (n_columns * n_bands))
        self.latency = whole_number("latency", latency, 1, most)

        lossy = {"bits_per_sample": bits_per_sample, "subrate": subrate, "step": step}
        projected = subrate is not None or step is not None
        target = choose_target(n_bands, projected, max_error=max_error, **lossy)
        exact = isinstance(target, Bound)
        if not exact and ((step is None) == (bits_per_sample is None) or (step and not subrate)):
            raise InputError(
                "Give a subrate with either a step or bits_per_sample; or bits_per_sample alone; "
                "or max_error; or none of these, to lose nothing."
            )
        options = SensorOptions(subrate, design, seed, n_partitions, prior, weights)
        if options.self_prior and not options.compressive(n_bands):
            raise InputError("prior='self' steers random projections; give a subrate under 1.")
        options = options.for_stream(n_bands, metadata.nanometres())
        steering = Steering(n_bands, options) if options.self_prior else None
        self.sensor = steering.sensor if steering else options.build(n_bands)
        if packet_bytes is not None:
            n_planes = 0 if exact else self.sensor.n_measurements
            least = least_packet(layout, n_planes, 0 if exact else len(self._validity.bad_bands))
            if whole_number("packet_bytes", packet_bytes, 1, MAX_PAYLOAD) < least:
                raise InputError(
                    f"packet_bytes is too small to hold one pixel; give at least {least}."
                )
        self._coder: LineCoder
        self.allowance = 0
        if isinstance(target, Bound):
            self._coder = ExactLines(layout, self._validity, packet_bytes, target.bounds)
        else:
            step = None if step is None else positive_number("step", step, MAX_STEP)
            self._coder = LossyLines(
                layout, self._validity, packet_bytes, steering or self.sensor, target, step
            )
            basis = choose_basis(self.sensor, np.zeros(n_bands), np.eye(n_bands), MAX_STEP, 1)
            bare = LossySetup(layout, "", self.sensor, basis).payload
            # Two bare setups, a rough mean spectrum in each, and the first strip's headers.
            self.allowance = 2 * setup_size(bare, packet_bytes) + 32 * n_bands + 1024
        self._line_bytes = (bits_per_sample or math.inf) * n_columns * n_bands / 8

        self._held: list[Array] = []
        self._pending = bytearray()
        self._writer: StreamWriter | None = None
        self._setup, self._spacing, self._copied_at = b"", _FIRST_SPACING, 0
        self._sums: tuple[SignalSums, ErrorSums] | None = None
        self._open = self._unfinished = True

    @property
    def n_lines(self) -> int:
        """The lines that were taken, less any that an error kept from being coded."""
        return (self._writer.n_rows if self._writer else 0) + len(self._held)

    @property
    def guarantee(self) -> str:
        """What the decoded samples can be trusted to be, in a sentence."""
        if isinstance(self._coder, ExactLines):
            return Coding(Bound(self._coder.bounds).mode, self._coder.bounds).guarantee
        return Coding(Mode.TRANSFORM if self.sensor.invertible else Mode.COMPRESSIVE).guarantee

    def push(self, lines: Any) -> bytes:
        """Take one (cols, bands) line or a (lines, cols, bands) block. Return finished bytes."""
        if not self._open:
            raise InputError("This stream is finished; make a new StreamEncoder for another.")
        block = self._checked(lines)
        check_cube((self.n_lines + len(block), *block.shape[1:]), block.dtype)
        for line in block:
            self._held.append(line.astype(self._layout.dtype))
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
        quality = summarise(*self._sums, self._validity.bad_bands) if self._sums else None
        if isinstance(self._coder, ExactLines):
            quality = quality or EXACT
        return self._take() + writer.setup() + writer.end(quality)

    def _take(self) -> bytes:
        data, self._pending = bytes(self._pending), bytearray()
        return data

    def _checked(self, lines: Any) -> Array:
        layout = self._layout
        if np.ma.is_masked(lines):
            if self._validity.nodata is None and layout.dtype.kind != "f":
                raise InputError("Masked integer lines need metadata=Metadata(nodata=...).")
            lines = lines.filled(np.nan if self._validity.nodata is None else self._validity.nodata)
        block = real_array("lines", lines)
        block = block[None] if block.ndim == 2 else block
        if block.shape[1:] != layout.shape[1:] or not np.can_cast(block.dtype, layout.dtype):
            raise InputError(
                f"The lines are {block.dtype} of shape {block.shape}; give {layout.dtype} of "
                f"shape {layout.shape[1:]}, or a stack of those."
            )
        return block

    @single_threaded_blas()
    def _flush(self) -> None:
        block, stop = np.array(self._held), self.n_lines
        self._held, self._open = [], False  # After an error below, only `finish` is left.
        share, credit = self._line_bytes * len(block), self._credit(stop)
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
            spent = self._writer.n_bytes + setup_size(self._setup, self._packet_bytes)
        return self._line_bytes * n_lines + self.allowance - END_SIZE - spent

    def _send(self, block: Array, tiles: list[CodedTile], n_lines: int) -> None:
        assert self._coder.encoder
        setup = self._coder.encoder.setup.payload
        if not self._writer:
            identity = zlib.crc32(block.tobytes(), zlib.crc32(setup))
            self._writer = StreamWriter(identity, packet_bytes=self._packet_bytes)
        writer = self._writer
        renewed = setup is not self._setup
        if renewed:
            self._pending += writer.setup() if self._setup else b""
            writer.use(setup)
        for number, (rows, columns, payload, _) in enumerate(tiles):
            self._pending += writer.tile(rows, columns, payload)
            if renewed and not number:  # The very first bytes of a pass are the likeliest lost.
                self._pending += writer.setup()
                self._setup, self._copied_at = setup, writer.n_bytes
        size = setup_size(setup, self._packet_bytes)
        due = writer.n_bytes - self._copied_at >= self._spacing * size
        if due and size <= self._credit(n_lines) - _RESERVE:
            self._pending += writer.setup()
            self._spacing, self._copied_at = min(4 * self._spacing, _MOST_SPACING), writer.n_bytes
