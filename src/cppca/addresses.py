"""Streams in object stores and on the web, which fsspec reaches."""

import io
import os
import re
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self
from urllib.parse import unquote

from cppca.errors import require


class Address(str):
    """Such as https://host/x.cppca. It has what a stream needs of a Path."""

    @property
    def _path(self) -> PurePosixPath:
        """Without any query, or any outer address of a chain."""
        return PurePosixPath(unquote(re.split(r"\?|::(?=\w+://)", self)[0]))

    name = property(lambda self: self._path.name)
    stem = property(lambda self: self._path.stem)
    suffix = property(lambda self: self._path.suffix)

    def absolute(self) -> Self:
        return self

    def is_dir(self) -> bool:
        return False

    def open(self, _mode: Literal["rb"]) -> Any:
        """A file that fetches just the bytes that are read."""
        if len(self._start) > 1:
            return io.BytesIO(self._start)
        import fsspec

        system, path = fsspec.url_to_fs(str(self))
        return fsspec.spec.AbstractBufferedFile(system, path, cache_type="none", size=self._size)

    def call(self, method: str, *before: Any, **options: Any) -> Any:
        """A method of its file system. Each has errors of its own, which become OSError."""
        fsspec = require("fsspec", extra="remote", purpose="An address")
        try:
            system, path = fsspec.url_to_fs(str(self))
            return getattr(system, method)(*before, path, **options)
        except Exception as error:
            raise OSError(f"{type(error).__name__}: {error}") from None

    _size = cached_property(lambda self: self.call("size"))
    #: The first byte; or all of them, from a server that does not serve ranges.
    _start = cached_property(lambda self: self.call("cat_file", start=0, end=1))


def locate_stream(path: str | os.PathLike[str]) -> Path | Address:
    """A path made absolute, or an address."""
    if isinstance(path, str) and re.match(r"(?!file://)[a-z][\w+.-]+(://|::.*://)", path, re.I):
        return Address(path)
    return Path(os.fspath(path).removeprefix("file://")).expanduser().absolute()
