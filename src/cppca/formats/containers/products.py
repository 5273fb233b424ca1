"""Products that describe themselves in ways of their own: NEON, PRISMA, HDF-EOS and EnMAP."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np

from cppca.cube.cube import Cube
from cppca.cube.metadata import to_plain
from cppca.cube.metadata.position import map_info_crs, map_info_transform
from cppca.cube.metadata.text import as_text, number, numbers, parse_floats
from cppca.files import reading
from cppca.formats.bands import normal_name
from cppca.formats.containers.position import portable_wkt
from cppca.formats.containers.variables import Container, Variable

_PRISMA_CUBES = {"VNIR_Cube": "Vnir", "SWIR_Cube": "Swir"}
_PRISMA_FULL_SCALE = 65535  # Level 2 spreads its range over 16 bits.
_ENMAP_IMAGE = re.compile(r"(.*-)SPECTRAL_IMAGE(_VNIR|_SWIR)?(_COG)?", re.I)
_ENMAP_TAGS = {
    "wavelengths": "wavelengthCenterOfBand",
    "fwhm": "FWHMOfBand",
    "scales": "GainOfBand",
    "offsets": "OffsetOfBand",
}


def adapt(cube: Variable, container: Container) -> tuple[Variable, dict[str, Any]]:
    """The variable with its axes named, and the fields of Metadata that only its product gives."""
    if cube.leaf in _PRISMA_CUBES and len(cube.shape) == 3:
        stated = container.groups[""]
        known = _prisma_bands(stated, _PRISMA_CUBES[cube.leaf], cube.shape[1])
        known |= _prisma_place(stated, cube.shape[0], cube.shape[2])
        return replace(cube, dimensions=("rows", "bands", "cols")), known
    if cube.name.startswith("HDFEOS/"):
        return _hdf_eos(cube, container)
    return cube, _neon(cube, container)


def _neon(cube: Variable, container: Container) -> dict[str, Any]:
    """NEON keeps an ENVI `map info` and an EPSG code as datasets beside the cube."""
    group = f"{cube.group}Metadata/Coordinate_System/"
    names = (f"{group}Map_Info", f"{group}EPSG Code")
    used = [v for v in container.variables if v.name in names and v.size == 1]
    given = {variable.leaf: as_text(to_plain(variable.values())).strip() for variable in used}
    if "Map_Info" not in given:
        return {}
    container.variables = [variable for variable in container.variables if variable not in used]
    position, code = given["Map_Info"], given.get("EPSG Code", "")
    crs = f"EPSG:{code}" if code.isdecimal() else map_info_crs(position)
    return {"transform": map_info_transform(position), "crs": crs}


def _prisma_bands(stated: Mapping[str, Any], sensor: str, bands: int) -> dict[str, Any]:
    """PRISMA describes its two cubes in the file's own attributes."""
    known: dict[str, Any] = {"nodata": 0}  # Outside the swath, and in bands that are not in use.
    if wavelengths := numbers(stated.get(f"List_Cw_{sensor}"), bands):
        known |= {"wavelengths": wavelengths, "wavelength_units": "nm"}
    if widths := numbers(stated.get(f"List_Fwhm_{sensor}"), bands):
        known["fwhm"] = widths
    flags = numbers(stated.get(f"List_Cw_{sensor}_Flags"), bands)
    if flags or not all(wavelengths or ()):
        known["good_bands"] = [flag != 0 for flag in flags or wavelengths or ()]
    low, high = (number(stated, f"L2Scale{sensor}{end}") for end in ("Min", "Max"))
    if low is not None and high is not None:
        known |= {"scales": [(high - low) / _PRISMA_FULL_SCALE] * bands, "offsets": [low] * bands}
    elif divisor := number(stated, f"ScaleFactor_{sensor}"):
        offset = number(stated, f"Offset_{sensor}") or 0
        known |= {"scales": [1 / divisor] * bands, "offsets": [0 - offset] * bands}
    return known


def _prisma_place(stated: Mapping[str, Any], rows: int, columns: int) -> dict[str, Any]:
    """Level 2D is on a map grid, and gives the centres of its corner pixels."""
    names = ("ULcorner_easting", "ULcorner_northing", "LRcorner_easting", "LRcorner_northing")
    corners = [number(stated, f"Product_{name}") for name in names]
    code = number(stated, "Epsg_Code")
    if not code or None in corners or min(rows, columns) < 2:
        return {}
    left, top, right, bottom = np.array(corners, float).tolist()
    width, height = (right - left) / (columns - 1), (bottom - top) / (rows - 1)
    transform = width, 0, left - width / 2, 0, height, top - height / 2
    return {"crs": f"EPSG:{int(code)}", "transform": transform}


def _hdf_eos(cube: Variable, container: Container) -> tuple[Variable, dict[str, Any]]:
    """HDF-EOS names each field's axes, and places each grid, in a text beside them."""
    texts = [v for v in container.variables if v.leaf.startswith("StructMetadata.") and v.is_text]
    container.variables[:] = [variable for variable in container.variables if variable not in texts]
    structure = "".join(as_text(to_plain(variable.values())) for variable in texts)
    owner = "/".join(cube.name.split("/")[:3])
    name = re.escape(owner.rpartition("/")[2])
    section = rf'(?s)(?:Grid|Swath)Name\s*=\s*"{name}"(.*?)(?:(?:Grid|Swath)Name|$)'
    if not (found := re.search(section, structure)):
        return cube, {}
    axes = dict(re.findall(r'(?s)FieldName\s*=\s*"([^"]*)".*?\bDimList\s*=\s*\(([^)]*)', found[1]))
    grid = {k: v.strip() for k, v in re.findall(r"(\w+)\s*=(.*)", found[1])[::-1]}
    rows, columns = (int(number(grid, key) or 0) for key in ("YDim", "XDim"))

    def named(variable: Variable) -> Variable:
        names = tuple(re.findall(r"\w+", axes.get(variable.leaf, "")))
        if not names and variable.shape[-2:] == (rows, columns):
            names = ("Band", "YDim", "XDim")[-len(variable.shape) :]
        elif not names and variable.shape[:-1] == (rows, columns):
            names = "YDim", "XDim", "Band"
        fits = variable.name.startswith(owner) and len(names) == len(variable.shape)
        return replace(variable, dimensions=names) if fits else variable

    container.variables[:] = map(named, container.variables)
    stated = {normal_name(key): value for key, value in container.groups.get(owner, {}).items()}
    return named(cube), _grid_place(grid, rows, columns, number(stated, "epsg_code", "epsg"))


def _grid_place(grid: Mapping[str, str], rows: int, columns: int, code: Any) -> dict[str, Any]:
    corners = [numbers(grid.get(key), 2) for key in ("UpperLeftPointMtrs", "LowerRightMtrs")]
    if not (corners[0] and corners[1] and rows and columns):
        return {}
    projection = grid.get("Projection", "").rpartition("_")[2]
    terms = [*corners[0], *corners[1]]
    left, top, right, bottom = map(_degrees, terms) if projection == "GEO" else terms
    transform = (right - left) / columns, 0, left, 0, (bottom - top) / rows, top
    system = f"EPSG:{int(code)}" if code else _gctp_system(projection, grid)
    return {"transform": transform, "crs": system}


def _gctp_system(projection: str, grid: Mapping[str, str]) -> str | None:
    """The coordinate system of a grid, from the General Cartographic Transformation Package."""
    zone = int(number(grid, "ZoneCode") or 0)
    if projection == "GEO":
        return "EPSG:4326"
    if projection == "UTM" and 0 < abs(zone) <= 60:
        return f"EPSG:{32600 + zone if zone > 0 else 32700 - zone}"
    given = [*(numbers(grid.get("ProjParams")) or ()), *[0] * 8]
    first, second, longitude, latitude = map(_degrees, given[2:6])
    parameters = {
        "SNSOID": "sinu",
        "LAMAZ": f"laea +lat_0={latitude}",
        "PS": f"stere +lat_0={np.copysign(90, latitude)} +lat_ts={latitude}",
        "TM": f"tmerc +lat_0={latitude} +k={given[2]}",
        "CEA": f"cea +lat_ts={latitude}",
        "ALBERS": f"aea +lat_0={latitude} +lat_1={first} +lat_2={second}",
        "LAMCC": f"lcc +lat_0={latitude} +lat_1={first} +lat_2={second}",
    }.get(projection)
    if parameters is None:
        return None
    # The second term is the minor axis, or the eccentricity squared; 0 makes a sphere.
    minor = f"+b={given[1]}" if given[1] > 1 else f"+es={abs(given[1])}"
    earth = f"+a={given[0]} {minor}" if given[0] > 0 else "+datum=WGS84"
    origin = f"+lon_0={longitude} +x_0={given[6]} +y_0={given[7]}"
    return portable_wkt(f"+proj={parameters} {origin} {earth}")


def _degrees(packed: float) -> float:
    """An angle that is written as DDDMMMSSS.SS."""
    degrees, rest = divmod(abs(packed), 1e6)
    return float(np.copysign(degrees + rest // 1e3 / 60 + rest % 1e3 / 3600, packed))


def complete_enmap(cube: Cube) -> None:
    """Give an EnMAP image what the XML beside it says. Any other cube is left as it is."""
    image, count = cube.files[0], cube.shape[2]
    if not (name := _ENMAP_IMAGE.fullmatch(image.stem)):
        return
    wanted = f"{name[1]}METADATA.XML".lower()
    for path in [file for file in image.parent.iterdir() if file.name.lower() == wanted][:1]:
        with reading(path):
            root = ElementTree.parse(path)
            bands = root.findall(".//{*}bandCharacterisation/{*}bandID")
            bands.sort(key=lambda band: int(band.get("number", 0)))
        # Level 1B has an image for each detector, and one list for both.
        if detector := (name[2] or "").upper()[1:]:
            own = int(root.findtext(f".//{{*}}numberOf{detector}Bands") or count)
            bands = bands[:own] if detector == "VNIR" else bands[-own:]
        if len(bands) != count:
            cube.left_out += (f"{path.name}, which describes {len(bands)} bands and not {count}",)
            return
        found: dict[str, Any] = {}
        for field, tag in _ENMAP_TAGS.items():
            if values := parse_floats(band.findtext(f"{{*}}{tag}", "") for band in bands):
                found[field] = values
        if "wavelengths" in found:
            found |= {"wavelength_units": "nm", "fwhm": found.get("fwhm")}
        background = parse_floats([root.findtext(".//{*}backgroundValue", "")])
        if background and cube.metadata.nodata is None:
            found["nodata"] = background[0]
        cube.metadata = replace(cube.metadata, **found).checked_for(count, cube.dtype)
        cube.files += (path,)
        cube.left_out += (f"the rest of {path.name}",)
