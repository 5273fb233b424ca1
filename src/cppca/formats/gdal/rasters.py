"""The rasters that GDAL reads: ESRI BIL, JPEG 2000, PDS, ISIS and others."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cppca.checks import MAX_BANDS
from cppca.cube.axes import INTERLEAVE_ORDERS, Axes, parse_axes
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.cube.stored import StoredCube, stacked
from cppca.errors import FileError
from cppca.formats.bands import in_one_unit, take_bands
from cppca.formats.containers.variables import plain_attributes, without
from cppca.formats.gdal import datasets
from cppca.formats.gdal.datasets import opened, rasterio, spectral_bands
from cppca.formats.gdal.labels import examine, read_label

_LABEL_SUFFIXES = (".lbl", ".LBL", ".xml")


def find(path: Path) -> Path | None:
    """The file if GDAL reads it, or else a label beside it that describes it."""
    for candidate in (path, *(path.with_suffix(suffix) for suffix in _LABEL_SUFFIXES)):
        if candidate.is_file():
            read_label(candidate)
        with suppress(rasterio.errors.RasterioError), opened(candidate) as dataset:
            described = [Path(file).name.lower() for file in dataset.files]
            if candidate == path or path.name.lower() in described:
                return candidate
    return None


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    """`variable` is the number of one image, from 1. GDAL's order of axes is bands, rows, cols."""
    read_label(path)
    with opened(path) as dataset:
        names = [name for key, name in dataset.tags(ns="SUBDATASETS").items() if "_NAME" in key]
        files = list(dict.fromkeys([path, *map(Path, dataset.files)]))
        extent, stated, left_out = examine(dataset) if not names else (None, {}, ())
    shapes = {}
    for number, name in enumerate(names := names or [str(path)], 1):
        with opened(name) as dataset:
            shapes[str(number)] = *dataset.shape, dataset.count
    chosen, others = choose_part(path, "image", shapes, variable)
    cube = read_images([names[int(chosen) - 1]], files, axes, stated)
    cube.left_out += (*left_out, *others)
    cube.extent = extent
    return cube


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
        cube = StoredCube(store, order, files=files, chunks=store.chunks)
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
