"""Encode or decode many files. A journal of what each output came from tells what is done."""

import hashlib
import json
import math
import os
import shutil
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import spans
from cppca.batches.running import Outcome, Resources, run_all
from cppca.cube.cube import Cube
from cppca.decoding.decode import decode_file
from cppca.decoding.sources import open_source
from cppca.encoding.encode import encode_file
from cppca.errors import CPPCAError, FileError, InputError
from cppca.files import clear_leftovers, lock_of, reading, scratch_for, writing
from cppca.formats.registry import ENVI_DATA_SUFFIXES, WRITERS
from cppca.inputs.info import info
from cppca.inputs.open import open_input, read

_JOURNAL = ".cppca-journal"
_REPLACE = "replace it with --overwrite, or use another folder"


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
    """Turns each input into the file of `folder` that has its stem and `suffix`."""

    folder: Path
    suffix: str
    #: Those of `encode_file` or `decode_file` that decide the output's bytes.
    options: Mapping[str, Any]
    overwrite: bool = False
    #: The options of `read`.
    layout: Mapping[str, Any] = field(default_factory=dict)

    @property
    def _encodes(self) -> bool:
        return self.suffix == ".cppca"

    def run(self, sources: Sequence[Path], resources: Resources) -> Iterator[Outcome]:
        """The outcome of each input. Paths must be absolute, since a cluster's folder differs."""
        self._refuse_clashes(sources)
        self._options_digest = _digest_options({**self.options, **self.layout})
        with writing(self.folder):
            if self.folder.exists() and not self.folder.is_dir():
                raise FileError(f"{self.folder} is a file; give --into the name of a folder.")
            self.folder.mkdir(parents=True, exist_ok=True)
        self._entries, made = _read_journal(journal := self.folder / _JOURNAL), []
        task = "Encoding" if self._encodes else "Decoding"
        for outcome in run_all(task, self, sources, resources):
            made += [outcome.output] if outcome.output else []
            if outcome.entry:
                with writing(journal), journal.open("a", encoding="ascii") as file:
                    file.write(json.dumps(outcome.entry) + "\n")
            yield outcome
        clear_leftovers(made)

    def __call__(self, source: Path, resources: Resources, most: float) -> Outcome | None:
        if self._encodes:
            opened: Any = open_input(source, **self.layout).content
        else:
            opening = {name: self.options[name] for name in ("salvage", "stream")}
            opened = open_source(source, jobs=resources.jobs, **opening)
        if math.prod((opened if isinstance(opened, Cube) else opened.layout).shape) > most:
            return None
        output, result = self._output_of(source), None
        job = [_digest_files(opened.files or [source]), self._options_digest]
        # A writer that is killed while it holds the lock can leave a part of its output.
        overwrite = self.overwrite or (lock_of(output).exists() and not output.exists())
        if (known := self._entries.get(output.name)) and output.exists() and not overwrite:
            if known[2:] != [self._digest(output)]:
                # A file that still reads may hold someone's changes, so it is not replaced unasked.
                overwrite = known[:2] == job and not self._is_sound(output)
            elif known[:2] == job:
                return Outcome(source, "skipped", output)
            else:
                cause = "with other options" if known[0] == job[0] else "from another input"
                raise FileError(f"{output} was made {cause}; {_REPLACE}.")
        if overwrite or not output.exists():
            result = self._convert(opened, output, overwrite, resources)
        else:
            self._confirm(opened, output, resources)
        entry = [output.name, *job, self._digest(output)]
        return Outcome(source, "done" if result else "skipped", output, result, entry=entry)

    def _output_of(self, source: Path) -> Path:
        name = Path(source.stem or source.resolve().name)
        # ENVI's headers are called x.hdr or x.img.hdr.
        stem = name.stem if name.suffix.lower() in ENVI_DATA_SUFFIXES else name.name
        return self.folder / (stem + self.suffix)

    def _refuse_clashes(self, sources: Sequence[Path]) -> None:
        inputs, makers = set(map(_key, sources)), dict[str, Path]()
        for source in sources:
            if (key := _key(output := self._output_of(source))) in makers:
                raise InputError(
                    f"{makers[key]} and {source} would both become {output.name}; "
                    "give only one of them, or rename one."
                )
            if key in inputs:
                raise InputError(f"The output {output} is an input too; use another folder.")
            makers[key] = source

    def _confirm(self, opened: Any, output: Path, resources: Resources) -> None:
        """An output that the journal does not vouch for is done if making it again gives it."""
        with writing(output):
            (scratch := scratch_for(output)).mkdir()
        try:
            self._convert(opened, again := scratch / output.name, False, resources)
            if self._digest(again) != self._digest(output):
                problem = "exists, and is not what this input and these options give"
                raise FileError(f"{output} {problem}; {_REPLACE}.")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _digest(self, output: Path) -> str:
        with suppress(CPPCAError):
            return _digest_files([output] if self._encodes else read(output).files)
        return ""

    def _convert(self, opened: Any, output: Path, overwrite: bool, resources: Resources) -> Any:
        convert: Any = encode_file if self._encodes else decode_file
        return convert(opened, output, overwrite=overwrite, **resources._asdict(), **self.options)

    def _is_sound(self, output: Path) -> bool:
        """Whether all of an output can be read."""
        with suppress(CPPCAError):
            if self._encodes:
                return bool(info(output, verify=True))
            cube = read(output)
            for rows in spans(len(cube), cube.read_height):
                cube.read_rows(rows.start, rows.stop)
            return True
        return False


def _digest_files(paths: Iterable[Path]) -> str:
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


def _digest_options(options: Mapping[str, Any]) -> str:
    """Of the options that were given. One that is a Path stands for its file's contents."""

    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return _digest_files([value])
        return value.tolist() if isinstance(value, np.ndarray) else repr(value)

    given = {name: value for name, value in options.items() if value is not None}
    return hashlib.sha256(json.dumps(given, sort_keys=True, default=plain).encode()).hexdigest()


def _key(path: Path) -> str:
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
