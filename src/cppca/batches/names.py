"""What each input of a run over many files becomes."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cppca.batches.running import Source
from cppca.errors import CPPCAError, InputError
from cppca.formats.registry import ENVI_DATA_SUFFIXES, READERS, WRITERS
from cppca.stream.container.ending import Origin, read_end
from cppca.stream.container.source import StreamFile


def name_outputs(homes: Mapping[Source, Path], suffix: str | None) -> dict[Source, Path]:
    """The output of each input, in its folder. With no suffix, streams go back to their sources."""
    choices = {source: _choices(source, home, suffix) for source, home in homes.items()}
    rivals, outputs = defaultdict(list), dict[str, Source]()
    for first, _, owns in choices.values():
        rivals[_key(first)].append(owns)
    inputs, named = {_key(source) for source in homes}, {}
    for source, (first, second, owns) in choices.items():
        alone = len(others := rivals[_key(first)]) == 1 or (owns and sum(others) == 1)
        named[source] = output = first if alone else second
        if outputs.setdefault(_key(output), source) != source:
            raise InputError(
                f"{outputs[_key(output)]} and {source} would both become {output.name}; "
                "give only one of them, or rename one."
            )
        if _key(output) in inputs:
            raise InputError(f"The output {output} is an input too; use another folder.")
    return named


def _choices(source: Source, home: Path, suffix: str | None) -> tuple[Path, Path, bool]:
    """The usual output, one for when others want that too, and whether it is its by right."""
    name = Path(source.stem)
    # ENVI's headers are called x.hdr or x.img.hdr.
    stem = name.stem if name.suffix.lower() in ENVI_DATA_SUFFIXES else name.name
    if suffix == ".cppca":
        first, second = home / (stem + suffix), home / (source.name + suffix)
        return second if second.exists() else first, second, source.name in names_in(first)
    recorded = Path(*names_in(source)[:1] if suffix is None else ())
    if native := recorded.suffix.lower() in READERS.keys() & WRITERS:
        return home / recorded, home / (source.stem + recorded.suffix), native
    suffix = suffix or ".hdr"
    return home / ((recorded.stem or stem) + suffix), home / (source.stem + suffix), False


def names_in(stream: Source) -> list[str]:
    """The names of its source that a stream records. They are not trusted to stay in a folder."""
    with suppress(CPPCAError), StreamFile(stream).open() as file:
        names = Origin.of(*end).names if (end := read_end(file)) else ()
        return [name for name in names if Path(name).name == name != ".."]
    return []


def _key(path: Source) -> str:
    """Archives move to file systems that ignore case, and how accents are composed."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


def suffix_of(format_name: str) -> str:
    """The ending of a format's files, from that ending or from the format's own name."""
    word = format_name.lower().lstrip(".")
    for suffix, name in WRITERS.items():
        if word in (suffix[1:], name):
            return suffix
    endings = ", ".join(suffix[1:] for suffix in WRITERS)
    raise InputError(f"There is no format {format_name!r} to write; give one of {endings}.")
