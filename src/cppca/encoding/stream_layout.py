"""The order of a whole cube's packets, and the bytes that they take besides its strips."""

import zlib
from collections.abc import Mapping
from typing import IO

import numpy as np

from cppca.cube.companions import Companion
from cppca.encoding.spool import CodedStrips
from cppca.parallel import Workers
from cppca.quality import RecordedQuality
from cppca.stream.container.companions import companion_spans, describe_companions, pack_part
from cppca.stream.container.ending import END_SIZE
from cppca.stream.container.packets import HEADER_SIZE
from cppca.stream.container.writer import StreamWriter, setup_size

# Besides a copy of the setup at each end, there is one for every so many times its size.
_SPACING = 256
# A smaller stream is read in about one request anyway.
_INDEXED_BYTES = 1 << 20


class StreamLayout:
    """Codes the companion arrays at once, and holds them in `scratch`."""

    def __init__(
        self, companions: Mapping[str, Companion], workers: Workers, scratch: IO[bytes]
    ) -> None:
        self.description, self._scratch = describe_companions(companions), scratch
        #: Of each part: its array's number, its span, and its place and size in `scratch`.
        self._parts: list[tuple[int, range, int, int]] = []
        arrays = list(companions.values())
        parts = [(n, span) for n, array in enumerate(arrays) for span in companion_spans(array)]
        payloads = workers.map(lambda part: pack_part(arrays[part[0]], part[1]), parts)
        for part, payload in zip(parts, payloads, strict=True):
            self._parts.append((*part, scratch.seek(0, 2), scratch.write(payload)))

    def overhead(self, spool: CodedStrips, size: float) -> int:
        """What the stream takes besides strips' payloads of this size."""
        n_copies = 2 + len(self._extra_copies(spool, size))
        n_packets = len(spool.spans) + len(self._parts)
        index = HEADER_SIZE * (1 + n_packets + n_copies) if size > _INDEXED_BYTES else 0
        setups = n_copies * setup_size(spool.encoder.setup.payload)
        companions = sum(part[3] for part in self._parts)
        return setups + companions + HEADER_SIZE * n_packets + index + END_SIZE

    def write(self, spool: CodedStrips, stream: IO[bytes]) -> None:
        """The whole stream, in place of anything that `stream` holds."""
        setup, size = spool.encoder.setup.payload, spool.size
        identity = zlib.crc32(spool.checksums(), zlib.crc32(setup))
        self._writer = writer = StreamWriter(identity, indexed=size > _INDEXED_BYTES)
        stream.seek(0)
        writer.use(setup)
        stream.write(writer.setup())
        for number, span, place, length in self._parts:
            self._scratch.seek(place)
            stream.write(writer.companion(number, span, self._scratch.read(length)))
        copies, columns = self._extra_copies(spool, size), range(spool.layout.n_columns)
        for index, (rows, payload) in enumerate(spool.payloads()):
            stream.write(writer.setup() if index in copies else b"")
            stream.write(writer.tile(rows, columns, payload))
        stream.write(writer.setup() + writer.index() + writer.end(None))
        stream.truncate()

    def record(self, measured: RecordedQuality | None, stream: IO[bytes]) -> int:
        """Put what was measured in the stream's last packet, and return the stream's size."""
        return stream.seek(self._writer.n_bytes) + stream.write(self._writer.end(measured))

    @staticmethod
    def _extra_copies(spool: CodedStrips, size: float) -> set[int]:
        """The strips before which the setup stands again."""
        n_strips = len(spool.spans)
        count = min(n_strips - 1, int(size / (_SPACING * setup_size(spool.encoder.setup.payload))))
        return set((np.arange(1, count + 1) * n_strips // (count + 1)).tolist())
