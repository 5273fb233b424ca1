"""A source's strips, coded by the workers and held until the whole stream is settled."""

import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.encoding.exact.encoder import ExactEncoder
from cppca.encoding.lossy.tile import StripCost, StripEncoder
from cppca.encoding.scoring import SignalSums
from cppca.formats.arrays import DaskCube
from cppca.parallel import Workers
from cppca.sensing.measurements import Measurements
from cppca.sensing.strips import Strip

TileEncoder: TypeAlias = StripEncoder | ExactEncoder

_LARGEST_UNIT_BYTES = 1 << 26


class CodedStrips:
    def __init__(
        self, source: Cube | Measurements, encoder: TileEncoder, workers: Workers, file: IO[bytes]
    ) -> None:
        self._source, self._workers, self._file = source, workers, file
        self.encoder, self.layout = encoder, encoder.setup.layout
        self.spans = self.layout.strips()
        #: Of each strip that is coded, by its number.
        self.costs: dict[int, StripCost] = {}
        #: Of the strips that are coded, if the original is at hand.
        self.survey: SignalSums | None = None
        #: Where each payload lies in the file, and its checksum.
        self._places: dict[int, tuple[int, int]] = {}
        together = 1
        if isinstance(source, Cube):
            height = min(source.row_chunk, source.rows_in(_LARGEST_UNIT_BYTES))
            together = max(1, height // len(self.spans[0]))
        #: Runs of strips that are best read together.
        numbers = range(len(self.spans))
        self.units = [numbers[start : start + together] for start in numbers[::together]]

    def code(self, units: Sequence[range], step: float) -> None:
        """Code these runs of strips, or code them again."""
        units = sorted(units, key=lambda unit: unit.start)
        tasks = ((self.spans[unit.start : unit.stop], self._fetch(unit), step) for unit in units)
        for unit, coded in zip(
            units, self._workers.spread(_code, self.encoder, tasks), strict=True
        ):
            for index, (payload, cost) in zip(unit, coded, strict=True):
                if cost.survey and index not in self.costs:
                    self.survey = self.survey + cost.survey if self.survey else cost.survey
                self.costs[index] = cost._replace(survey=None)
                self._places[index] = self._file.seek(0, 2), zlib.crc32(payload)
                self._file.write(payload)
            self._workers.report("Encoding", len(self.costs), len(self.spans))

    @property
    def size(self) -> int:
        return sum(cost.size for cost in self.costs.values())

    def checksums(self) -> bytes:
        return b"".join(crc.to_bytes(4, "little") for _, (_, crc) in sorted(self._places.items()))

    def payloads(self) -> Iterator[tuple[range, bytes]]:
        for index, rows in enumerate(self.spans):
            self._file.seek(self._places[index][0])
            yield rows, self._file.read(self.costs[index].size)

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
    encoder: TileEncoder, task: tuple[Sequence[range], Cube | Array | Sequence[Strip], float]
) -> list[tuple[bytes, StripCost]]:
    """Code consecutive strips, given their cube, their rows or their measurements."""
    spans, data, step = task
    top = spans[0].start
    if isinstance(data, Cube):
        data = data.read_rows(top, spans[-1].stop)
    parts: Sequence[Array | Strip] = (
        [data[span.start - top : span.stop - top] for span in spans]
        if isinstance(data, np.ndarray)
        else data
    )
    columns = range(encoder.setup.layout.n_columns)
    return [
        encoder.code(span, columns, part, step) for span, part in zip(spans, parts, strict=True)
    ]
