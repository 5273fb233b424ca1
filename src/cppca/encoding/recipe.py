"""What a stream is made from. Unlike its bytes, that is the same on every processor."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cppca.cube.cube import Cube
from cppca.decoding.decode import DecodedCube
from cppca.files import reading
from cppca.formats.envi.pairs import is_header
from cppca.formats.registry import READERS
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.stream.container.companions import describe_companions, read_parts
from cppca.stream.container.reader import StreamReader
from cppca.stream.container.summary import Origin
from cppca.stream.fields import checksum_of


class Recipe(NamedTuple):
    source: Cube | Measurements
    options: Mapping[str, Any]

    @property
    def origin(self) -> Origin:
        """A copy of a stream keeps that one's."""
        source, files = self.source, self.source.files
        stream = source.source if isinstance(source, DecodedCube) else None
        if isinstance(stream, StreamReader) and stream.origin.names:
            return stream.origin
        paired = files and files[0].suffix.lower() not in READERS
        named = [*filter(is_header, files if paired else ()), *files[:1]]
        return Origin(tuple(file.name for file in named), getattr(source, "left_out", ()))

    def identity(self, checksum: int) -> int:
        """A CRC of all that decides the stream, given that of the source's samples."""
        source = self.source
        layout = Layout.of(source) if isinstance(source, Cube) else source.layout
        companions = source.companions if isinstance(source, Cube) else {}
        for companion in companions.values():
            checksum = checksum_of(read_parts(companion), checksum)
        given = json.loads(spell_options(self.options), parse_int=float)
        options = {name: value for name, value in given.items() if value}  # 0 is every default.
        text = [layout.shape, layout.dtype.name, layout.metadata, describe_companions(companions)]
        return zlib.crc32(json.dumps([*text, options]).encode(), checksum)


def spell_options(options: Mapping[str, Any]) -> str:
    """JSON of the options that were given. One that is a Path stands for its file's contents."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist() if value.ndim < 2 else checksum_of([value])
        return digest_files([value]) if isinstance(value, Path) else repr(value)

    given = {name: value for name, value in options.items() if value is not None}
    return json.dumps(given, sort_keys=True, default=plain)


def digest_files(paths: Iterable[Path]) -> str:
    """Of the contents of files and folders, wherever they lie and whatever their dates."""
    total = hashlib.sha256()
    for path in paths:
        with reading(path):
            for part in sorted(path.rglob("*")) if path.is_dir() else [path]:
                if not part.is_dir():
                    total.update(os.fsencode(part.relative_to(path).as_posix()))
                    with part.open("rb") as file:
                        total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
