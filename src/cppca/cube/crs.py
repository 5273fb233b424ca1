"""The coordinate systems that need no projection library: UTM and latitude/longitude."""

import re
from functools import cache
from typing import NamedTuple

from cppca.errors import InputError, require


class Datum(NamedTuple):
    envi_name: str
    name: str
    code: int
    definition: str


class System(NamedTuple):
    """A datum and a UTM zone: negative in the south, and 0 for latitude and longitude."""

    datum: Datum
    zone: int


_WGS84 = Datum(
    "WGS-84",
    "WGS 84",
    4326,
    '"WGS_1984",SPHEROID["WGS 84",6378137,298.257223563,AUTHORITY["EPSG","7030"]]',
)
_NAD83 = Datum(
    "North America 1983",
    "NAD83",
    4269,
    '"North_American_Datum_1983",'
    'SPHEROID["GRS 1980",6378137,298.257222101,AUTHORITY["EPSG","7019"]]',
)
_NAD27 = Datum(
    "North America 1927",
    "NAD27",
    4267,
    '"North_American_Datum_1927",'
    'SPHEROID["Clarke 1866",6378206.4,294.978698213898,AUTHORITY["EPSG","7008"]]',
)

SYSTEMS = {
    **{f"EPSG:{datum.code}": System(datum, 0) for datum in (_WGS84, _NAD83, _NAD27)},
    **{f"EPSG:{32600 + zone}": System(_WGS84, zone) for zone in range(1, 61)},
    **{f"EPSG:{32700 + zone}": System(_WGS84, -zone) for zone in range(1, 61)},
    **{f"EPSG:{26900 + zone}": System(_NAD83, zone) for zone in range(1, 24)},
    **{f"EPSG:{26700 + zone}": System(_NAD27, zone) for zone in range(1, 23)},
}


def to_wkt(crs: str) -> str:
    """Well-known text for "EPSG:n"; text that already is WKT is returned as it is."""
    if crs in SYSTEMS:
        return _spell(crs)
    if not re.fullmatch(r"EPSG:\d+", crs):
        return crs
    rasterio = require("rasterio", extra="geotiff", purpose=f"Spelling out {crs}")
    try:
        with rasterio.Env():
            return str(rasterio.CRS.from_string(crs).to_wkt())
    except (ValueError, OverflowError) as error:
        raise InputError(f"{crs} is not a known coordinate system; check the code.") from error


def shorten(wkt: str) -> str:
    """The "EPSG:n" that `to_wkt` turns back into exactly this text, or else the text."""
    return _codes().get(wkt, wkt)


@cache
def _codes() -> dict[str, str]:
    return {_spell(code): code for code in SYSTEMS}


def _spell(code: str) -> str:
    """The WKT that GDAL gives for one of SYSTEMS."""
    datum, zone = SYSTEMS[code]
    geographic = (
        f'GEOGCS["{datum.name}",DATUM[{datum.definition},AUTHORITY["EPSG","{datum.code + 2000}"]],'
        'PRIMEM["Greenwich",0,AUTHORITY["EPSG","8901"]],'
        'UNIT["degree",0.0174532925199433,AUTHORITY["EPSG","9122"]],'
    )
    authority = f'AUTHORITY["EPSG","{datum.code}"]]'
    if not zone:
        return f'{geographic}AXIS["Latitude",NORTH],AXIS["Longitude",EAST],{authority}'
    return (
        f'PROJCS["{datum.name} / UTM zone {abs(zone)}{"N" if zone > 0 else "S"}",'
        f'{geographic}{authority},PROJECTION["Transverse_Mercator"],'
        f'PARAMETER["latitude_of_origin",0],PARAMETER["central_meridian",{6 * abs(zone) - 183}],'
        'PARAMETER["scale_factor",0.9996],PARAMETER["false_easting",500000],'
        f'PARAMETER["false_northing",{0 if zone > 0 else 10_000_000}],'
        'UNIT["metre",1,AUTHORITY["EPSG","9001"]],AXIS["Easting",EAST],AXIS["Northing",NORTH],'
        f'AUTHORITY["EPSG","{code.removeprefix("EPSG:")}"]]'
    )
