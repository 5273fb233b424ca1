"""TIFF. tifffile, which knows ImageJ and OME, finds the cube's pages; GDAL does the rest."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import STORED_AXES, Axes, kept_axes
from cppca.cube.companions import VALIDITY, Companion
from cppca.cube.cube import Cube, Extent
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.position import MAP_KEYS, rasterio_crs
from cppca.cube.metadata.text import as_text, flattened, number
from cppca.errors import FileError, require
from cppca.formats.containers.variables import without
from cppca.formats.description import completed, flatten
from cppca.formats.enmap import with_enmap_xml
from cppca.formats.envi.pairs import data_for, headers_for, read_header, scalar
from cppca.formats.envi.rasters import to_metadata
from cppca.formats.gdal.datasets import COLOUR, OWN_DOMAINS, WIDE_NODATA, opened, quietly, rasterio
from cppca.formats.gdal.rasters import choose_part, read_images
from cppca.formats.output import Output, Writer, arranged
from cppca.formats.raw import RawArray

_CACHE_BYTES = 32 << 20  # A limit on GDAL's block cache, whose default is 5% of the memory.
_STRIP_BYTES = 1 << 16  # A limit on a TIFF strip, which a reader loads whole.
_BAND_TAGS = {"wavelengths": "wavelength", "fwhm": "fwhm", "good_bands": "bbl"}
tifffile = require("tifffile", extra="geotiff", purpose="TIFF")

_DESCRIPTION = "TIFFTAG_IMAGEDESCRIPTION"
# What ImageJ and tifffile say of a stack's layout, which would be untrue of a copy.
_LAYOUT_KEYS = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack", "shape", "axes")


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    """An ENVI header beside the file describes it, unless it has a data file of its own."""
    cube = _read_stack(path, variable, axes)
    for beside in headers_for(path)[:1]:
        header = read_header(beside) or {}
        stated = scalar(header, "file type").lower() == "tiff"
        sizes = tuple(number(header, key) for key in ("lines", "samples", "bands"))
        if stated and sizes != cube.shape:
            raise FileError(
                f"{beside} describes a cube of {sizes} but {path.name} holds {cube.shape}; "
                "correct the header, or move it away."
            )
        if stated or (sizes == cube.shape and not {*data_for(beside)} - {path}):
            own, found = cube.metadata, to_metadata(header, cube.shape[2], cube.dtype, str(beside))
            if own.transform or own.gcps:  # The header comes first, except for the position.
                envi, crs = without(found.envi, MAP_KEYS), own.crs or found.crs
                found = replace(found, envi=envi, crs=crs, transform=own.transform, gcps=own.gcps)
            cube.metadata = completed(found, own)
            cube.files += (beside,)
    return with_enmap_xml(cube)


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    rows, columns, bands = output.shape
    metadata, dtype = output.metadata, output.portable_dtype
    by_pixel = metadata.interleave == "bip"
    row_bytes = columns * dtype.itemsize * (bands if by_pixel else 1)
    nested = (k for k, v in metadata.tags.items() if isinstance(v, dict) and k not in OWN_DOMAINS)
    domains = {k: flattened(metadata.tags[k]) for k in nested if k.replace("_", "").isalnum()}
    keys, per_band, arrays = flatten(metadata, output.companions, without(metadata.tags, domains))
    alphas, mask, left_out = _place_masks(arrays, bands, dtype)
    if metadata.gcps and metadata.transform:
        left_out += ("the control points, which a TIFF cannot have beside a transform",)
    if isinstance(metadata.nodata, int) and abs(metadata.nodata) > 1 << 53:  # Past a double.
        keys[WIDE_NODATA], metadata = str(metadata.nodata), replace(metadata, nodata=None)
    if "units" in metadata.attributes:
        per_band.setdefault("units", [keys.pop("units")] * bands)
    envi = {key.replace(" ", "_"): value for key, value in metadata.envi.items()}
    profile = {
        "dtype": dtype,
        "crs": metadata.crs and rasterio_crs(metadata.crs),
        "transform": metadata.transform and rasterio.Affine(*metadata.transform),
        "nodata": metadata.nodata,
        "interleave": "pixel" if by_pixel else "band",
        "photometric": "minisblack",
        "blockysize": max(1, min(output.row_chunk, _STRIP_BYTES // row_bytes)),
    }
    settings = rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True)
    with output.staged() as (path,), settings:
        with quietly():
            file = rasterio.open(path, "w", "GTiff", columns, rows, bands + len(alphas), **profile)
        with file:
            if metadata.gcps and not metadata.transform:
                points = [rasterio.control.GroundControlPoint(*point) for point in metadata.gcps]
                file.gcps = points, file.crs or rasterio.CRS()
            for domain, tags in {"": keys, "RPC": metadata.rpcs, "ENVI": envi, **domains}.items():
                _update_tags(file, 0, domain or None, tags)
            _describe_bands(file, metadata, per_band, alphas)
            store = partial(_store, file, alphas, mask)
            yield (writer := Writer(output.path, output.shape, store, left_out=left_out))
        _check_complete(path)
        if Path(f"{path}.aux.xml").exists():
            writer.left_out += ("the coordinate system, which GeoTIFF's keys cannot express",)


def _place_masks(
    arrays: Mapping[str, Companion], bands: int, dtype: np.dtype[Any]
) -> tuple[dict[int, Companion], Companion | None, tuple[str, ...]]:
    """The alpha bands by number, the mask, and the other arrays, which a TIFF cannot hold."""
    alphas: dict[int, Companion] = {}
    mask, left_out = None, []
    for name, array in arrays.items():
        role = array.attributes.get(VALIDITY) if array.dims == ("rows", "cols") else None
        if role == "alpha" and np.can_cast(array.values.dtype, dtype):
            index, last = array.attributes.get("band", 0), bands + len(alphas) + 1
            alphas[int(index) if index in range(max(alphas, default=1) + 1, last) else last] = array
        elif role and mask is None:
            mask = array
        else:
            left_out.append(f"the array {name}")
    return alphas, mask, tuple(left_out)


def _describe_bands(
    file: Any, metadata: Metadata, lists: dict[str, list[str]], alphas: Mapping[int, Companion]
) -> None:
    """Set each band's properties. Those of the `lists` that are not properties become tags."""
    spectral = [index for index in file.indexes if index not in alphas]
    for name, key in _BAND_TAGS.items():
        if values := getattr(metadata, name):
            lists[key] = list(map(as_text, values))
    if metadata.wavelength_units:
        lists["wavelength_units"] = [metadata.wavelength_units] * len(spectral)
    kinds = rasterio.enums.ColorInterp.__members__
    colours = [kinds.get(name, kinds["undefined"]) for name in lists.pop(COLOUR, ())]
    alpha_names = [as_text(alpha.attributes.get("long_name", "")) for alpha in alphas.values()]
    for name, values, for_alpha in (
        ("colorinterp", colours, [kinds["alpha"]] * len(alphas)),
        ("descriptions", metadata.band_names, alpha_names),
        ("units", lists.pop("units", None), []),
        ("scales", metadata.scales, []),
        ("offsets", metadata.offsets, []),
    ):
        if values or any(for_alpha):
            given = dict(zip(spectral, values or (), strict=False))
            given |= dict(zip(alphas, for_alpha, strict=False))
            usual = enumerate(getattr(file, name), 1)
            setattr(file, name, [given.get(i, "" if v is None else v) for i, v in usual])
    nanometres = metadata.nanometres()
    for band, index in enumerate(spectral):
        _update_tags(file, index, None, {key: v[band] for key, v in lists.items() if v[band]})
        if nanometres:
            micrometres = f"{nanometres[band] / 1000:.12g}"
            file.update_tags(index, ns="IMAGERY", CENTRAL_WAVELENGTH_UM=micrometres)


def _store(
    file: Any, alphas: Mapping[int, Companion], mask: Companion | None, start: int, block: Array
) -> None:
    rows, dtype = slice(start, start + len(block)), np.dtype(file.dtypes[0])
    window = rasterio.windows.Window(0, start, block.shape[1], len(block))
    spectral = [index for index in file.indexes if index not in alphas]
    file.write(arranged(block, STORED_AXES["bsq"], dtype), spectral, window=window)
    for index, alpha in alphas.items():
        file.write(np.asarray(alpha.values[rows], dtype), index, window=window)
    if mask:
        file.write_mask(np.asarray(mask.values[rows]) != 0, window=window)


def _update_tags(dataset: Any, band: int, domain: str | None, tags: Mapping[str, str]) -> None:
    # GDAL ends a key at "=" or ":", and "bidx" and "ns" are arguments of update_tags.
    keys = (key.replace("=", "_").replace(":", "_") + "_" * (key in ("bidx", "ns")) for key in tags)
    if tags:
        dataset.update_tags(band, ns=domain, **dict(zip(keys, tags.values(), strict=True)))


def _check_complete(path: Path) -> None:
    """rasterio only logs an error in the writes that GDAL leaves until the file is closed."""
    with opened(path) as dataset:
        height = dataset.block_shapes[0][0]
        strip = (dataset.height - 1) // height
        offset, size = (
            int(dataset.get_tag_item(f"BLOCK_{item}_0_{strip}", "TIFF", bidx=dataset.count) or 0)
            for item in ("OFFSET", "SIZE")
        )
        samples = dataset.height * dataset.width * dataset.count
        least = max(offset + size, samples * np.dtype(dataset.dtypes[0]).itemsize)
    if not size or path.stat().st_size < least:
        raise OSError("GDAL could not write all of it")


def _read_stack(path: Path, variable: str | None, axes: Axes) -> Cube:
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
        first = members[0].keyframe
        shaped = not members[0].index and tiff.shaped_metadata  # It describes the first stack.
        notes = dict(tiff.imagej_metadata or (shaped or [{}])[0])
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
    if "Labels" in notes:
        notes["frame_labels" if notes.get("frames", 1) > 1 else "band_names"] = notes.pop("Labels")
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
