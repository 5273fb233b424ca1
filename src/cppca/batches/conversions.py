"""Encode or decode many files, and tell which are done.

A stream says itself what it was made from. For other formats, a journal keeps that.
"""

import hashlib
import json
import math
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cppca.arrays import Array, spans
from cppca.batches.products import Products, names_in
from cppca.batches.running import Outcome, Resources, Source, run_all
from cppca.cube.cube import Cube
from cppca.decoding.decode import decode_file
from cppca.decoding.sources import open_source
from cppca.encoding.encode import encode_file
from cppca.encoding.recipe import Recipe, digest_files, spell_options
from cppca.errors import CPPCAError, FileError, InputError
from cppca.files import clear_leftovers, lock_of, reading, scratch_for, writing
from cppca.formats.envi.pairs import ENVI_DATA_SUFFIXES
from cppca.formats.registry import WRITERS
from cppca.inputs.open import Input, open_input, read
from cppca.stream.container.packets import find_packets
from cppca.stream.container.summary import closes
from cppca.stream.fields import checksum_of

_JOURNAL = ".cppca-journal"


@dataclass(eq=False)
class Conversion:
    """Turns each input into a file under `folder` with `suffix`, or else with its source's name."""

    folder: Path
    suffix: str | None
    #: Those of `encode_file` or `decode_file` that decide the output's bytes.
    options: Mapping[str, Any]
    overwrite: bool = False
    #: The options of `read`.
    layout: Mapping[str, Any] = field(default_factory=dict)

    @property
    def _encodes(self) -> bool:
        return self.suffix == ".cppca"

    def run(self, products: Products, resources: Resources) -> Iterator[Outcome]:
        self._outputs = products.outputs(self.folder, self.suffix)
        options = spell_options({**self.options, **self.layout})
        self._options_digest = hashlib.sha256(options.encode()).hexdigest()
        if self.folder.is_file():
            raise FileError(f"{self.folder} is a file; give --into the name of a folder.")
        self._entries = _read_journal(journal := self.folder / _JOURNAL)
        task, made = "Encoding" if self._encodes else "Decoding", []
        for outcome in run_all(task, self, list(self._outputs), resources):
            made += [outcome.output] if outcome.output else []
            if outcome.entry:
                with writing(journal), journal.open("a", encoding="ascii") as file:
                    file.write(json.dumps(outcome.entry) + "\n")
            yield outcome
        clear_leftovers(made)

    def __call__(self, source: Source, resources: Resources, most: float) -> Outcome | None:
        if self._encodes:
            opened: Any = open_input(source, **self.layout).content
        else:
            opening = {name: self.options[name] for name in ("salvage", "stream")}
            opened = open_source(source, jobs=resources.jobs, **opening)
        if math.prod((opened if isinstance(opened, Cube) else opened.layout).shape) > most:
            return None
        output, result, job = self._outputs[source], None, []
        known = self._entries.get(name := output.relative_to(self.folder).as_posix(), [])
        if known or not self._encodes:  # Release 2.0.0 kept its streams in the journal too.
            remote = "" if opened.files else f"{opened.source_checksum} {opened.n_bytes}"
            job = [remote or digest_files(opened.files), self._options_digest]
        recorded, there = known[2:] if known[:2] == job else [], output.exists()
        if there and not self.overwrite and recorded and recorded == [self._digest(output)]:
            return Outcome(source, "skipped", output)
        if self.overwrite or not (there and self._is_done(opened, output, recorded, resources)):
            # A writer that is killed while it holds the lock can leave a part of its output.
            overwrite = self.overwrite or there or lock_of(output).exists()
            result = self._convert(opened, output, overwrite, resources)
        if self.suffix is None:
            _rename_data(output, names_in(source))
        entry = None if self._encodes else [name, *job, self._digest(output)]
        return Outcome(source, "done" if result else "skipped", output, result, entry=entry)

    def _is_done(self, opened: Any, output: Path, was_ours: object, resources: Resources) -> bool:
        """Of an output that the journal does not vouch for: not if it is ours, but damaged."""
        # A file that still reads may hold someone's changes, so it is not replaced unasked.
        if was_ours and not _is_readable(output):
            return False
        if self._encodes:
            source = Input(opened).as_uncoded()
            checksum = checksum_of(_blocks(source) if isinstance(source, Cube) else [source.values])
            with reading(output), output.open("rb") as file:
                packets = list(find_packets(file, verify=True))
                if {p.stream for p in packets} == {Recipe(source, self.options).identity(checksum)}:
                    filled = sum(p.stop - p.start for p in packets) == output.stat().st_size
                    return filled and closes(packets, packets[-1].read(file) or b"")
        else:
            again = scratch_for(output) / output.name
            try:
                self._convert(opened, again, False, resources)
                if self._digest(again) == self._digest(output):
                    return True
            finally:
                shutil.rmtree(again.parent, ignore_errors=True)
        raise FileError(
            f"{output} exists, and is not what this input and these options give; "
            "replace it with --overwrite, or use another folder."
        )

    def _digest(self, output: Path) -> str:
        with suppress(CPPCAError):
            return digest_files([output] if self._encodes else read(output).files)
        return ""

    def _convert(self, opened: Any, output: Path, overwrite: bool, resources: Resources) -> Any:
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
        convert: Any = encode_file if self._encodes else decode_file
        return convert(opened, output, overwrite=overwrite, **resources._asdict(), **self.options)


def _read_journal(path: Path) -> dict[str, list[str]]:
    """By an output's name, digests of its input, its options and itself. A cut line is dropped."""
    entries = {}
    with reading(path):
        lines = path.read_bytes().splitlines() if path.exists() else []
    for line in lines:
        with suppress(ValueError, TypeError):
            name, *digests = json.loads(line)
            entries[name] = digests
    return entries


def _rename_data(header: Path, names: list[str]) -> None:
    """Give an ENVI data file, and any beside it, the name that its source's had."""
    usual = [(header.stem + suffix).lower() for suffix in ("", *ENVI_DATA_SUFFIXES)]
    if names[1:] and names[1].lower() in usual and not header.with_name(names[1]).exists():
        data = (files := read(header).files)[0]
        for file in {file for file in files if file.name.startswith(data.name)} - {header}:
            file.rename(file.with_name(file.name.replace(data.name, names[1], 1)))


def _blocks(cube: Cube) -> Iterator[Array]:
    return (cube.read_rows(rows.start, rows.stop) for rows in spans(len(cube), cube.read_height))


def _is_readable(output: Path) -> bool:
    with suppress(CPPCAError):
        deque(_blocks(read(output)), 0)
        return True
    return False


def suffix_of(format_name: str) -> str:
    """The ending of a format's files, from that ending or from the format's own name."""
    word = format_name.lower().lstrip(".")
    for suffix, name in WRITERS.items():
        if word in (suffix[1:], name):
            return suffix
    endings = ", ".join(suffix[1:] for suffix in WRITERS)
    raise InputError(f"There is no format {format_name!r} to write; give one of {endings}.")
