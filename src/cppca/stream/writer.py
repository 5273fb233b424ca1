"""The order of a stream's packets. What is essential is repeated, so any one loss is survived."""

from cppca.stream.packets import END, HEADER_SIZE, SETUP, STRIP, packet
from cppca.stream.v1.setup import Setup

END_SIZE = HEADER_SIZE + 8
# A long run of strips gets another copy of its setup after this many times the setup's size.
_SPACING = 128


def setup_size(setup: Setup) -> int:
    return HEADER_SIZE + len(setup.payload)


def overhead(setup: Setup, n_strips: int, payload_bytes: float) -> int:
    """The most bytes that `StreamWriter` adds to such strips."""
    copies = 2 + int(payload_bytes / (_SPACING * setup_size(setup)))
    return copies * setup_size(setup) + HEADER_SIZE * n_strips + END_SIZE


class StreamWriter:
    """Turns strips into bytes. Each setup stands before its first strip and after its last."""

    def __init__(self, *, repeat: bool = True) -> None:
        self._repeat = repeat
        self._setup: Setup | None = None
        self.n_bytes = self.n_rows = self._since = 0

    def strip(self, setup: Setup, rows: range, payload: bytes) -> bytes:
        data = b""
        if setup is not self._setup:
            data, self._setup = self._copy(), setup
            data += self._copy()
        if self._repeat and self._since >= _SPACING * setup_size(setup):
            data, self._since = data + self._copy(), 0
        self._since += len(payload)
        data += packet(STRIP, payload, setup.identity, rows)
        self.n_bytes, self.n_rows = self.n_bytes + len(data), rows.stop
        return data

    def finish(self) -> bytes:
        data = self._copy()
        length = (self.n_bytes + len(data)).to_bytes(8, "little")
        data += packet(END, length, rows=range(self.n_rows, self.n_rows))
        self.n_bytes += len(data)
        return data

    def _copy(self) -> bytes:
        return packet(SETUP, self._setup.payload) if self._setup else b""
