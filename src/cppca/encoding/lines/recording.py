"""Raw lines from a file or a pipe to a stream, which is closed and kept however they end."""

import io
import os
import select
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cppca.encoding.lines.encoder import StreamEncoder

# How long a silent input is waited for before looking again for a request to stop.
_POLL_SECONDS = 0.05
# The most that a pipe holds. What is waiting there at a stop was sent before it, so it is kept.
_PIPE_BYTES = 1 << 20


@dataclass
class Recording:
    """What a stream holds so far."""

    n_lines: int = 0
    n_bytes: int = 0
    #: Whether the stream has its end. One that has not can be salvaged.
    closed: bool = False
    #: The bytes of a last line that was not whole.
    left_over: int = 0
    #: What ended the recording, if it was neither the end of the input nor a request.
    error: Exception | None = None


@dataclass(frozen=True)
class RawLines:
    """How a camera sends its lines: "bil" is band after band, and "bip" pixel after pixel."""

    n_columns: int
    n_bands: int
    dtype: Any
    interleave: str

    @property
    def line_bytes(self) -> int:
        return self.n_columns * self.n_bands * int(np.dtype(self.dtype).itemsize)

    def line(self, data: bytes) -> Any:
        samples, shape = np.frombuffer(data, self.dtype), (self.n_columns, self.n_bands)
        return samples.reshape(shape, order="F" if self.interleave == "bil" else "C")


def record(
    source: io.BufferedIOBase,
    raw: RawLines,
    encoder: StreamEncoder,
    write: Callable[[bytes], None],
    stopped: Callable[[], bool],
) -> Recording:
    """Code lines until the input ends, `stopped` says so or something fails; then close."""
    recording, writing = Recording(), False

    def send(data: bytes) -> None:
        nonlocal writing
        if data:
            writing = True
            write(data)
            writing = False
            recording.n_lines = encoder.n_lines
            recording.n_bytes += len(data)

    try:
        for data in _pieces(source, raw.line_bytes, stopped):
            if len(data) < raw.line_bytes:
                recording.left_over = len(data)
                break
            send(encoder.push(raw.line(data)))
    except Exception as error:
        recording.error = error
    # If the last lines cannot be coded, a second try closes the stream without them. After a write
    # that failed, an end would vouch for bytes that are not there.
    for _ in range(2):
        if encoder.n_lines and not (writing or recording.closed):
            try:
                send(encoder.finish())
                recording.closed = True
            except Exception as error:
                recording.error = recording.error or error
    return recording


def _pieces(source: io.BufferedIOBase, size: int, stopped: Callable[[], bool]) -> Iterator[bytes]:
    """The input in pieces of `size` bytes, and then a shorter one."""
    parts, missing, after_stop = [], size, 0
    while after_stop < _PIPE_BYTES:
        stopping = stopped()
        if not _ready(source, 0 if stopping else _POLL_SECONDS):
            if stopping:
                break
            continue
        if not (part := source.read1(missing)):
            break
        parts.append(part)
        missing -= len(part)
        after_stop += len(part) if stopping else 0
        if not missing:
            yield b"".join(parts)
            parts, missing = [], size
    yield b"".join(parts)


def _ready(source: io.BufferedIOBase, seconds: float) -> bool:
    """Whether a read would return at once. Windows cannot tell; its Ctrl-C ends the sender too."""
    if os.name != "posix" or source.seekable():
        return True
    return bool(select.select([source], [], [], seconds)[0])
