"""The rasters that GDAL reads: TIFF, ESRI BIL, JPEG 2000, PDS, ISIS and others."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cppca.checks import MAX_BANDS
from cppca.cube.axes import INTERLEAVE_ORDERS, Axes, parse_axes
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.cube.stored import StoredCube, stacked
from cppca.errors import FileError
from cppca.formats.gdal import datasets
from cppca.formats.gdal.datasets import opened, rasterio, spectral_bands
from cppca.formats.raw import RawArray

_DESCRIPTION = "TIFFTAG_IMAGEDESCRIPTION"
# How ImageJ and tifffile begin their notes on a stack's layout.
_LAYOUT = re.compile(r'ImageJ=|\{"shape"')
_LABEL_SUFFIXES = (".lbl", ".LBL", ".xml")


def find(path: Path) -> Path | None:
    """The file if GDAL reads it, or else a label beside it that describes it."""
    for candidate in (path, *(path.with_suffix(suffix) for suffix in _LABEL_SUFFIXES)):
        with suppress(rasterio.errors.RasterioError), opened(candidate) as dataset:
            described = [Path(file).name.lower() for file in dataset.files]
            if candidate == path or path.name.lower() in described:
                return candidate
    return None


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    """`variable` is the number of one page, from 1. GDAL's order of axes is bands, rows, cols."""
    with opened(path) as dataset:
        pages = [name for key, name in dataset.tags(ns="SUBDATASETS").items() if "_NAME" in key]
        files = [path, *map(Path, dataset.files)]
        description = dataset.tags().get(_DESCRIPTION, "")
        claimed = re.match(r"(?s)ImageJ=.*?images=(\d+)", description)
        if claimed and int(claimed[1]) > max(len(pages), dataset.count):
            raise FileError(
                f"{path} holds {claimed[1]} images but lists fewer pages, as ImageJ's largest "
                "stacks do; save it as BigTIFF."
            )
        left_out = _check_raw(dataset, path)
    pages = pages or [str(path)]
    names = {str(number): page for number, page in enumerate(pages, 1)}
    if variable is not None and variable not in names:
        raise FileError(f"{path} has no page {variable!r}; give a number from 1 to {len(pages)}.")
    chosen = [names[variable]] if variable else _band_pages(path, pages)
    stated = _stated_axes(description) if len(chosen) > 1 else None
    cube = read_images(chosen, list(dict.fromkeys(files)), axes or stated)
    if len(chosen) > 1 and _LAYOUT.match(description):  # It would be untrue of any copy.
        tags = {key: value for key, value in cube.metadata.tags.items() if key != _DESCRIPTION}
        cube.metadata = replace(cube.metadata, tags=tags)
    others = ", ".join(number for number, page in names.items() if page not in chosen)
    cube.left_out += (*left_out, *([f"page {others}"] if others else []))
    return cube


def read_images(names: Sequence[str], files: Sequence[Path], axes: Axes = None) -> Cube:
    """One dataset as a cube; or several of one band each, as its bands."""
    with opened(names[0]) as first:
        bands, images, tags = datasets.bands_of(first), [datasets.plane(first, 1)], first.tags()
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
        store = stacked(images) if names[1:] else datasets.planes(first, spectral_bands(first))
        # A tag that differs between the images describes their bands, and not the cube.
        varying = {key for band in bands[1 : len(images)] for key in band.tags if key in tags}
        bands[0].tags.update({key: tags[key] for key in varying - bands[0].tags.keys()})
        order = parse_axes(axes, store.shape) if axes else INTERLEAVE_ORDERS["bsq"]
        cube = StoredCube(store, order, files=files, chunks=store.chunks)
        metadata = datasets.describe_dataset(cube, first, bands)
    if names[1:]:
        own = {key: value for key, value in metadata.tags.items() if key not in varying}
        metadata = replace(metadata, tags=own, interleave="bsq")
    if order != INTERLEAVE_ORDERS["bsq"]:  # GDAL's bands and pixels are not the cube's.
        kept = Metadata(nodata=metadata.nodata, tags=metadata.tags, interleave=metadata.interleave)
        if cube.companions or kept != metadata:
            cube.left_out += ("the position, masks and band descriptions, which fit other axes",)
        metadata, cube.companions = kept, {}
    cube.metadata = metadata
    return cube


def _band_pages(path: Path, pages: Sequence[str]) -> list[str]:
    """The pages of the size that holds the most samples; the rest are previews or notes."""
    shapes = []
    for page in pages:
        with opened(page) as dataset:
            shapes.append((*dataset.shape, len(spectral_bands(dataset))))
    counts = Counter(shapes)
    best = max(counts, key=lambda shape: counts[shape] * math.prod(shape))
    if best[2] > 1 and counts[best] > 1:
        raise FileError(
            f"{path} has {counts[best]} pages of {best[2]} bands each; choose one by its number "
            "with --variable (variable= in Python)."
        )
    return [page for page, shape in zip(pages, shapes, strict=True) if shape == best]


def _stated_axes(description: str) -> list[str] | None:
    """The order of a stack's axes, where tifffile has noted it: "YXC", for example."""
    stated = re.match(r'\{"shape".*"axes": *"([A-Z]{3})"', description)
    if not stated or stated[1].count("Y") != 1 or stated[1].count("X") != 1:
        return None
    return [{"Y": "rows", "X": "cols"}.get(axis, "bands") for axis in stated[1]]


def _check_raw(dataset: Any, path: Path) -> tuple[str, ...]:
    """Refuse an ESRI file of which GDAL would read only a part. Returns what else it holds."""
    if dataset.driver != "EHdr":
        return ()
    shape, dtype = (dataset.count, *dataset.shape), np.dtype(dataset.dtypes[0])
    # Bands of fewer than 8 bits are packed, and take less room.
    packed = dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS")
    return () if packed else RawArray(path, shape, dtype).check_whole()
