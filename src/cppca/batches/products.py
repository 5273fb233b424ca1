"""The plan of a run over many files: each product once, and what it is to become."""

import math
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cppca.batches.running import Outcome, Source
from cppca.errors import CPPCAError, InputError, NotACubeError
from cppca.files import reading
from cppca.formats.bands import series_name
from cppca.formats.envi.pairs import data_for, is_header
from cppca.formats.registry import ENVI_DATA_SUFFIXES, READERS, WRITERS, is_zarr
from cppca.inputs.open import kind_of, open_input
from cppca.stream.container.packets import ORIGIN, packet_at
from cppca.stream.container.summary import Origin

# Beside a product, such a file is its preview.
_PREVIEWS = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".gif")
# So many numbered images of one band each make their folder a cube.
_FEWEST_BANDS = 3


class Products:
    """What some arguments name, and those of the `kinds` that their folders hold.

    `layout` holds the options of `read`, and `skip` is a folder to stay out of.
    """

    def __init__(
        self, arguments: Sequence[Any], kinds: Sequence[str], layout: Any, skip: Any = os.devnull
    ) -> None:
        self._named, self._kinds, self._layout = set(arguments), kinds, layout
        self._folders, self._seen = list(filter(_is_tree, arguments)), {os.path.realpath(skip)}
        found = dict.fromkeys(path for given in arguments for path in self._walk(given))
        claimed, self.others = set[Source](), list[Outcome]()
        # Headers and the usual formats claim their other files before any of those is opened.
        ranks = dict.fromkeys(READERS, 2) | {".hdr": 1}
        for path in sorted(found, key=lambda p: not p.is_dir() and ranks.get(p.suffix.lower(), 3)):
            try:
                if path.absolute() not in claimed:
                    claimed.update(self._files_of(path))
                    found[path] = True
            except NotACubeError as reason:
                self.others.append(Outcome(path, "ignored", error=str(reason)))
        self.others = [other for other in self.others if other.source.absolute() not in claimed]
        self.sources: list[Source] = [path for path in found if found[path]]
        if not self.sources:
            why = f" {self.others[0].error}" if self.others else ""
            raise InputError(f"No {' or '.join(kinds)} was found; check the paths.{why}")

    def _walk(self, path: Any) -> Iterator[Any]:
        """Links are followed, but no folder is entered twice."""
        if not _is_tree(path) or (path.name.startswith(".") and path not in self._named):
            yield from () if path.name.startswith(".cppca-") else [path]
        elif (real := os.path.realpath(path)) not in self._seen:
            self._seen.add(real)
            if "cube" in self._kinds and _holds_bands(path, self._layout):
                yield path
            for inner in sorted(path.iterdir()):
                yield from self._walk(inner)

    def _files_of(self, path: Source) -> Sequence[Path]:
        """A file that is damaged or missing counts as a product, so that it fails in its turn."""
        try:
            kind = kind_of(path)
            if path not in self._named:
                ordinary = (path.is_dir() or Path(path).is_file()) and not path.name.startswith(".")
                if not ordinary or path.suffix.lower() in _PREVIEWS or kind not in self._kinds:
                    raise NotACubeError(f"{path} is hidden, a picture, or of another kind.")
            opens = kind == "cube" and kind in self._kinds
            return open_input(path, **self._layout).content.files if opens else ()
        except NotACubeError:
            raise
        except CPPCAError:
            header = Path(path).absolute()
            return data_for(header) if is_header(header) and header.exists() else ()

    def outputs(self, folder: Path, suffix: str | None) -> dict[Source, Path]:
        """By absolute input, its output. With no suffix, streams go back to their sources."""
        sources, homes = [source.absolute() for source in self.sources], self._mirror()
        choices = {s: _choices(s, folder / homes.get(s, ""), suffix) for s in sources}
        inputs, taken, outputs = set(map(_key, sources)), set[str](), dict.fromkeys(sources, folder)
        for source in sorted(sources, key=lambda source: not choices[source][0]):
            names = choices[source][1:]
            free = [name for name in names if _key(name) not in taken]
            if not free or _key(free[0]) in inputs:
                raise InputError(
                    f"{source} would become {names[0]}, which is an input or another's output; "
                    "rename it, or use another folder."
                )
            outputs[source] = free[0]
            taken.add(_key(free[0]))
        return outputs

    def _mirror(self) -> dict[Source, str]:
        """Each file's folder, from the nearest one that holds all the arguments."""
        files = [path.absolute() for path in self.sources if isinstance(path, Path)]
        # Files that are named one by one go side by side, unless their names would meet.
        if not self._folders and len({path.stem.casefold() for path in files}) == len(files):
            return {}
        parents = [os.path.normpath(path / "..") for path in files]
        root = os.path.commonpath([*map(os.path.abspath, self._folders), *parents])
        return {f: os.path.relpath(parent, root) for f, parent in zip(files, parents, strict=True)}


def _is_tree(path: Any) -> bool:
    listed = path.is_dir() and os.access(path, os.R_OK)
    return listed and not (is_zarr(path) or path.suffix.lower() == ".zarr")


def _holds_bands(folder: Path, layout: Mapping[str, Any]) -> bool:
    with suppress(CPPCAError):
        images = open_input(folder, **layout).content.files[1:]
        return len(images) >= _FEWEST_BANDS and len({series_name(i.stem) for i in images}) == 1
    return False


def _choices(source: Source, home: Path, suffix: str | None) -> tuple[bool, Path, Path]:
    """Whether the usual output is this input's by right, that output, and one for a clash."""
    name = Path(source.stem)
    # ENVI's headers are called x.hdr or x.img.hdr.
    stem = name.stem if name.suffix.lower() in ENVI_DATA_SUFFIXES else name.name
    if suffix == ".cppca":
        usual, longer = home / (stem + suffix), home / (source.name + suffix)
        return source.name in names_in(usual), longer if longer.exists() else usual, longer
    recorded = Path(*names_in(source)[:1] if suffix is None else ())
    if recorded.suffix.lower() in WRITERS:
        return True, home / recorded, home / (source.stem + recorded.suffix)
    suffix = suffix or ".hdr"
    return False, home / ((recorded.stem or stem) + suffix), home / (source.stem + suffix)


def names_in(stream: Source) -> list[str]:
    """The names of its source that a stream records. They are not trusted to stay in a folder."""
    with suppress(CPPCAError), reading(stream), stream.open("rb") as file:
        if (first := packet_at(file, 0, math.inf)) and first.kind == ORIGIN:
            names = Origin.parse(first.read(file) or b"").names
            return [name for name in names if Path(name).name == name != ".."]
    return []


def _key(path: Source) -> str:
    """Archives move to file systems that ignore case, and how accents are composed."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()
