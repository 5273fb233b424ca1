"""Files that fsspec reaches by an address, such as https://host/scene.cppca."""

import os
import re
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import unquote

from cppca.errors import require


class Address(str):
    """It has those members of a Path that a stream's file needs."""

    @cached_property
    def path(self) -> PurePosixPath:
        """Without any query, which may hold a secret."""
        return PurePosixPath(unquote(re.split(r"\?|::(?=\w+://)", self)[0]))

    name = property(lambda self: self.path.name)
    stem = property(lambda self: self.path.stem)
    suffix = property(lambda self: self.path.suffix)

    def absolute(self) -> Self:
        return self

    def exists(self) -> bool:
        return bool(self.call("exists"))

    def is_dir(self) -> bool:
        return self.endswith("/")

    def call(self, method: str, *before: Any, **options: Any) -> Any:
        """A method of its file system. Each has errors of its own, which become OSError."""
        fsspec = require("fsspec", extra="remote", purpose="An address")
        try:
            system, path = fsspec.url_to_fs(str(self))
            return getattr(system, method)(*before, path, **options)
        except Exception as error:
            raise OSError(f"{error!r}") from (error.__cause__ or error)

    def files(self) -> dict["Address", PurePosixPath]:
        """Every file under a folder, with its place there."""
        root = self.call("info")["name"].rstrip("/")
        places = (name.removeprefix(root).lstrip("/") for name in self.call("find"))
        return {Address(self + place): PurePosixPath(unquote(place)) for place in places}


def locate(path: str | os.PathLike[str]) -> Path | Address:
    """A path made absolute, or an address."""
    if isinstance(path, str) and re.match(r"(?!file://)[a-z][\w+.-]+(://|::.*://)", path, re.I):
        return Address(path)
    return Path(os.fspath(path).removeprefix("file://")).expanduser().absolute()
