"""Where a stream's bytes are: in memory, at a path or an address, or in an open file."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from cppca.files import Address, reading


class StreamFile:
    """Safe for threads, and can be pickled."""

    def __init__(self, source: bytes | Path | Address | IO[bytes]) -> None:
        self.source, self._lock = source, threading.Lock()
        self.name = source.name if isinstance(source, Path | Address) else "The data"
        self.files = (source,) if isinstance(source, Path) else ()
        self.size: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamFile, (self.source,)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        source = self.source
        with reading(source if isinstance(source, Path | Address) else "the stream"):
            if isinstance(source, Address):
                yield cast(IO[bytes], _Remote(self, source))
            elif isinstance(source, bytes | Path):
                with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
                    yield file
            else:
                with self._lock:
                    yield source


class _Remote:
    """Fetches just the bytes that are read. If a server sends the whole file, that is kept."""

    def __init__(self, file: StreamFile, address: Address) -> None:
        file.size = file.size or address.call("size")
        if not file.size:  # The server does not say.
            file.source = data = address.call("cat_file")
            file.size = len(data)
        self._file, self._size, self._position = file, file.size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._size if whence == io.SEEK_END else 0)
        return self._position

    def read(self, length: int) -> bytes:
        source, start = self._file.source, self._position
        self._position = stop = min(start + length, self._size)
        if isinstance(source, Address) and start < stop:
            data: bytes = source.call("cat_file", start=start, end=stop)
            if len(data) < self._size:
                return data
            source = self._file.source = data
        return source[start:stop] if isinstance(source, bytes) else b""
