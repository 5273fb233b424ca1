"""The rasters that GDAL reads: ESRI BIL, JPEG 2000, PDS, ISIS, and folders of images.

GDAL passes over what it does not know in their text labels, so those are checked here.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cppca.checks import MAX_BANDS
from cppca.cube.axes import INTERLEAVE_ORDERS, Axes, parse_axes
from cppca.cube.cube import Cube, Extent, StoredCube, stacked, stored_bytes
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.text import number, numbers
from cppca.errors import FileError
from cppca.formats import registry
from cppca.formats.bands import in_one_unit, natural_key, series_name, take_bands, wavelengths_in
from cppca.formats.containers.variables import plain_attributes, without
from cppca.formats.enmap import with_enmap_xml
from cppca.formats.envi.pairs import TIFF_SUFFIXES
from cppca.formats.gdal import datasets
from cppca.formats.gdal.datasets import opened, planes, rasterio, spectral_bands
from cppca.formats.raw import stored_shape

_LABEL_SUFFIXES = (".lbl", ".LBL", ".xml")
_MAX_BYTES = 1 << 20  # Of a label that may be followed by its samples.
_PAIR = re.compile(r"""([\^\w]+)(?:\s*[=:]\s*|[ \t]+)(\([^)]*\)|"[^"]*"|\S+(?: *<\w+>)?)""")
_BESIDE = (".lbl", ".xml", ".hdr", ".ers", ".grd", ".prj", ".stx", ".clr", ".aux", ".ovr", ".msk")
# The keys that move or change samples, and the values that GDAL reads rightly. A type is followed
# by its size. "{row}" is the bytes in a row of one band, and "{line}" in one of all bands.
_UNDERSTOOD = {
    "BAND_STORAGE_TYPE": '"?BAND_SEQUENTIAL"?|LINE_INTERLEAVED',
    "SAMPLE_TYPE": r'"?(\w*UNSIGNED_INTEGER"?/8|((LSB|MSB|SUN|MAC)_UNSIGNED_|(?!\w*UNS)\w*)'
    r'INTEGER"?/16|((PC|IEEE|MSB|SUN|MAC)_)?REAL"?/(32|64))',
    "CORE_ITEM_TYPE": r"\w*UNSIGNED_INTEGER/1|(PC|MSB|SUN|MAC)_(UNSIGNED_)?INTEGER/2"
    r"|((PC|IEEE|SUN|MAC)_)?REAL/[48]",
    "AXIS_NAME": r"\(SAMPLE,LINE,BAND\)",
    "SUFFIX_ITEMS": r"\(0,0,0\)",
    "LINE_SUFFIX_BYTES": "0",
    "LAYOUT": "BIL|BIP|BSQ",
    "BYTEORDER": "I|M|INTEL|MOTOROLA|[LM]SBFIRST",
    "PIXELTYPE": "(UN)?SIGNEDINT|FLOAT",
    "NBITS": "8|16|32",
    "BANDROWBYTES": "{row}",
    "TOTALROWBYTES": "{row}|{line}",
    "BANDGAPBYTES": "0",
}
_SIZES = {"SAMPLE_TYPE": "SAMPLE_BITS", "CORE_ITEM_TYPE": "CORE_ITEM_BYTES"}
# The drivers of plain samples, with the key that says where they begin and their usual order.
_PLAIN = {
    "PDS": ("^IMAGE", "bsq"),
    "ISIS2": ("^QUBE", "bsq"),
    "ISIS3": ("STARTBYTE", "bsq"),
    "EHdr": ("SKIPBYTES", "bil"),
    "ERS": ("HEADEROFFSET", "bil"),
    "VICAR": ("LBLSIZE", ""),
    "PDS4": ("", ""),
    "RRASTER": ("", ""),
}
_ORDERS = {"BSQ": "bsq", "BIL": "bil", "BIP": "bip", "LINE_INTERLEAVED": "bil"}
_LISTS = {
    "WAVELENGTHS": "wavelength",
    "BAND_BIN_CENTER": "wavelength",
    "BAND_BIN_WIDTH": "fwhm",
    "BAND_BIN_UNIT": "wavelength_units",
}
_MARKS = r"(CORE_)?(NULL|(MISSING|INVALID)_CONSTANT|(LOW|HIGH)_(REPR|INSTR)_SATURATION)"
# The other keys of an ESRI header that are read.
_ESRI = r"N(ROWS|COLS|BANDS)|NODATA\w*|SKIPBYTES|UL[XY]MAP|[XY](DIM|LL\w+)|CELLSIZE|WAVELENGTHS"
_NAMED_OTHERS = 5  # So many other files are named as left out, and the rest are counted.


def find(path: Path) -> Path | None:
    """The file if GDAL reads it, or else a label beside it that describes it."""
    for candidate in (path, *(path.with_suffix(suffix) for suffix in _LABEL_SUFFIXES)):
        if candidate.is_file():
            _read_label(candidate)
        with suppress(rasterio.errors.RasterioError), opened(candidate) as dataset:
            described = [Path(file).name.lower() for file in dataset.files]
            if candidate == path or path.name.lower() in described:
                return candidate
    return None


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    """`variable` is the number of one image, from 1. GDAL's order of axes is bands, rows, cols."""
    _read_label(path)
    with opened(path) as dataset:
        names = [name for key, name in dataset.tags(ns="SUBDATASETS").items() if "_NAME" in key]
        files = list(dict.fromkeys([path, *map(Path, dataset.files)]))
        extent, stated, left_out = _examine(dataset) if not names else (None, {}, ())
    shapes = {}
    for index, name in enumerate(names := names or [str(path)], 1):
        with opened(name) as dataset:
            shapes[str(index)] = *dataset.shape, dataset.count
    chosen, others = choose_part(path, "image", shapes, variable)
    cube = read_images([names[int(chosen) - 1]], files, axes, stated)
    cube.left_out += (*left_out, *others)
    cube.extent = extent
    return with_enmap_xml(cube)


def read_images(
    names: Sequence[str],
    files: Sequence[Path],
    axes: Axes = None,
    notes: Mapping[str, Any] | None = None,
    store: Any = None,
) -> Cube:
    """One dataset as a cube; or several of one band each, as its bands.

    `notes` are tags that GDAL does not give, and `store` holds the samples if GDAL sees too few.
    """
    with opened(names[0]) as first:
        bands, images, tags = datasets.bands_of(first), [datasets.plane(first, 1)], first.tags()
        bands *= store.shape[0] if store else 1
        files = list(dict.fromkeys([*files, *(map(Path, first.files) if not names[1:] else ())]))
        for name in names[1 : MAX_BANDS + 1]:
            with opened(name) as dataset:
                if (dataset.shape, dataset.transform) != (first.shape, first.transform):
                    raise FileError(
                        f"{name} differs in size or position from {names[0]}; "
                        "resample the bands to one grid first."
                    )
                (band,) = datasets.bands_of(dataset)
                own = {key: v for key, v in dataset.tags().items() if tags.get(key) != v}
                bands.append(band._replace(tags=own | band.tags))
                images.append(datasets.plane(dataset, 1))
        if store is None:
            store = stacked(images) if names[1:] else datasets.planes(first, spectral_bands(first))
        # A tag that differs between the images describes their bands, and not the cube.
        varying = {key for band in bands[1 : len(images)] for key in band.tags if key in tags}
        bands[0].tags.update({key: tags[key] for key in varying - bands[0].tags.keys()})
        order = parse_axes(axes, store.shape) if axes else INTERLEAVE_ORDERS["bsq"]
        cube = StoredCube(store, order, files=files)
        metadata = datasets.describe_dataset(cube, first, bands, notes)
    if names[1:]:
        metadata = replace(metadata, tags=without(metadata.tags, [*varying]), interleave="bsq")
    if order != INTERLEAVE_ORDERS["bsq"]:  # GDAL's bands and pixels are not the cube's.
        kept = Metadata(nodata=metadata.nodata, tags=metadata.tags, interleave=metadata.interleave)
        if cube.companions or kept != metadata:
            cube.left_out += ("the position, masks and band descriptions, which fit other axes",)
        lists, tags = dict[str, Any](), {**kept.tags, **plain_attributes(notes or {})}
        take_bands(tags, cube.shape[2], lists)
        metadata, cube.companions = replace(kept, tags=tags, **in_one_unit(lists)), {}
    cube.metadata = metadata
    return cube


def choose_part(
    path: Path, kind: str, shapes: Mapping[str, tuple[int, ...]], wanted: str | None
) -> tuple[str, tuple[str, ...]]:
    """The user's part of a file, or else the largest; and the others, as left out."""
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    largest = [name for name, size in sizes.items() if size == max(sizes.values())]
    found = [name for name in shapes if name == wanted] if wanted else largest
    if len(found) != 1:
        problem = f"has no {kind} {wanted!r}" if wanted else "holds several cubes"
        listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise FileError(
            f"{path} {problem}; choose with --variable (variable= in Python): {listing:.400}."
        )
    others = ", ".join(name for name in shapes if name != found[0])
    return found[0], (f"{kind} {others}",) * bool(others)


def _read_label(path: Path) -> dict[str, str]:
    """The keys of a label, if the file starts with one. GDAL crashes on some that are refused."""
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES).partition(b"\0")[0].decode("latin-1")
    text = re.split(r"(?m)^\s*(?:END|End)\s*$", re.sub(r"(?s)/\*.*?\*/", "", text))[0]
    text = re.sub(r"(?is)\bWAVELENGTHS\s(.*)\bWAVELENGTHS_END", r"WAVELENGTHS (\1)", text)
    # A PDS label may describe other objects first, with the same keys.
    core = re.search(r"(?s)\bOBJECT\s*=\s*(IMAGE|(SPECTRAL_)?QUBE)\s.*", text)
    pairs = _PAIR.findall(f"{core[0]}\n{text}" if core else text)
    keys = {key.upper(): value for key, value in reversed(pairs)}
    row = (number(keys, "NCOLS") or 0) * (number(keys, "NBITS") or 8) // 8
    if keys.get("NBITS", "8") != "8":  # With no byte order, ESRI and GDAL assume opposite ones.
        keys.setdefault("BYTEORDER", "nothing")
    is_label = bool(core) or path.suffix.lower() == ".hdr"
    for key in (key for key in _UNDERSTOOD if is_label and key in keys):
        value = "".join(keys[key].split()) + (f"/{keys.get(_SIZES[key])}" if key in _SIZES else "")
        pattern = _UNDERSTOOD[key].format(row=row, line=row * (number(keys, "NBANDS") or 1))
        if not re.fullmatch(pattern, value, re.I):
            raise FileError(
                f"{path} gives {key} as {value:.40}, which cppca does not read. Convert the file "
                "with its maker's tools, or give a shape, dtype and interleave."
            )
    return keys


def _examine(dataset: Any) -> tuple[Extent, dict[str, Any], tuple[str, ...]]:
    """Where a dataset's samples lie, what else its label says of them, and what is left out."""
    files = list(map(Path, dataset.files))
    own = [file for file in files if file.suffix.lower() not in _BESIDE] or files[:1]
    data = max(own, key=lambda file: file.stat().st_size)
    extent = Extent(data, stored_bytes(planes(dataset, dataset.indexes)))
    # GDAL pads a PCIDSK file that is cut short. Unless tiled, it has all the blocks that it states.
    if dataset.driver == "PCIDSK" and dataset.block_shapes[0][0] == 1:
        with data.open("rb") as file:
            return Extent(data, 512 * int(file.read(32)[16:]), 0), {}, ()
    keys = _read_label(next((file for file in files if file.suffix.lower() == ".hdr"), files[0]))
    is_packed = "ENCODING_TYPE" in keys or "BASIC" in keys.get("COMPRESS", "")
    if dataset.driver not in _PLAIN or is_packed or data.suffix.lower() in TIFF_SUFFIXES:
        return extent, {}, ()
    pointer, order = _PLAIN[dataset.driver]
    start = re.findall(r"(?:^|,)\s*(\d+)\s*(<BYTES>)?\s*\)?$", keys.get(pointer, ""), re.I)
    count, in_bytes = (int(start[0][0]), start[0][1]) if start else (0, "")
    if count and order == "bsq":  # PDS and ISIS count from 1, in records unless they say bytes.
        count = (count - 1) * int((not in_bytes and number(keys, "RECORD_BYTES")) or 1)
    order = _ORDERS.get(keys.get("LAYOUT", keys.get("BAND_STORAGE_TYPE", "")).upper(), order)
    is_broken = not order or "TILELINES" in keys or number(keys, "LINE_PREFIX_BYTES")
    shape = (1,) if is_broken else stored_shape((*dataset.shape, dataset.count), order)
    stated: dict[str, Any] = {name: keys[key] for key, name in _LISTS.items() if key in keys}
    marks = [v for key in keys if re.fullmatch(_MARKS, key) for v in numbers(keys[key], 1) or ()]
    stated |= {"missing_value": marks} if marks else {}
    unread = [key for key in keys.keys() - _UNDERSTOOD.keys() if not re.fullmatch(_ESRI, key)]
    is_unread = dataset.driver == "ISIS2" or (dataset.driver == "EHdr" and bool(unread))
    return extent._replace(start=count, shape=shape), stated, ("the rest of the label",) * is_unread


def read_folder(path: Path, *, variable: str | None = None) -> Cube:
    """The bands are in natural order. `variable`, such as "scan_*.png", picks one series."""
    files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
    files.sort(key=lambda file: natural_key(file.name))
    images = _series(path, list(filter(registry.is_image, files)), variable)
    left_out: set[str] = set()
    for image in images:
        band = registry.read(image)
        if band.shape[2] > 1 or any(item.startswith("page") for item in band.left_out):
            raise FileError(f"{image} has several bands; name it, or leave it out of {path}.")
        files = [file for file in files if file not in band.files]
        left_out |= {*band.left_out}
    cube = read_images(list(map(str, images)), [path, *images])
    names = tuple(image.stem for image in images)
    stated = {} if cube.metadata.wavelengths else wavelengths_in(names)
    cube.metadata = replace(cube.metadata, band_names=cube.metadata.band_names or names, **stated)
    cube.left_out = tuple(sorted(left_out | {*cube.left_out}))
    cube.left_out += tuple(f"the file {file.name}" for file in files[:_NAMED_OTHERS])
    if more := files[_NAMED_OTHERS:]:
        cube.left_out += (f"{len(more)} more files",)
    return cube


def _series(folder: Path, images: list[Path], wanted: str | None) -> list[Path]:
    """The images whose names differ only in their numbers; or all, if none are numbered."""
    series = defaultdict(list)
    for image in images:
        series[series_name(image.stem) + image.suffix].append(image)
    several = {name: members for name, members in series.items() if len(members) > 1}
    if wanted is None and len(several) < 2:
        return next(iter(several.values()), images)
    if chosen := series.get(wanted or "") or [i for i in images if wanted and i.match(wanted)]:
        return chosen
    listing = ", ".join(f"{name} ({len(members)})" for name, members in (several or series).items())
    problem = f"has no images named {wanted!r}" if wanted else "holds several series of images"
    raise FileError(
        f"{folder} {problem}; choose with --variable (variable= in Python): {listing:.400}."
    )
