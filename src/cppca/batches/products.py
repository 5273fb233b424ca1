"""Find each product in some files and folders once, however many files it has."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from cppca.addresses import Address
from cppca.batches.running import Outcome, Source
from cppca.errors import CPPCAError, InputError, NotACubeError
from cppca.files import reading
from cppca.formats.bands import series_name
from cppca.formats.envi.pairs import data_for, is_header
from cppca.formats.registry import READERS, is_zarr
from cppca.inputs.open import is_cppca, open_input

# Beside a product, such a file is its preview.
_PREVIEWS = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".gif")
# So many numbered images of one band each make their folder a cube.
_FEWEST_BANDS = 3


def find_products(
    arguments: Sequence[Source], kinds: Sequence[str], layout: Mapping[str, Any], skip: Any = None
) -> tuple[dict[Source, PurePath], list[Outcome]]:
    """Each product with its folder in a mirror of the tree; and the other files.

    `kinds` are those that a folder is searched for: "cube", "stream" or "prior". `layout` holds
    the options of `read`, and `skip` is a folder to stay out of.
    """
    folders = [path for path in arguments if isinstance(path, Path) and _is_tree(path)]
    seen, found = {os.path.realpath(skip or os.devnull)}, list[Source]()
    places: dict[Any, PurePath] = {}
    for path in arguments:
        if isinstance(path, Address) and path.is_dir():
            with reading(path):
                places |= (remote := path.files())
            found += remote
        else:
            found += _walk(path, seen, layout, "cube" in kinds) if path in folders else [path]
    found = list(dict.fromkeys(found))
    named, claimed, products, others = set(arguments), set[Source](), set(), []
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
    local = [path for path in products if isinstance(path, Path)]
    # Files that are named one by one go side by side, unless their names would meet.
    if local and (folders or len({path.stem.casefold() for path in local}) < len(local)):
        plain = {path: Path(os.path.normpath(path)) for path in (*folders, *local)}
        root = os.path.commonpath([plain[p] for p in folders] + [plain[p].parent for p in local])
        places |= {path: plain[path].relative_to(root) for path in local}
    homes = {path: places.get(path, PurePath()).parent for path in found if path in products}
    return homes, [other for other in others if other.source not in claimed]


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
    path: Source, named: bool, kinds: Sequence[str], layout: Mapping[str, Any]
) -> Sequence[Source]:
    """A file that is damaged or missing counts as a product, so that it fails in its turn."""
    try:
        ours = path.suffix == ".cppca" if isinstance(path, Address) else is_cppca(path)
        kind = "prior" if path.suffix == ".prior" else "stream" if ours else "cube"
        if not named and (path.name.startswith(".") or path.suffix.lower() in _PREVIEWS):
            raise NotACubeError(f"{path} is hidden, or a picture; name it to take it too.")
        if isinstance(path, Path) and path.exists() and not (path.is_dir() or path.is_file()):
            raise NotACubeError(f"{path} is not an ordinary file.")
        if not named and (kind not in kinds or (kind == "cube" and isinstance(path, Address))):
            raise NotACubeError(f"{path} is {'not a stream' if kind == 'cube' else f'a {kind}'}.")
        return open_input(path, **layout).content.files if kind == "cube" and kind in kinds else ()
    except NotACubeError:
        raise
    except CPPCAError:
        return data_for(Path(path)) if is_header(Path(path)) and Path(path).exists() else ()
