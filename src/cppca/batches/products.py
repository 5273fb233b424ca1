"""The plan of a run over many files: each product once, and what it is to become."""

import math
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cppca.batches.running import Source
from cppca.errors import CPPCAError, InputError, NotACubeError
from cppca.files import reading
from cppca.formats.bands import series_name
from cppca.formats.envi.pairs import ENVI_DATA_SUFFIXES, data_for, headers_for, is_header
from cppca.formats.registry import READERS, WRITERS, is_zarr
from cppca.inputs.open import kind_of, open_input
from cppca.stream.container.packets import ORIGIN, packet_at
from cppca.stream.container.summary import Origin

# Beside a product, such a file is its preview.
_PREVIEWS = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".gif")
# So many numbered images of one band each make their folder a cube.
_FEWEST_BANDS = 3


class Products:
    """What some arguments name, and those of the `kinds` that their folders hold.

    `layout` holds the options of `read`, and `skip` is a folder to stay out of. Paths are made
    absolute, since a cluster's folder differs.
    """

    def __init__(
        self, arguments: Sequence[Any], kinds: Sequence[str], layout: Any, skip: Any = os.devnull
    ) -> None:
        self._named, self._kinds, self._layout = set(arguments), kinds, layout
        self._seen, self._claimed = {os.path.realpath(skip)}, set[Source]()
        #: Every file that was met, with its path as the arguments spell it.
        self.spelled = {path.absolute(): path for given in arguments for path in self._walk(given)}
        # Headers and the usual formats claim their other files before any of those is opened.
        ranks, reasons = dict.fromkeys(READERS, 2) | {".hdr": 1}, dict[Source, str]()
        order = sorted(
            self.spelled, key=lambda p: not p.is_dir() and ranks.get(p.suffix.lower(), 3)
        )
        for path in (path for path in order if path not in self._claimed):
            reasons[path] = self._claim(path)
        self.sources = [path for path in self.spelled if reasons.get(path) == ""]
        #: Why each file that is part of no product is left alone.
        self.others = {p: why for p, why in reasons.items() if why and p not in self._claimed}
        if not self.sources:
            why = next(iter(self.others.values()), "")
            raise InputError(f"No {' or '.join(kinds)} was found; check the paths. {why}".strip())

    def _walk(self, path: Any) -> Iterator[Any]:
        """Links are followed, but no folder is entered twice."""
        named, real = path in self._named, os.path.realpath(path)
        is_tree = path.is_dir() and not (is_zarr(path) or path.suffix.lower() == ".zarr")
        if not (is_tree and os.access(path, os.R_OK) and (named or path.name[0] != ".")):
            yield from () if path.name.startswith(".cppca-") else [path]
        elif named or real not in self._seen:
            self._seen.add(real)
            if "cube" in self._kinds and _holds_bands(path, self._layout):
                yield path
            for inner in sorted(path.iterdir()):
                yield from self._walk(inner)

    def _claim(self, path: Any) -> str:
        """Note a product's files, or else say why this is none. A damaged one fails in its turn."""
        try:
            kind, suffix = kind_of(path), path.suffix.lower()
            if self.spelled[path] not in self._named:
                ordinary = (path.is_dir() or path.is_file()) and not path.name.startswith(".")
                if not ordinary or suffix in _PREVIEWS or kind not in self._kinds:
                    return f"{path} is hidden, a picture, or of another kind."
            if kind == "cube" and isinstance(path, Path) and kind in self._kinds:
                if suffix not in READERS and self._claimed.intersection(headers_for(path)):
                    return f"{path} is not the data file of its header."
                self._claimed.update(open_input(path, **self._layout).content.files)
        except NotACubeError as reason:
            return str(reason)
        except CPPCAError:
            if isinstance(path, Path) and is_header(path) and path.exists():
                self._claimed.update([path, *data_for(path)])
        return ""

    def outputs(self, folder: Path, suffix: str | None) -> dict[Source, Path]:
        """Each source's output. With no suffix, streams go back to their own sources' names."""
        homes, inputs, taken = self._mirror(), set(map(_key, self.sources)), set[str]()
        choices = {s: _choices(s, folder / homes.get(s, ""), suffix) for s in self.sources}
        outputs = dict.fromkeys(choices, folder)
        for source, (_, usual, longer) in sorted(choices.items(), key=lambda item: not item[1][0]):
            outputs[source] = output = longer if _key(usual) in taken else usual
            if _key(output) in taken or _key(output) in inputs:
                raise InputError(
                    f"{source} would become {output}, which is an input or another's output; "
                    "rename it, or use another folder."
                )
            taken.add(_key(output))
        return outputs

    def _mirror(self) -> dict[Source, str]:
        """Each file's folder, from the nearest one that holds all the arguments."""
        parents = {s: os.path.normpath(s / "..") for s in self.sources if isinstance(s, Path)}
        folders = [
            os.path.normpath(p.absolute()) for p in self._named if p.is_dir() and not is_zarr(p)
        ]
        # Files that are named one by one go side by side, unless their names would meet.
        if not folders and len({path.stem.casefold() for path in parents}) == len(parents):
            return {}
        root = os.path.commonpath([*folders, *parents.values()])
        return {path: os.path.relpath(parent, root) for path, parent in parents.items()}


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
