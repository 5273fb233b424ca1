"""What a stream is made from. Checksums of it are the same on every processor."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cppca.cube.cube import Cube
from cppca.files import reading
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.stream.container.companions import describe_companions, read_parts
from cppca.stream.container.ending import checksum_of

# CRC-32's polynomial, with the lowest power in the highest bit.
_POLYNOMIAL = 0xEDB88320


class Recipe(NamedTuple):
    #: Of the source's files, as `Origin` holds them. An array has none.
    names: tuple[str, ...] = ()
    options: Mapping[str, Any] = {}

    def identity(self, source: Cube | Measurements, checksum: int) -> int:
        """Of all that decides a stream, given the checksum of the source's samples."""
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
        if isinstance(value, Path):
            return digest_files([value])
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)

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


def join_checksums(first: int, second: int, second_bytes: int) -> int:
    """The CRC of two runs of bytes from each one's own, as zlib's crc32_combine finds it."""
    return _multiply(_shift(second_bytes), first) ^ second


@cache
def _shift(n_bytes: int) -> int:
    """x to the power of so many bytes' bits."""
    half = n_bytes // 2
    return _multiply(_shift(half), _shift(n_bytes - half)) if half else 1 << (31 - 8 * n_bytes)


def _multiply(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= second * (first >> bit & 1)
        second = second >> 1 ^ _POLYNOMIAL * (second & 1)
    return product
