"""The order of a stream's packets. What is essential is repeated, so any one loss is survived."""

from cppca.stream.packets import END, HEADER_SIZE, SETUP, STRIP, packet
from cppca.stream.v1.setup import Setup

END_SIZE = HEADER_SIZE + 8
# A long run of strips gets another copy of its setup after this many times the setup's size,
# and then after twice as many, up to the most.
_FIRST_SPACING, _MOST_SPACING = 64, 512


def setup_size(setup: Setup) -> int:
    return HEADER_SIZE + len(setup.payload)


def stream_size(setup: Setup, payload_sizes: list[int]) -> int:
    """The size of the stream that `StreamWriter` makes of such strips."""
    spacing = _Spacing(setup)
    copies = 2 + sum(spacing.is_due(size) for size in payload_sizes)
    return (
        copies * setup_size(setup)
        + sum(payload_sizes)
        + HEADER_SIZE * len(payload_sizes)
        + END_SIZE
    )


class _Spacing:
    def __init__(self, setup: Setup) -> None:
        self._unit, self._spacing, self._since = setup_size(setup), _FIRST_SPACING, 0

    def is_due(self, size: int) -> bool:
        """Whether a copy goes before the next strip, of this size."""
        due = self._since >= self._spacing * self._unit
        if due:
            self._spacing, self._since = min(2 * self._spacing, _MOST_SPACING), 0
        self._since += size
        return due


class StreamWriter:
    """Turns strips into bytes. Each setup stands before its first strip and after its last."""

    def __init__(self, *, repeat: bool = True) -> None:
        self._repeat = repeat
        self._setup: Setup | None = None
        self.n_bytes = self.n_rows = 0

    def strip(self, setup: Setup, rows: range, payload: bytes) -> bytes:
        data = b""
        if setup is not self._setup:
            data, self._setup, self._spacing = self._copy(), setup, _Spacing(setup)
            data += self._copy()
        if self._spacing.is_due(len(payload)) and self._repeat:
            data += self._copy()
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
