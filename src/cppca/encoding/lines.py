"""The encoder of a push-broom sensor: lines in, bytes out, in one pass and bounded memory."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from cppca.arrays import MAX_BANDS, MAX_COLUMNS, Array, check_cube
from cppca.cube.metadata import Metadata
from cppca.encoding.forecast import Forecast
from cppca.encoding.sample import Sample, Screen
from cppca.encoding.search import Trial, find_step
from cppca.encoding.sensors import PriorLike, prior_covariance, sensor_for
from cppca.encoding.strip_encoder import StripCost, StripEncoder
from cppca.encoding.study import Study
from cppca.encoding.targets import choose_target
from cppca.errors import InputError, TargetError
from cppca.options import positive_number, whole_number
from cppca.sensing.layout import Layout
from cppca.sensing.sensor import check_weights, real_array
from cppca.stream.packets import HEADER_SIZE
from cppca.stream.v1.setup import Setup
from cppca.stream.writer import END_SIZE, StreamWriter, setup_size

MAX_STEP = 1e30
_FEWEST_PIXELS = 512
# A basis is designed to pay for itself over this many strips, and is renewed in any case
# once its strips are this many times its size, which also repeats what is essential.
_HORIZON, _LIFETIME = 6, 128


class StreamEncoder:
    """Feed it lines with `push`, send on the bytes that it returns, and end with `finish`.

    Give a `subrate` and a quantiser `step` in the units of the samples, or `bits_per_sample`,
    with which the subrate is 1 unless given. With a budget, the bytes so far never exceed
    bits_per_sample × samples so far / 8 + `allowance`. Bytes come out every `latency` lines.
    """

    def __init__(
        self,
        n_columns: int,
        n_bands: int,
        dtype: npt.DTypeLike,
        *,
        subrate: float | None = None,
        step: float | None = None,
        bits_per_sample: float | None = None,
        prior: PriorLike = None,
        weights: Any = None,
        seed: int = 0,
        n_partitions: int | None = None,
        metadata: Metadata | None = None,
    ) -> None:
        if (step is None) == (bits_per_sample is None) or (step is not None and subrate is None):
            raise InputError("Give either a subrate and a step, or bits_per_sample.")
        n_columns = whole_number("n_columns", n_columns, 1, MAX_COLUMNS)
        n_bands = whole_number("n_bands", n_bands, 1, MAX_BANDS)
        try:
            sample_type = np.dtype(dtype).newbyteorder("=")
        except TypeError:
            raise InputError(f"dtype is {dtype!r}; give a NumPy type such as 'uint16'.") from None
        check_cube((1, n_columns, n_bands), sample_type)
        metadata = (metadata or Metadata()).fitted(n_bands, sample_type)
        self._layout = Layout(0, n_columns, n_bands, sample_type, False, metadata.to_json())
        self._rules = Screen.of(metadata)
        weights = None if weights is None else check_weights(weights, n_bands)
        covariance = prior_covariance(prior, n_bands, metadata.nanometres(), weights)
        options = {"seed": seed, "n_partitions": n_partitions, "weights": weights}
        self.sensor = sensor_for(n_bands, 1 if subrate is None else subrate, covariance, **options)
        self._step = 0.0 if step is None else positive_number("step", step, MAX_STEP)

        #: The number of lines that are held before their bytes come out.
        self.latency = self._layout.strip_height(_FEWEST_PIXELS)
        bare = Setup(self._layout, self.sensor, 0, 1, np.zeros(n_bands), np.zeros((0, n_bands)))
        #: The bytes that headers may take beyond a budget.
        self.allowance = 2 * setup_size(bare) + 32 * n_bands + 1024
        self._lines = np.empty((self.latency, n_columns, n_bands), sample_type)
        self._n_held = 0
        self._writer: StreamWriter | None = StreamWriter(repeat=False)
        self._encoder: StripEncoder | None = None
        self._target, self._bits = choose_target(bits_per_sample, None), bits_per_sample
        #: The bytes that may still be spent. The allowance is a loan, which strips pay back.
        self._credit = self.allowance - END_SIZE if bits_per_sample else math.inf
        #: Of the basis in use: its bytes so far, and the variance that it left unexplained.
        self._basis_bytes, self._stray = 0, 0.0

    def push(self, lines: Any) -> bytes:
        """Take one (cols, bands) line or a (lines, cols, bands) block. Return finished bytes."""
        writer, block = self._open_writer(), self._checked(lines)
        check_cube((writer.n_rows + self._n_held + len(block), *block.shape[1:]), block.dtype)
        output = []
        for line in block:
            self._lines[self._n_held] = line
            self._n_held += 1
            if self._n_held == self.latency:
                output.append(self._flush(writer))
        return b"".join(output)

    def finish(self) -> bytes:
        """Return the last bytes. A stream without them can only be salvaged."""
        writer = self._open_writer()
        if not writer.n_rows + self._n_held:
            raise InputError("No line was given, so there is no stream; push at least one.")
        output = self._flush(writer) if self._n_held else b""
        self._writer = None
        return output + writer.finish()

    def _open_writer(self) -> StreamWriter:
        if self._writer is None:
            raise InputError("This stream is finished; make a new StreamEncoder for another.")
        return self._writer

    def _checked(self, lines: Any) -> Array:
        layout = self._layout
        if np.ma.is_masked(lines):
            if self._rules.nodata is None and layout.dtype.kind != "f":
                raise InputError("Masked integer lines need metadata=Metadata(nodata=...).")
            lines = lines.filled(np.nan if self._rules.nodata is None else self._rules.nodata)
        block = real_array("lines", lines)
        block = block[None] if block.ndim == 2 else block
        if block.shape[1:] != layout.shape[1:] or not np.can_cast(block.dtype, layout.dtype):
            raise InputError(
                f"The lines are {block.dtype} of shape {block.shape}; give {layout.dtype} of "
                f"shape {layout.shape[1:]}, or a stack of those."
            )
        return block

    def _flush(self, writer: StreamWriter) -> bytes:
        block, first_row = self._lines[: self._n_held], writer.n_rows
        self._n_held, self._writer = 0, None  # An error below ends the stream.
        share = (self._bits or 0) * block.size / 8
        coded = {}
        if self._encoder:
            coded[self._step] = self._encoder.code(first_row, block, self._step)
        if (not coded or self._is_stale(coded[self._step][1])) and self._renew(first_row, block):
            coded = {}
        encoder = self._encoder
        assert encoder
        most = self._credit + share - HEADER_SIZE
        aim = share - min(max(self.allowance - self._credit, -share / 4), share / 12) - HEADER_SIZE

        def attempt(step: float) -> Trial:
            coded[step] = coded.get(step) or encoder.code(first_row, block, step)
            return Trial(coded[step][1].size, 0.93 * min(aim, most), min(1.05 * aim, most))

        if self._bits:
            self._step = find_step(attempt, self._step, self._slope, self._steps)
        size = attempt(self._step).cost
        if size > most:
            raise TargetError(
                f"The masks and headers of these lines alone take {size:,} bytes, which is over "
                f"the budget; it needs {8 * size / block.size:.3g} bits per sample here."
            )
        payload, cost = coded[self._step]
        if not self._basis_bytes:
            self._stray = cost.stray / max(1, cost.n_sensed)
        self._credit, self._writer = most - size, writer
        self._basis_bytes += cost.size
        return writer.strip(encoder.setup, range(first_row, first_row + len(block)), payload)

    def _is_stale(self, cost: StripCost) -> bool:
        """Whether a new basis would pay, because the scene has moved away from the old one."""
        assert self._encoder
        setup = self._encoder.setup
        n_stray = self.sensor.n_measurements - len(self.sensor.learned) - len(setup.basis_axes)
        then, now = (
            Forecast(np.full(n_stray, stray / max(1, n_stray))).bits(cost.step)
            for stray in (self._stray * 1.2, cost.stray / max(1, cost.n_sensed))
        )
        wasted = (now - then) * cost.n_sensed / 8
        return max(wasted, self._basis_bytes / _LIFETIME) > setup_size(setup)

    def _renew(self, first_row: int, block: Array) -> bool:
        """Choose a basis from this strip's measurements, if there are the bytes for one."""
        spare = self._credit + (self._bits or 0) * block.size / 16
        if self._encoder and spare < 2 * setup_size(self._encoder.setup):
            return False
        sample = Sample.of_blocks([(first_row + np.arange(len(block)), block)], self._rules)
        study = Study.of_sample(sample, self._layout, self.sensor, self._rules)
        n_pixels, self._steps = _HORIZON * self._lines[..., 0].size, study.steps
        if self._bits:
            self._step, self._slope = study.first_step(self._target, n_pixels)
        for step in self._step * 1.5 ** np.arange(64):
            self._encoder = study.strip_encoder(step, n_pixels, self._target.flagged_step)
            if (size := 2 * setup_size(self._encoder.setup)) <= spare:
                break
        self._credit, self._basis_bytes = self._credit - size, 0
        return True
