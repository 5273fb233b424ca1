"""Where a stream's bytes are: in memory, in a file, or in a file that the caller has open."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from cppca.files import reading


class StreamFile:
    """Safe for threads, and can be pickled."""

    def __init__(self, source: bytes | Path | IO[bytes]) -> None:
        self._source, self._lock = source, threading.Lock()
        self.name = source.name if isinstance(source, Path) else "The data"
        self.files = (source,) if isinstance(source, Path) else ()

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamFile, (self._source,)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        source = self._source
        with reading(source if isinstance(source, Path) else "the stream"):
            if isinstance(source, bytes | Path):
                with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
                    yield file
            else:
                with self._lock:
                    yield source
