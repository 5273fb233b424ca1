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
from pathlib import Path, PurePath
from typing import Any, Literal

from cppca.arrays import spans
from cppca.batches.products import name_outputs, names_in
from cppca.batches.running import Outcome, Resources, run_all
from cppca.cube.cube import Cube
from cppca.decoding.decode import decode_file
from cppca.decoding.sources import open_source
from cppca.encoding.encode import encode_file
from cppca.encoding.recipe import Recipe, digest_files, spell_options
from cppca.errors import CPPCAError, FileError
from cppca.evaluation.metrics import compare
from cppca.files import clear_leftovers, lock_of, reading, scratch_for, writing
from cppca.formats.registry import ENVI_DATA_SUFFIXES
from cppca.inputs.open import Input, open_input, read
from cppca.stream.container.ending import checksum_of, closes
from cppca.stream.container.packets import END, find_packets
from cppca.stream.container.reader import StreamReader

_JOURNAL = ".cppca-journal"
# Another processor decodes a lossy stream to within this SNR, or rounds a few integers otherwise.
_ALIKE_SNR, _ALIKE_RMSE = 80, 0.1
#: What a run finds where an output belongs. Nothing vouches for one that is unknown.
_State = Literal["missing", "intact", "replace", "unknown"]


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

    def run(self, homes: Mapping[Path, PurePath], resources: Resources) -> Iterator[Outcome]:
        """The outcome of each input. Paths must be absolute, since a cluster's folder differs."""
        # A file's last stream would give its name to whichever is chosen.
        suffix = self.suffix or (None if self.options["stream"] is None else ".hdr")
        self._outputs = name_outputs({s: self.folder / home for s, home in homes.items()}, suffix)
        options = spell_options({**self.options, **self.layout})
        self._options_digest = hashlib.sha256(options.encode()).hexdigest()
        with writing(self.folder):
            if self.folder.exists() and not self.folder.is_dir():
                raise FileError(f"{self.folder} is a file; give --into the name of a folder.")
            self.folder.mkdir(parents=True, exist_ok=True)
        self._entries, made = _read_journal(journal := self.folder / _JOURNAL), []
        task = "Encoding" if self._encodes else "Decoding"
        for outcome in run_all(task, self, list(homes), resources):
            made += [outcome.output] if outcome.output else []
            if outcome.entry:
                with writing(journal), journal.open("a", encoding="ascii") as file:
                    file.write(json.dumps(outcome.entry) + "\n")
            yield outcome
        clear_leftovers(made)

    def __call__(self, source: Path, resources: Resources, most: float) -> Outcome | None:
        if self._encodes:
            opened: Any = open_input(source, **self.layout)
            content = opened.content
        else:
            opening = {name: self.options[name] for name in ("salvage", "stream")}
            opened = content = open_source(source, jobs=resources.jobs, **opening)
        if math.prod((content if isinstance(content, Cube) else content.layout).shape) > most:
            return None
        output, result, digests = self._outputs[source], None, []
        known = self._entries.get(name := output.relative_to(self.folder).as_posix(), [])
        if known or not self._encodes:  # Release 2.0.0 kept its streams in the journal too.
            digests = [digest_files(content.files), self._options_digest]
        state = self._inspect(opened, output, known[2:] if known[:2] == digests else [])
        if state == "intact":
            return Outcome(source, "skipped", output)
        if state == "unknown":
            self._confirm(opened, output, resources)
        else:
            result = self._convert(opened, output, state == "replace", resources)
        if self.suffix is None:
            _rename_data(output, names_in(source))
        entry = None if self._encodes else [name, *digests, self._digest(output)]
        return Outcome(source, "done" if result else "skipped", output, result, entry=entry)

    def _inspect(self, opened: Any, output: Path, recorded: list[str]) -> _State:
        """`recorded` has the output's digest, if the journal says that this same job made it."""
        # A writer that is killed while it holds the lock can leave a part of its output.
        if self.overwrite or not output.exists():
            return "replace" if self.overwrite or lock_of(output).exists() else "missing"
        if self._encodes and (state := self._inspect_stream(opened, output)) != "unknown":
            return state
        if recorded and recorded[0] == self._digest(output):
            return "intact"
        # A file that still reads may hold someone's changes, so it is not replaced unasked.
        return "replace" if recorded and not _is_readable(output) else "unknown"

    def _inspect_stream(self, opened: Input, stream: Path) -> _State:
        """Each packet says whether it was made from this input with these options."""
        source: Any = opened.as_uncoded()
        checksum = checksum_of(_blocks(source) if isinstance(source, Cube) else [source.values])
        identity = Recipe(opened.names, self.options).identity(source, checksum)
        with reading(stream), stream.open("rb") as file:
            packets = list(find_packets(file, verify=True))
            if {packet.stream for packet in packets} != {identity}:
                return "unknown"
            filled = sum(packet.stop - packet.start for packet in packets) == stream.stat().st_size
            closed = packets[-1].kind == END and closes(packets, packets[-1].read(file) or b"")
        return "intact" if filled and closed else "replace"

    def _confirm(self, opened: Any, output: Path, resources: Resources) -> None:
        """An unknown output is done if making it again gives its cube."""
        with writing(output):
            (scratch := scratch_for(output)).mkdir()
        try:
            self._convert(opened, again := scratch / output.name, False, resources)
            fixed = self._encodes or (isinstance(opened, StreamReader) and opened.mode.exact)
            with suppress(CPPCAError):
                if _alike(read(again), read(output), fixed):
                    return
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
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


def _alike(first: Cube, second: Cube, exactly: bool) -> bool:
    described = [(cube.dtype, cube.metadata, cube.metadata.coding) for cube in (first, second)]
    found = compare(first, second, jobs=1)
    rounded = first.dtype.kind != "f" and found.max_error <= 1 and found.rmse < _ALIKE_RMSE
    near = (rounded or found.snr > _ALIKE_SNR) and not found.n_lost + found.n_invented
    return described[0] == described[1] and (found.exact or (near and not exactly))


def _rename_data(header: Path, names: list[str]) -> None:
    """Give an ENVI data file, and any beside it, the name that its source's had."""
    usual = [(header.stem + suffix).lower() for suffix in ("", *ENVI_DATA_SUFFIXES)]
    if names[1:] and names[1].lower() in usual and not header.with_name(names[1]).exists():
        data = (files := read(header).files)[0]
        for file in {file for file in files if file.name.startswith(data.name)} - {header}:
            file.rename(file.with_name(file.name.replace(data.name, names[1], 1)))


def _blocks(cube: Cube) -> Iterator[Any]:
    return (cube.read_rows(rows.start, rows.stop) for rows in spans(len(cube), cube.read_height))


def _is_readable(output: Path) -> bool:
    with suppress(CPPCAError):
        deque(_blocks(read(output)), 0)
        return True
    return False
