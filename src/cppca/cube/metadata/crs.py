"""Coordinate systems: those that ENVI's `map info` names by itself, and spelling the others."""

import re
from typing import Any, NamedTuple

from cppca.errors import InputError, require


class System(NamedTuple):
    """ENVI's name for a datum, and a UTM zone: negative in the south, and 0 for degrees."""

    datum: str
    zone: int


_WGS84, _NAD83, _NAD27 = "WGS-84", "North America 1983", "North America 1927"
SYSTEMS = {
    "EPSG:4326": System(_WGS84, 0),
    "EPSG:4269": System(_NAD83, 0),
    "EPSG:4267": System(_NAD27, 0),
    **{f"EPSG:{32600 + zone}": System(_WGS84, zone) for zone in range(1, 61)},
    **{f"EPSG:{32700 + zone}": System(_WGS84, -zone) for zone in range(1, 61)},
    **{f"EPSG:{26900 + zone}": System(_NAD83, zone) for zone in range(1, 24)},
    **{f"EPSG:{26700 + zone}": System(_NAD27, zone) for zone in range(1, 23)},
}


def is_wkt1(crs: str) -> bool:
    """Whether this is the older kind of WKT, which is the only one that ENVI headers may hold."""
    return bool(re.match(r"\s*(PROJCS|GEOGCS|GEOCCS|LOCAL_CS|COMPD_CS)\s*\[", crs, re.I))


def to_wkt(crs: str) -> str:
    """A coordinate system as GDAL spells it. Text that already is that kind of WKT stays."""
    return crs if is_wkt1(crs) else str(parse(crs).to_wkt())


def parse(crs: str) -> Any:
    """A rasterio CRS."""
    rasterio = require("rasterio", extra="geotiff", purpose=f"Spelling out {crs:.40}")
    code = re.fullmatch(r"EPSG:(\d+)", crs.strip(), re.I)
    # GDAL's general parser would also open a file or an address, and the text is not trusted.
    from_text = rasterio.CRS.from_proj4 if crs.startswith("+") else rasterio.CRS.from_wkt
    try:
        with rasterio.Env():
            return rasterio.CRS.from_epsg(int(code[1])) if code else from_text(crs)
    except (ValueError, OverflowError) as error:
        raise unknown(crs) from error


def unknown(crs: str) -> InputError:
    return InputError(f'{crs!r:.60} is not a known coordinate system; give WKT or "EPSG:n".')


def shorten(wkt: str) -> str:
    """The code that WKT ends with, if it is one of SYSTEMS; or else the text."""
    code = re.search(r'"EPSG",\s*"?(\d+)"?\s*\]\s*\]\s*$', wkt)
    return f"EPSG:{code[1]}" if code and f"EPSG:{code[1]}" in SYSTEMS else wkt
