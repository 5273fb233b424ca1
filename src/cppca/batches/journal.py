"""What each output in a folder was made from, so that a later run can tell what is done."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cppca.files import reading, writing

NAME = ".cppca-journal"


class Entry(NamedTuple):
    """Digests of an input, of the options, and of the output that they gave."""

    source: str
    options: str
    output: str


def read_entries(folder: Path) -> dict[str, Entry]:
    """The latest entry for each output's name. A line that a kill cut short is passed over."""
    path, entries = folder / NAME, {}
    with reading(path):
        lines = path.read_bytes().splitlines() if path.exists() else []
    for line in lines:
        with suppress(ValueError, TypeError):
            name, *digests = json.loads(line)
            entries[name] = Entry(*digests)
    return entries


def add_entry(output: Path, entry: Entry) -> None:
    path = output.with_name(NAME)
    with writing(path), path.open("a", encoding="ascii") as file:
        file.write(json.dumps([output.name, *entry]) + "\n")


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


def digest_options(options: Mapping[str, Any]) -> str:
    """Of the options that were given. One that is a Path stands for its file's contents."""

    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return digest_files([value])
        return value.tolist() if isinstance(value, np.ndarray) else repr(value)

    given = {name: value for name, value in options.items() if value is not None}
    return hashlib.sha256(json.dumps(given, sort_keys=True, default=plain).encode()).hexdigest()
