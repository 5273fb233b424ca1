"""Which pages of a TIFF are the cube, and which way round: tifffile knows ImageJ, OME and more."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from cppca.cube.axes import Axes, kept_axes
from cppca.cube.cube import Cube, Extent
from cppca.errors import FileError, require
from cppca.formats.containers.variables import without
from cppca.formats.gdal.rasters import choose_part, read_images
from cppca.formats.raw import RawArray

tifffile = require("tifffile", extra="geotiff", purpose="TIFF")

_DESCRIPTION = "TIFFTAG_IMAGEDESCRIPTION"
# What ImageJ and tifffile say of a stack's layout, which would be untrue of a copy.
_LAYOUT_KEYS = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack", "shape", "axes")


def read(path: Path, variable: str | None, axes: Axes) -> Cube:
    """`variable` is the number of a page, from 1, or a range such as "2-17" that an error lists."""
    with _complaints() as complaints, tifffile.TiffFile(path) as tiff:
        pages = list(tiff.pages)
        # Other programs copy the description of a single page of bands, true or not.
        n_complaints, is_whole = len(complaints), len(pages) == 1 and pages[0].ndim > 2
        stacks = _stacks(tiff)
        if complaints[: n_complaints if is_whole else None]:
            raise FileError(f"{path} is damaged or cut short ({complaints[0]}); copy it again.")
        shapes = {name: shape for name, (_, shape, _) in stacks.items()}
        if variable and variable.isdecimal() and 0 < int(variable) <= len(pages):
            page = pages[int(variable) - 1]
            if variable not in stacks:
                stacks[variable], shapes[variable] = ([page], page.shape, page.axes), page.shape
        name, left_out = choose_part(path, "page", shapes, variable)
        members, shape, letters = stacks[name]
        first, notes = members[0].keyframe, _notes(tiff, members[0].index)
        if len(shape) > 3 or (len(members) > 1 and first.ndim > 2) or first.imagedepth > 1:
            raise FileError(
                f"{path} has {len(members)} pages with the axes {letters} of {shape}; split it, "
                "or choose one page by its number with --variable (variable= in Python)."
            )
        count = math.prod(shape) // first.size
        if (claimed := notes.get("images", 0)) > max(count, len(pages)) and not is_whole:
            raise FileError(f"{path} should hold {claimed} images, and has fewer; copy it again.")
        files = list(dict.fromkeys(Path(page.parent.filehandle.path) for page in members))
        held = sum(sum(page.databytecounts) for page in pages)
        tags = sum(tag.valuebytecount for tag in first.tags) * len(pages)
        left_out += ("the orientation",) * (first.tags.valueof("Orientation", 1) != 1)
        extent, store = Extent(path, held + tags), None
        if count > len(members):  # The largest stacks list one page, and the rest follow it.
            dtype = first.dtype.newbyteorder(tiff.byteorder)
            store = RawArray(path, (count, *first.shape), dtype, first.dataoffsets[0])
            extent = Extent(path, store.extent.n_bytes + held - first.nbytes, store.offset)
        names = [f"GTIFF_DIR:off:{page.offset}:{page.parent.filehandle.path}" for page in members]
        stated = tiff.is_imagej or tiff.is_ome or tiff.is_shaped
    if not axes and {"X", "Y"} < {*letters}:
        roles = [{"Y": "rows", "X": "cols"}.get(letter, "bands") for letter in letters]
        axes = roles[2:] + roles[:2] if first.axes == "YXS" else roles  # GDAL puts samples first.
    notes = without(notes, [*_LAYOUT_KEYS, "truncated"])
    names = [str(path)] if [page.offset for page in members] == [pages[0].offset] else names
    cube = read_images(names, list(dict.fromkeys([path, *files])), axes, notes, store)
    if stated:
        cube.metadata = replace(cube.metadata, tags=without(cube.metadata.tags, [_DESCRIPTION]))
    cube.left_out += (*left_out, *["the OME-XML"] * tiff.is_ome)
    cube.extent = extent
    return cube


def _stacks(tiff: Any) -> dict[str, tuple[list[Any], tuple[int, ...], str]]:
    """The pages, shape and axes of each series, by its page numbers. Masks and overviews are none.

    Pages that state no stack of their own form one with all others of their size and type.
    """
    found, loose = [], defaultdict(list)
    for series in tiff.series:
        if None in (pages := list(series)):
            raise FileError(f"{tiff.filename} lacks some of its images; copy all of its files.")
        if series.kind not in ("generic", "uniform") and series.ndim > 2:
            kept = kept_axes(series.shape, series.axes)
            letters = "".join(series.axes[axis] for axis in kept)
            found.append((pages, tuple(series.shape[axis] for axis in kept), letters))
            continue
        for page in (page for level in series.levels for page in level):
            if not (page.index and (page.keyframe.is_reduced or page.keyframe.is_mask)):
                loose[page.shape, page.dtype].append(page)
    for pages in loose.values():
        pages.sort(key=lambda page: page.index)
        count = (len(pages),) * (len(pages) > 1)
        found.append((pages, count + pages[0].shape, "I" * len(count) + pages[0].keyframe.axes))
    numbers = [[page.index + 1 for page in pages] for pages, *_ in found]
    names = ["-".join(map(str, sorted({min(own), max(own)}))) for own in numbers]
    return dict(zip(names, found, strict=True))


def _notes(tiff: Any, page: int) -> dict[str, Any]:
    """What ImageJ or tifffile says of the stack that has this page, under the usual names."""
    notes = dict(tiff.imagej_metadata or (not page and (tiff.shaped_metadata or [{}])[0]) or {})
    if "Labels" in notes:
        notes["frame_labels" if notes.get("frames", 1) > 1 else "band_names"] = notes.pop("Labels")
    return notes


@contextmanager
def _complaints() -> Iterator[list[str]]:
    """tifffile logs what is wrong with a file, and goes on. One bad tag does no harm."""
    found, thread = [], threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.ERROR:
            found.extend([record.getMessage()] * ("TiffTag" not in record.getMessage()))
        return record.thread != thread

    tifffile.logger().addFilter(note)
    try:
        yield found
    finally:
        tifffile.logger().removeFilter(note)
