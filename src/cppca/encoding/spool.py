"""A whole cube's coded parts, held until all of them are settled and then written as a stream."""

import math
import zlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import IO, Any, TypeAlias

import numpy as np
from zlib_ng.zlib_ng import crc32_combine

from cppca.arrays import Array, spans
from cppca.cube.cube import Cube
from cppca.cube.picture import MOST_PIXELS, View, stretch
from cppca.encoding.exact.tile import ExactEncoder
from cppca.encoding.lossy.tile import LossyEncoder
from cppca.encoding.recipe import Recipe
from cppca.encoding.scoring import TileCost
from cppca.formats.arrays import DaskCube
from cppca.parallel import Workers
from cppca.quality import RecordedQuality, SignalSums
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.sensing.strips import Strip
from cppca.stream.container.companions import companion_spans, describe_companions, pack_part
from cppca.stream.container.packets import HEADER_SIZE, ORIGIN, OVERVIEW
from cppca.stream.container.summary import END_SIZE, pack_overview
from cppca.stream.container.writer import StreamWriter, setup_size
from cppca.stream.fields import checksum_of

TileEncoder: TypeAlias = LossyEncoder | ExactEncoder
_Source: TypeAlias = Cube | Measurements
_Data: TypeAlias = Cube | Array | Sequence[Strip]

# The most that a worker reads at once.
_RUN_BYTES = 1 << 26
# Besides a copy of the setup at each end, there is one for every so many times its size.
_SPACING = 256
# A smaller stream is read in about one request anyway, and needs no index.
_INDEXED_BYTES = 1 << 20
# Any other has an overview in this share of its size, if its cube has this many samples.
_OVERVIEW_SHARE, _OVERVIEW_SAMPLES = 0.004, 1 << 22
# Past a small picture, a pixel for so many samples keeps an overview's time under 1% of coding.
_OVERVIEW_PIXELS, _SAMPLES_A_PIXEL = 1 << 17, 512


class Spool:
    """Codes the companion arrays at once, and strips when asked. Their bytes wait in `scratch`."""

    #: What codes the strips. After a change, all of them must be coded again.
    encoder: TileEncoder

    def __init__(
        self, source: _Source, workers: Workers, scratch: IO[bytes], recipe: Recipe, *, fitted: bool
    ) -> None:
        self._source, self._workers, self._scratch = source, workers, scratch
        self.layout = Layout.of(source) if isinstance(source, Cube) else source.layout
        self.spans = self.layout.strips(fitted=fitted)
        #: Of each strip that is coded, by its number: its cost; its place and the checksum of its
        #: samples; and, until it is drawn, what the overview shows of them.
        self.costs: dict[int, TileCost] = {}
        self._places: dict[int, tuple[int, int]] = {}
        self._shown: dict[int, Any] = {}
        #: Of the strips that are coded, if the original is at hand.
        self.signal: SignalSums | None = None
        self._recipe, self._origin, self._view = recipe, recipe.origin.pack(), None
        together, companions = 1, {}
        if isinstance(source, Cube):
            height = min(source.row_chunk, source.rows_in(_RUN_BYTES))
            together, companions = height // len(self.spans[0]), source.companions
            if self.layout.n_samples >= _OVERVIEW_SAMPLES:
                n_pixels = max(self.layout.n_samples // _SAMPLES_A_PIXEL, _OVERVIEW_PIXELS)
                self._view = View(source, min(n_pixels, MOST_PIXELS))
        #: The numbers of strips that are best read together.
        self.runs = spans(len(self.spans), together)

        self.companions, arrays = describe_companions(companions), list(companions.values())
        parts = [(n, span) for n, array in enumerate(arrays) for span in companion_spans(array)]
        payloads = workers.map(lambda part: pack_part(arrays[part[0]], part[1]), parts)
        #: Of each part of a companion: its array's number, its span, its place and its size.
        self._parts = [
            (*part, scratch.seek(0, 2), scratch.write(payload))
            for part, payload in zip(parts, payloads, strict=True)
        ]

    @property
    def size(self) -> int:
        """Of the strips' payloads."""
        return sum(cost.size for cost in self.costs.values())

    def code(self, runs: Sequence[range], step: float = 0.0) -> None:
        """Code these runs of strips, or code them again."""
        runs = sorted(runs, key=lambda run: run.start)
        tasks = ((self.spans[run.start : run.stop], self._fetch(run)) for run in runs)
        results = self._workers.spread(partial(_code, self._view, step), self.encoder, tasks)
        for run, coded in zip(runs, results, strict=True):
            for index, (payload, cost, checksum, shown) in zip(run, coded, strict=True):
                if index not in self.costs:
                    self._shown[index] = shown
                    if cost.signal:
                        self.signal = self.signal + cost.signal if self.signal else cost.signal
                self.costs[index] = cost._replace(signal=None)
                self._places[index] = self._scratch.seek(0, 2), checksum
                self._scratch.write(payload)
            self._workers.report("Encoding", len(self.costs), len(self.spans))

    def overhead(self, size: float) -> int:
        """What the stream takes besides strips' payloads of this size."""
        n_copies, n_packets = 2 + len(self._extra_copies(size)), len(self.spans) + len(self._parts)
        n_packets += bool(self._origin) + bool(overview := self._overview_room(size))
        index = HEADER_SIZE * (1 + n_packets + n_copies) if size > _INDEXED_BYTES else 0
        setups = n_copies * setup_size(self.encoder.setup.payload)
        if tables := self.encoder.setup.tables:  # Two copies, and their headers in any index.
            setups += 2 * (HEADER_SIZE * (1 + bool(index)) + len(tables.payload))
        others = sum(part[3] for part in self._parts) + len(self._origin) + overview
        return setups + others + HEADER_SIZE * n_packets + index + END_SIZE

    def write(self, stream: IO[bytes]) -> None:
        """The whole stream, in place of anything that `stream` holds."""
        setup, size = self.encoder.setup.payload, self.size
        self._checksum = checksum = self._join_checksums()
        identity = zlib.crc32(b"%b%d" % (setup, size), checksum)
        if self._recipe.source.files:  # Any one packet then tells a later run that it is done.
            identity = self._recipe.identity(checksum)
        self._writer = writer = StreamWriter(identity, indexed=size > _INDEXED_BYTES)
        stream.seek(0)
        writer.use(setup)
        tables = self.encoder.setup.tables
        copy = partial(writer.tables, tables.identity, tables.pieces(math.inf)) if tables else bytes
        stream.write(writer.single(ORIGIN, self._origin) + writer.setup() + copy())
        for number, span, place, length in self._parts:
            stream.write(writer.companion(number, span, self._read(place, length)))
        copies, columns = self._extra_copies(size), range(self.layout.n_columns)
        for index, rows in enumerate(self.spans):
            stream.write(writer.setup() if index in copies else b"")
            payload = self._read(self._places[index][0], self.costs[index].size)
            stream.write(writer.tile(rows, columns, payload))
        stream.write(copy() + writer.setup())
        if room := self._overview_room(size):
            stream.write(writer.single(OVERVIEW, pack_overview(self._picture, room)))
        stream.write(writer.index() + writer.end(None))
        stream.truncate()

    def record(self, quality: RecordedQuality | None, stream: IO[bytes]) -> int:
        """Put the quality in the last packet of the stream that was written. Returns its size."""
        end = self._writer.end(quality, self._checksum)
        return stream.seek(self._writer.n_bytes) + stream.write(end)

    def _join_checksums(self) -> int:
        if isinstance(self._recipe.source, Measurements):
            return checksum_of([self._recipe.source.values])
        checksum, row_bytes = 0, math.prod(self.layout.shape[1:]) * self.layout.dtype.itemsize
        for index, rows in enumerate(self.spans):
            checksum = crc32_combine(checksum, self._places[index][1], len(rows) * row_bytes)
        return checksum

    @cached_property
    def _picture(self) -> Array:
        shown = np.concatenate([self._shown.pop(index) for index in range(len(self.spans))])
        return stretch(shown, shown)

    def _overview_room(self, size: float) -> int:
        return int(_OVERVIEW_SHARE * size) if self._view and size > _INDEXED_BYTES else 0

    def _read(self, place: int, length: int) -> bytes:
        self._scratch.seek(place)
        return self._scratch.read(length)

    def _extra_copies(self, size: float) -> set[int]:
        """The strips before which the setup stands again."""
        n_strips, spacing = len(self.spans), _SPACING * setup_size(self.encoder.setup.payload)
        count = min(n_strips - 1, int(size / spacing))
        return set((np.arange(1, count + 1) * n_strips // (count + 1)).tolist())

    def _fetch(self, strips: range) -> Any:
        """What a worker needs in order to code these strips."""
        source, start, stop = self._source, self.spans[strips[0]].start, self.spans[strips[-1]].stop
        if isinstance(source, Measurements):
            return [source.strip(index) for index in strips]
        if not self._workers.remote:
            return source
        if isinstance(source, DaskCube):
            return source.array[start:stop]
        return source if source.files else source.read_rows(start, stop)


def _code(
    view: View | None, step: float, encoder: TileEncoder, task: tuple[Sequence[range], _Data]
) -> list[tuple[bytes, TileCost, int, Any]]:
    """Code consecutive strips, given their cube, their rows or their measurements."""
    strips, data = task
    top, columns, coded = strips[0].start, range(encoder.setup.layout.n_columns), []
    if isinstance(data, Cube):
        data = data.read_rows(top, strips[-1].stop)
    for number, span in enumerate(strips):
        if isinstance(data, np.ndarray):
            part: Any = np.ascontiguousarray(data[span.start - top : span.stop - top])
            glimpse = checksum_of([part]), view and view.take(span.start, part)
        else:
            part, glimpse = data[number], (0, None)
        coded.append((*encoder.code(span, columns, part, step), *glimpse))
    return coded
