"""What GDAL says about a raster: its tags, position, masks and alpha bands."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cppca.cube.companions import VALIDITY, Companion
from cppca.cube.metadata import Metadata, crs
from cppca.cube.metadata.attributes import number
from cppca.cube.metadata.window import SPATIAL_KEYS
from cppca.cube.stored import View
from cppca.formats.bands import by_key, describe_bands, take_bands, take_shared, wavelengths_in
from cppca.formats.envi.header import LAYOUT_KEYS, normal_key
from cppca.formats.gdal.files import plane, planes, rasterio
from cppca.formats.text_attributes import take_values

#: rasterio passes no-data as a double, which cannot hold every 64-bit integer.
EXACT_NODATA = "exact_nodata"
COLOUR = "color_interpretation"
# GDAL works these domains out from the file's layout, or they are read apart from the rest.
OWN_DOMAINS = ("IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "SUBDATASETS", "RPC", "ENVI")
_ALPHA_ROWS = 9
_IMAGERY = {"CENTRAL_WAVELENGTH_UM": "wavelength", "FWHM_UM": "fwhm"}
_INVALID_KEYS = ("missing_value", "valid_range", "valid_min", "valid_max", "flag_values")
# GDAL's copies of a NetCDF variable's attributes, which the band's own properties repeat.
_REPEATED = re.compile(r"STATISTICS_\w+|NETCDF_VARNAME|_FillValue|scale_factor|add_offset")


class Described(NamedTuple):
    metadata: Metadata
    companions: dict[str, Companion]
    left_out: tuple[str, ...]


def spectral_bands(dataset: Any) -> list[int]:
    """The numbers of the bands that are not alpha."""
    # GDAL calls the last of any four bytes alpha, unless it is told not to.
    if dataset.dtypes == ("uint8",) * 4 and not _ends_in_alpha(dataset):
        return list(dataset.indexes)
    kinds = zip(dataset.indexes, dataset.colorinterp, strict=True)
    return [index for index, kind in kinds if kind.name != "alpha"] or list(dataset.indexes)


class Layer(NamedTuple):
    """One band's own description."""

    tags: dict[str, Any]
    imagery: dict[str, str]
    name: str | None
    nodata: float | None
    scale: float
    offset: float


def layers_of(dataset: Any) -> list[Layer]:
    properties = (dataset.descriptions, dataset.nodatavals, dataset.scales, dataset.offsets)
    units, colours = dataset.units, dataset.colorinterp
    layers = []
    for index in spectral_bands(dataset):
        tags = {key: v for key, v in dataset.tags(index).items() if not _REPEATED.fullmatch(key)}
        if units[index - 1]:
            tags["units"] = units[index - 1]
        if colours[index - 1].name not in ("gray", "undefined", "palette"):
            tags[COLOUR] = colours[index - 1].name
        stated = dataset.tags(index, ns="IMAGERY")
        imagery = {name: stated[key] for key, name in _IMAGERY.items() if key in stated}
        layers.append(Layer(tags, imagery, *(values[index - 1] for values in properties)))
    return layers


def describe(dataset: Any, layers: Sequence[Layer]) -> Described:
    """`layers` are the cube's bands: the dataset's, or those of several that are like it."""
    tags, left_out = _tags(dataset)
    per_band = by_key([layer.tags for layer in layers])
    envi = {normal_key(key.replace("_", " ")): v for key, v in dataset.tags(ns="ENVI").items()}
    # The TIFF's own position and no-data are the true ones.
    stale = (*LAYOUT_KEYS, *SPATIAL_KEYS[:4], "rpc info", "file type", "data ignore value")
    envi = {key: value for key, value in envi.items() if key not in stale}
    found = _bands(layers, per_band, tags, envi)
    values = list(dict.fromkeys(str(layer.nodata) for layer in layers if layer.nodata is not None))
    nodata = float(values[0]) if values else number({"": tags.pop(EXACT_NODATA, None)}, "")
    shared = {key: per_band.pop(key) for key in ("units", *_INVALID_KEYS) if key in per_band}
    attributes = take_shared(shared)
    attributes |= {key: tags.pop(key) for key in _INVALID_KEYS if key in tags}
    found |= take_values(tags, nodata)
    found |= {key: v for key, v in take_values(attributes, nodata).items() if v is not None}
    others = [value for value in map(float, values[1:]) if np.isfinite(value)]
    found["missing_values"] = [*(found["missing_values"] or ()), *others]
    # Many programs lose the flag of an alpha band. A wrong guess only keeps a band exact.
    if len(layers) == dataset.count and "wavelengths" not in found and _ends_in_alpha(dataset):
        per_band[VALIDITY] = [None] * (len(layers) - 1) + ["alpha"]
    by_pixel = dataset.interleaving == rasterio.enums.Interleaving.pixel
    interleave = "bil" if dataset.interleaving == rasterio.enums.Interleaving.line else "bsq"
    metadata = Metadata(
        **found | _position(dataset, left_out),
        nodata=nodata,
        interleave="bip" if by_pixel else interleave,
        attributes=attributes,
        band_attributes=per_band | shared,
        envi=envi,
        tags=tags,
    )
    return Described(metadata, _masks(dataset), tuple(left_out))


def _tags(dataset: Any) -> tuple[dict[str, Any], list[str]]:
    """The file's tags, with each further domain as a mapping; and what is left out."""
    tags: dict[str, Any] = dataset.tags()
    if tags.get("AREA_OR_POINT") == "Area":
        del tags["AREA_OR_POINT"]  # The default.
    left_out = []
    for domain in dataset.tag_namespaces():
        if domain.startswith(("xml:", "json:")):
            left_out.append(f"the {domain.partition(':')[2]} label")
        elif domain not in OWN_DOMAINS and (found := dataset.tags(ns=domain)):
            tags[domain] = found
    domains = {*dataset.tag_namespaces(1)} - {"IMAGERY", "IMAGE_STRUCTURE"}
    left_out += [f"the bands' {domain} tags" for domain in sorted(domains)]
    left_out += ["the colour table"] * (dataset.colorinterp[0].name == "palette")
    return tags, left_out


def _bands(
    layers: Sequence[Layer], per_band: dict[str, Any], tags: dict[str, Any], envi: dict[str, str]
) -> dict[str, Any]:
    """The per-band fields. The tags that they come from are removed."""
    known: dict[str, Any] = {}
    if any(layer.name for layer in layers):
        known["band_names"] = [layer.name or "" for layer in layers]
    for name, values, usual in (
        ("scales", [layer.scale for layer in layers], 1),
        ("offsets", [layer.offset for layer in layers], 0),
    ):
        known |= {name: values} if set(values) != {usual} else {}
    # GDAL's conversion from ENVI repeats the wavelengths as Band_1 and so on.
    repeated = [tags.pop(f"Band_{band + 1}", "") for band in range(len(layers))]
    units = tags.get("wavelength#units")
    domains = [value for value in tags.values() if isinstance(value, dict)]
    found = describe_bands([per_band, tags, envi, *domains], len(layers), **known)
    take_bands(envi, len(layers), {})  # What is left of these is a second copy.
    imagery = describe_bands([by_key([layer.imagery for layer in layers])], len(layers))
    if "wavelengths" not in found:  # GDAL rounds its own tags to 1 nm, so they come last.
        found |= wavelengths_in(repeated) or (
            imagery and imagery | {"wavelength_units": "Micrometers"}
        )
    return found if not units else {"wavelength_units": units} | found


def _position(dataset: Any, left_out: list[str]) -> dict[str, Any]:
    points, system = dataset.gcps
    transform = None if dataset.transform == rasterio.Affine.identity() else dataset.transform
    if transform and points and system != dataset.crs:
        left_out.append("the control points, which are in another coordinate system")
        points = []
    system = (points and system) or dataset.crs
    return {
        "crs": crs.shorten(system.to_wkt()) if system else None,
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
    if flags == {"per_dataset"}:
        values = plane(dataset, spectral[0], masks=True)
        masks["mask"] = Companion(values, ("rows", "cols"), {VALIDITY: "mask"})
    elif not flags:  # Each band has its own, as ISIS's special pixels give.
        values = View(planes(dataset, spectral, masks=True), (1, 2, 0))
        masks["mask"] = Companion(values, ("rows", "cols", "bands"), {VALIDITY: "mask"})
    return masks
