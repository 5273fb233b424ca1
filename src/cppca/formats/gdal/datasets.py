"""An open GDAL dataset: its bands as lazy arrays, its tags, its position and its masks."""

import re
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cppca.cube.companions import VALIDITY, Companion
from cppca.cube.cube import AxisView, Cube, LazyArray
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.position import MAP_KEYS, shorten_wkt
from cppca.errors import require
from cppca.files import reading
from cppca.formats.bands import by_key, in_one_unit, take_bands, take_shared, wavelengths_in
from cppca.formats.containers.variables import plain_attributes
from cppca.formats.description import VALUE_KEYS, completed, describe
from cppca.formats.envi.pairs import LAYOUT_KEYS, SIZE_KEYS, format_header, normal_key

rasterio = require("rasterio", extra="geotiff", purpose="GeoTIFF, or another of GDAL's formats,")

# Formats that hold their own samples. Others, such as VRT, can point at any file or address.
DRIVERS = (
    *("GTiff", "JP2OpenJPEG", "PNG", "JPEG", "BMP", "PNM"),
    *("ISIS3", "ISIS2", "PDS", "PDS4", "VICAR"),
    *("EHdr", "HFA", "LAN", "ERS", "PCIDSK", "NITF", "RRASTER"),
)
#: A tag for no-data, which rasterio passes as a double that cannot hold every 64-bit integer.
WIDE_NODATA = "exact_nodata"
COLOUR = "color_interpretation"
#: GDAL works these domains out from the file's layout, or they are read apart from the rest.
OWN_DOMAINS = ("IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "SUBDATASETS", "RPC", "ENVI")
# Keys of the ENVI domain that are dropped, since the file's own layout and position are true.
_STALE_KEYS = (*LAYOUT_KEYS, *MAP_KEYS, "rpc info", "file type", "data ignore value")
# GDAL's copies of a NetCDF variable's attributes, which the band's own properties repeat.
_REPEATED = re.compile(r"STATISTICS_\w+|NETCDF_VARNAME|_FillValue|scale_factor|add_offset")
_IMAGERY = {"CENTRAL_WAVELENGTH_UM": "wavelength_um", "FWHM_UM": "fwhm_um"}
# ISIS's special pixels lie outside these. In floats they are huge, which is invalid anyway.
_ISIS_RANGES = {"uint8": [1, 254], "int16": [-32752, 32767], "uint16": [3, 65522]}
# Without these, GDAL pads a raw file, a PNG or a JPEG that is cut short.
_STRICT = {
    "GDAL_ONE_BIG_READ": False,
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
}
_ALPHA_ROWS = 9  # A limit on the rows that are read to tell whether a band is alpha.
_WARNINGS_LOCK = threading.Lock()


class RasterBand(NamedTuple):
    """What GDAL says of one band. `imagery` is its wavelength and width in that domain."""

    tags: dict[str, Any]
    imagery: dict[str, str]
    name: str | None
    nodata: float | None
    scale: float
    offset: float


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the warning that a raster has no position. Filters are global, hence the lock."""
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield


@contextmanager
def opened(name: object, drivers: Sequence[str] = DRIVERS) -> Iterator[Any]:
    """A file, or a subdataset by GDAL's name for it."""
    with rasterio.Env(**_STRICT):
        with quietly():
            dataset = rasterio.io.DatasetReader(str(name), driver=list(drivers), sharing=False)
        with dataset:
            yield dataset


def planes(dataset: Any, indexes: Sequence[int], *, masks: bool = False) -> LazyArray:
    """Some bands of an open dataset, or their masks, as (bands, rows, cols)."""
    kinds = (dataset.dtypes[index - 1].replace("complex_int16", "complex64") for index in indexes)
    dtype = np.dtype("u1") if masks else np.result_type(*set(kinds))
    fetch = partial(_fetch, dataset.name, dataset.driver, tuple(indexes), masks)
    return LazyArray((len(indexes), *dataset.shape), dtype, fetch, (1, *dataset.block_shapes[0]))


def plane(dataset: Any, index: int, *, masks: bool = False) -> AxisView:
    """One band, or its mask, as (rows, cols)."""
    return AxisView(planes(dataset, [index], masks=masks), (1, 2))


def _fetch(name: str, driver: str, indexes: Any, masks: bool, key: tuple[slice, ...]) -> Any:
    # Closing the file empties GDAL's block cache, so that it never outgrows one strip.
    with reading(re.sub(r"^GTIFF_DIR:off:\d+:", "", name)), opened(name, [driver]) as dataset:
        read = dataset.read_masks if masks else dataset.read
        return read(indexes[key[0]], window=rasterio.windows.Window.from_slices(*key[1:]))


def spectral_bands(dataset: Any) -> list[int]:
    """The numbers of the bands that are not alpha."""
    # GDAL calls the last of any four 8-bit bands alpha, unless it is told not to.
    if dataset.dtypes == ("uint8",) * 4 and not _ends_in_alpha(dataset):
        return list(dataset.indexes)
    kinds = zip(dataset.indexes, dataset.colorinterp, strict=True)
    return [index for index, kind in kinds if kind.name != "alpha"] or list(dataset.indexes)


def bands_of(dataset: Any) -> list[RasterBand]:
    properties = (dataset.descriptions, dataset.nodatavals, dataset.scales, dataset.offsets)
    units, colours = dataset.units, dataset.colorinterp
    bands = []
    for index in spectral_bands(dataset):
        tags = {key: v for key, v in dataset.tags(index).items() if not _REPEATED.fullmatch(key)}
        if units[index - 1]:
            tags["units"] = units[index - 1]
        if colours[index - 1].name not in ("gray", "undefined", "palette"):
            tags[COLOUR] = colours[index - 1].name
        stated = dataset.tags(index, ns="IMAGERY")
        imagery = {name: stated[key] for key, name in _IMAGERY.items() if key in stated}
        bands.append(RasterBand(tags, imagery, *(values[index - 1] for values in properties)))
    return bands


def describe_dataset(
    cube: Cube, dataset: Any, bands: Sequence[RasterBand], notes: Mapping[str, Any] | None = None
) -> Metadata:
    """A cube's metadata. Its masks and what is left out are added to the cube itself.

    `bands` are the dataset's, or those of several that are like it. `notes` are further tags.
    """
    tags, per_band = _tags(cube, dataset), by_key([band.tags for band in bands])
    tags |= plain_attributes(notes or {})
    envi = {normal_key(key.replace("_", " ")): v for key, v in dataset.tags(ns="ENVI").items()}
    envi = {key: value for key, value in envi.items() if key not in _STALE_KEYS}
    interleave = {"PIXEL": "bip", "LINE": "bil"}.get(getattr(dataset.interleaving, "value", ""))
    known = _position(cube, dataset) | {"interleave": interleave or "bsq", "tags": tags}
    for name, values, usual in (
        ("band_names", [band.name or "" for band in bands], ""),
        ("scales", [band.scale for band in bands], 1),
        ("offsets", [band.offset for band in bands], 0),
    ):
        known |= {name: values} if set(values) != {usual} else {}
    # GDAL repeats a variable's attributes in each band; `flatten` puts them among the tags.
    attributes = take_shared(per_band, ("units", *VALUE_KEYS))
    attributes |= {key: tags.pop(key) for key in (*VALUE_KEYS, WIDE_NODATA) if key in tags}
    if dataset.driver == "ISIS3" and dataset.dtypes[0] in _ISIS_RANGES:
        attributes["valid_range"] = _ISIS_RANGES[dataset.dtypes[0]]
    per_band["_FillValue"] = [band.nodata for band in bands]
    # GDAL's conversion from ENVI repeats the wavelengths as Band_1 and so on.
    repeated = [tags.pop(f"Band_{band + 1}", "") for band in range(len(bands))]
    elsewhere = [tags, envi, *(value for value in tags.values() if isinstance(value, dict))]
    metadata = describe(len(bands), cube.dtype, known, attributes, per_band, elsewhere)
    take_bands(envi, len(bands), {})  # What is left of these lists is a second copy.
    # GDAL rounds the IMAGERY domain to 1 nm, so it comes last.
    found = {"wavelength_units": tags.get("wavelength#units")} | metadata.present()
    found = found if metadata.wavelengths else found | wavelengths_in(repeated)
    take_bands(by_key([band.imagery for band in bands]), len(bands), found)
    metadata = Metadata(**in_one_unit(found))
    # Many programs lose the flag of an alpha band. A wrong guess only keeps a band exact.
    if len(bands) == dataset.count and not metadata.wavelengths and _ends_in_alpha(dataset):
        per_band[VALIDITY] = [None] * (len(bands) - 1) + ["alpha"]
    cube.companions = _masks(dataset)
    return replace(metadata, band_attributes=per_band, envi=envi)


def add_side_files(cube: Cube) -> bool:
    """Complete an ENVI cube from GDAL's .aux.xml and .msk files; False if GDAL cannot open it."""
    with suppress(rasterio.errors.RasterioError), opened(cube.files[0], ["ENVI"]) as dataset:
        bands, own = bands_of(dataset), cube.metadata
        if (*dataset.shape, len(bands)) != cube.shape:
            return False
        # GDAL repeats the header in its ENVI domain, and makes names of the wavelengths.
        found = replace(describe_dataset(cube, dataset, bands), envi={})
        if own.wavelengths and found.band_names and found.band_names[0][:1].isdigit():
            found = replace(found, band_names=None)
        if own.transform and not own.crs:
            found = replace(found, crs=None)
        nodata = own.nodata if found.nodata is None else found.nodata
        cube.metadata = replace(completed(own, found), nodata=nodata)
        cube.files = tuple(dict.fromkeys([*cube.files, *map(Path, dataset.files)]))
        return True
    return False


def envi_crs(header: Mapping[str, str]) -> str | None:
    """The coordinate system that GDAL makes of a header's `map info` and `projection info`."""
    layout = dict.fromkeys((*SIZE_KEYS, "data type"), "1")
    keys = {key: header[key] for key in ("map info", "projection info") if key in header}
    text = format_header({**layout, "interleave": "bsq", **keys})
    with (
        rasterio.MemoryFile(b"\0" * 8, filename="place.img") as data,
        rasterio.MemoryFile(text, dirname=Path(data.name).parent.name, filename="place.hdr"),
        suppress(rasterio.errors.RasterioError),
        opened(data.name, ["ENVI"]) as dataset,
    ):
        if dataset.crs and (dataset.crs.is_projected or dataset.crs.is_geographic):
            return shorten_wkt(dataset.crs.to_wkt())
    return None


def _tags(cube: Cube, dataset: Any) -> dict[str, Any]:
    """The file's tags, with each further domain as a mapping."""
    tags: dict[str, Any] = dataset.tags()
    if tags.get("AREA_OR_POINT") == "Area":
        del tags["AREA_OR_POINT"]  # The default.
    for domain in dataset.tag_namespaces():
        if domain.startswith(("xml:", "json:")):
            cube.left_out += (f"the {domain.partition(':')[2]} label",)
        elif domain not in OWN_DOMAINS and (found := dataset.tags(ns=domain)):
            tags[domain] = found
    domains = {*dataset.tag_namespaces(1)} - {"IMAGERY", "IMAGE_STRUCTURE"}
    cube.left_out += tuple(f"the bands' {domain} tags" for domain in sorted(domains))
    cube.left_out += ("the colour table",) if dataset.colorinterp[0].name == "palette" else ()
    return tags


def _position(cube: Cube, dataset: Any) -> dict[str, Any]:
    points, system = dataset.gcps
    transform = None if dataset.transform == rasterio.Affine.identity() else dataset.transform
    if transform and points and system != dataset.crs:
        cube.left_out += ("the control points, which are in another coordinate system",)
        points = []
    system = (points and system) or dataset.crs
    return {
        "crs": shorten_wkt(system.to_wkt()) if system else None,
        "transform": transform,
        "gcps": [(point.row, point.col, point.x, point.y, point.z or 0) for point in points],
        "rpcs": dataset.tags(ns="RPC"),
    }


def _ends_in_alpha(dataset: Any) -> bool:
    """Whether the last band is only ever transparent or opaque, going by a few of its rows."""
    dtype = np.dtype(dataset.dtypes[-1])
    if dtype.kind != "u" or dataset.count < 2:
        return False
    band, opaque = plane(dataset, dataset.count), False
    for row in np.unique(np.linspace(0, dataset.height - 1, _ALPHA_ROWS, dtype=int)).tolist():
        values = band[row : row + 1]
        if not np.isin(values, (0, np.iinfo(dtype).max)).all():
            return False
        opaque |= bool(values.any())
    return opaque


def _masks(dataset: Any) -> dict[str, Companion]:
    spectral = spectral_bands(dataset)
    masks: dict[str, Companion] = {}
    for index in sorted({*dataset.indexes} - {*spectral}):
        name = f"alpha_{index}" if masks else "alpha"
        details = {VALIDITY: "alpha", "band": index, "long_name": dataset.descriptions[index - 1]}
        details = {key: value for key, value in details.items() if value}
        masks[name] = Companion(plane(dataset, index), ("rows", "cols"), details)
    flags = {flag.name for flag in dataset.mask_flag_enums[spectral[0] - 1]}
    if flags - {"nodata"} == {"per_dataset"}:
        values = plane(dataset, spectral[0], masks=True)
        masks["mask"] = Companion(values, ("rows", "cols"), {VALIDITY: "mask"})
    elif not flags and dataset.driver != "ISIS3":  # Each band has its own.
        values = AxisView(planes(dataset, spectral, masks=True), (1, 2, 0))
        masks["mask"] = Companion(values, ("rows", "cols", "bands"), {VALIDITY: "mask"})
    return masks
