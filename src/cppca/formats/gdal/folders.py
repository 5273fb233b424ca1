"""A folder with one image a band."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from cppca.cube.cube import Cube
from cppca.errors import FileError
from cppca.formats import registry
from cppca.formats.bands import natural_key, series_name, wavelengths_in

_SUFFIXES = (*registry.PICTURE_SUFFIXES, ".tif", ".tiff")
_NAMED_OTHERS = 5  # So many other files are named as left out, and the rest are counted.


def read(path: Path, *, variable: str | None = None) -> Cube:
    """The bands are in natural order. `variable`, such as "scan_*.png", picks one series."""
    files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
    files.sort(key=lambda file: natural_key(file.name))
    images = _series(path, [file for file in files if file.suffix.lower() in _SUFFIXES], variable)
    # GDAL is imported late, so that a folder with no images does not ask for the extra.
    from cppca.formats.gdal.rasters import read_images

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
    if not images:
        raise FileError(
            f"The folder {folder} is not a Zarr store, and has no images to take as bands; "
            "name a file in it."
        )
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
