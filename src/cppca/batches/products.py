"""The plan of a run over many files: each product once, and what it is to become."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from cppca.batches.running import Outcome
from cppca.errors import CPPCAError, InputError, NotACubeError
from cppca.formats.bands import series_name
from cppca.formats.envi.pairs import data_for, is_header
from cppca.formats.registry import ENVI_DATA_SUFFIXES, READERS, WRITERS, is_zarr
from cppca.inputs.open import is_cppca, open_input
from cppca.stream.container.ending import Origin, read_end
from cppca.stream.container.packets import StreamFile

# Beside a product, such a file is its preview.
_PREVIEWS = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".gif")
# So many numbered images of one band each make their folder a cube.
_FEWEST_BANDS = 3


def find_products(
    arguments: Sequence[Path], kinds: Sequence[str], layout: Mapping[str, Any], skip: Any = None
) -> tuple[dict[Path, PurePath], list[Outcome]]:
    """Each product with its folder in a mirror of the tree; and the other files.

    `kinds` are those that a folder is searched for: "cube", "stream" or "prior". `layout` holds
    the options of `read`, and `skip` is a folder to stay out of.
    """
    folders = [path for path in arguments if _is_tree(path)]
    seen = {os.path.realpath(skip or os.devnull)}
    trees: dict[Path, Any] = {f: _walk(f, seen, layout, "cube" in kinds) for f in folders}
    found = list(dict.fromkeys(path for given in arguments for path in trees.get(given, [given])))
    named, claimed, products, others = set(arguments), set[Path](), set(), []
    # Headers and the usual formats claim their other files before any of those is opened.
    ranks = dict.fromkeys(READERS, 2) | {".hdr": 1}
    for path in sorted(found, key=lambda p: 0 if p.is_dir() else ranks.get(p.suffix.lower(), 3)):
        try:
            if path not in claimed:
                claimed.update(_files_of(path, path in named, kinds, layout))
                products.add(path)
        except NotACubeError as reason:
            others.append(Outcome(path, "ignored", error=str(reason)))
    if not products:
        why = f" {others[0].error}" if others else ""
        raise InputError(f"No {' or '.join(kinds)} was found; check the paths.{why}")
    places = _mirror(folders, list(products))
    homes = {path: places.get(path, PurePath()) for path in found if path in products}
    return homes, [other for other in others if other.source not in claimed]


def _mirror(folders: list[Path], files: list[Path]) -> dict[Path, PurePath]:
    """Each file's folder, from the nearest one that holds all the files and the folders."""
    # Files that are named one by one go side by side, unless their names would meet.
    if not folders and len({path.stem.casefold() for path in files}) == len(files):
        return {}
    parents = {path: Path(os.path.normpath(path)).parent for path in files}
    root = os.path.commonpath([*map(os.path.normpath, folders), *parents.values()])
    return {path: parent.relative_to(root) for path, parent in parents.items()}


def _is_tree(path: Path) -> bool:
    return path.is_dir() and not (is_zarr(path) or path.suffix.lower() == ".zarr")


def _walk(folder: Path, seen: set[str], layout: Mapping[str, Any], cubes: bool) -> Iterator[Path]:
    """Links are followed, but no folder is entered twice."""
    seen.add(os.path.realpath(folder))
    with suppress(CPPCAError):
        images = open_input(folder, **layout).content.files[1:] if cubes else ()
        if len(images) >= _FEWEST_BANDS and len({series_name(i.stem) for i in images}) == 1:
            yield folder
    for path in sorted(folder.iterdir()):
        if not _is_tree(path) or path.name.startswith(".") or not os.access(path, os.R_OK):
            yield from () if path.name.startswith(".cppca-") else [path]
        elif os.path.realpath(path) not in seen:
            yield from _walk(path, seen, layout, cubes)


def _files_of(
    path: Path, named: bool, kinds: Sequence[str], layout: Mapping[str, Any]
) -> Sequence[Path]:
    """A file that is damaged or missing counts as a product, so that it fails in its turn."""
    try:
        kind = "prior" if path.suffix == ".prior" else "stream" if is_cppca(path) else "cube"
        if not named and (path.name.startswith(".") or path.suffix.lower() in _PREVIEWS):
            raise NotACubeError(f"{path} is hidden, or a picture; name it to take it too.")
        if path.exists() and not (path.is_dir() or path.is_file()):
            raise NotACubeError(f"{path} is not an ordinary file.")
        if not named and kind not in kinds:
            raise NotACubeError(f"{path} is {'not a stream' if kind == 'cube' else f'a {kind}'}.")
        return open_input(path, **layout).content.files if kind == "cube" and kind in kinds else ()
    except NotACubeError:
        raise
    except CPPCAError:
        return data_for(path) if is_header(path) and path.exists() else ()


def name_outputs(homes: Mapping[Path, Path], suffix: str | None) -> dict[Path, Path]:
    """The output of each input, in its folder. With no suffix, streams go back to their sources."""
    choices = {source: _choices(source, home, suffix) for source, home in homes.items()}
    rivals, outputs = defaultdict(list), dict[str, Path]()
    for usual, _, owns in choices.values():
        rivals[_key(usual)].append(owns)
    inputs, named = {_key(source) for source in homes}, {}
    for source, (usual, longer, owns) in choices.items():
        claims = rivals[_key(usual)]
        wins = len(claims) == 1 or (owns and sum(claims) == 1)
        named[source] = output = usual if wins else longer
        if outputs.setdefault(_key(output), source) != source:
            raise InputError(
                f"{outputs[_key(output)]} and {source} would both become {output.name}; "
                "give only one of them, or rename one."
            )
        if _key(output) in inputs:
            raise InputError(f"The output {output} is an input too; use another folder.")
    return named


def _choices(source: Path, home: Path, suffix: str | None) -> tuple[Path, Path, bool]:
    """The usual output, one for when others want that too, and whether it is its by right."""
    name = Path(source.stem)
    # ENVI's headers are called x.hdr or x.img.hdr.
    stem = name.stem if name.suffix.lower() in ENVI_DATA_SUFFIXES else name.name
    if suffix == ".cppca":
        usual, longer = home / (stem + suffix), home / (source.name + suffix)
        return longer if longer.exists() else usual, longer, source.name in names_in(usual)
    recorded = Path(*names_in(source)[:1] if suffix is None else ())
    if recorded.suffix.lower() in READERS.keys() & WRITERS:
        return home / recorded, home / (source.stem + recorded.suffix), True
    suffix = suffix or ".hdr"
    return home / ((recorded.stem or stem) + suffix), home / (source.stem + suffix), False


def names_in(stream: Path) -> list[str]:
    """The names of its source that a stream records. They are not trusted to stay in a folder."""
    with suppress(CPPCAError), StreamFile(stream).open() as file:
        names = Origin.of(*end).names if (end := read_end(file)) else ()
        return [name for name in names if Path(name).name == name != ".."]
    return []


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
