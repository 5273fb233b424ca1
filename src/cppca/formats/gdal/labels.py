"""The text labels of PDS, ISIS, ESRI and the like, where GDAL passes over what it does not know."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from cppca.cube.axes import INTERLEAVE_ORDERS
from cppca.cube.cube import Extent
from cppca.cube.metadata.text import numbers
from cppca.errors import FileError
from cppca.formats.accounting import stored_bytes
from cppca.formats.gdal.datasets import planes
from cppca.formats.raw import stored_shape

_MAX_BYTES = 1 << 20  # Of a label that may be followed by its samples.
_PAIR = re.compile(
    r"""([\^\w]+)(?:\s*[=:]\s*|[ \t]+|>)(\([^)]*\)|"[^"]*"|'[^']*'|[^\s<]+(?: *<\w+>)?)"""
)
_BESIDE = (".lbl", ".xml", ".hdr", ".ers", ".grd", ".prj", ".stx", ".clr", ".aux", ".ovr", ".msk")
_CORE = {
    "AXIS_NAME": r"\(SAMPLE,LINE,BAND\)",
    "SUFFIX_ITEMS": r"\(0,0,0\)",
    "CORE_ITEM_TYPE": r'"?(\w*UNSIGNED_INTEGER"?/1|((PC|MSB|SUN|MAC)_)?(UNSIGNED_)?INTEGER/2'
    r"|((PC|IEEE|SUN|MAC)_)?REAL/[48])",
}
# For each driver, the keys that move or change samples, and the values that GDAL reads rightly.
# A type is followed by its size. "{row}" is the bytes in a row of one band, "{line}" of all.
_UNDERSTOOD = {
    "PDS": {
        **_CORE,
        "BAND_STORAGE_TYPE": '"?BAND_SEQUENTIAL"?|LINE_INTERLEAVED',
        "SAMPLE_TYPE": r'"?(\w*UNSIGNED_INTEGER"?/8|((LSB|MSB|SUN|MAC)_UNSIGNED_|(?!\w*UNS)\w*)'
        r'INTEGER"?/16|((PC|IEEE|MSB|SUN|MAC)_)?REAL"?/(32|64))',
        "LINE_SUFFIX_BYTES": "0",
    },
    "ISIS2": _CORE,
    "ISIS3": {"FORMAT": "TILE|BANDSEQUENTIAL|GEOTIFF", "BYTEORDER": "LSB|MSB"},
    "VICAR": {"N4": "0|1"},
    "EHdr": {
        "LAYOUT": "BIL|BIP|BSQ",
        "BYTEORDER": "I|M|INTEL|MOTOROLA|LSBFIRST|MSBFIRST",
        "PIXELTYPE": "(UN)?SIGNEDINT|FLOAT",
        "NBITS": "8|16|32",
        "BANDROWBYTES": "{row}",
        "TOTALROWBYTES": "{row}|{line}",
        "BANDGAPBYTES": "0",
    },
    "GenBin": {"INTERLEAVING": "BIL|BIP|BSQ", "DATATYPE": "U8|[US]16|F32|F64"},
    **{driver: {} for driver in ("ERS", "PDS4", "RRASTER")},
}
_SIZES = {"SAMPLE_TYPE": "SAMPLE_BITS", "CORE_ITEM_TYPE": "CORE_ITEM_BYTES"}
_OFFSETS = {"EHdr": "SKIPBYTES", "VICAR": "LBLSIZE", "ERS": "HEADEROFFSET", "PDS4": "OFFSET"}
_LISTS = {"wavelength": "BAND_BIN_CENTER", "fwhm": "BAND_BIN_WIDTH"}
_MARKS = r"(CORE_)?(NULL|(MISSING|INVALID)_CONSTANT|(LOW|HIGH)_(REPR|INSTR)_SATURATION)"
# All that GDAL reads of an ESRI header.
_ESRI = r"N(ROWS|COLS|BANDS)|NODATA(_VALUE)?|SKIPBYTES|UL[XY]MAP|[XY]DIM|[XY]LL\w+|CELLSIZE"


def check_label(dataset: Any) -> tuple[Extent, dict[str, Any], tuple[str, ...]]:
    """Where a dataset's samples lie, what else its label says of them, and what is left out."""
    files, driver = list(map(Path, dataset.files)), dataset.driver
    own = [file for file in files if file.suffix.lower() not in _BESIDE] or files[:1]
    data = max(own, key=lambda file: file.stat().st_size)
    extent = Extent(data, stored_bytes(planes(dataset, dataset.indexes)))
    if driver not in _UNDERSTOOD:
        return extent, {}, ()
    label = next((file for file in files if file.suffix.lower() == ".hdr"), files[0])
    with label.open("rb") as file:
        text = re.sub(r"(?s)/\*.*?\*/", "", file.read(_MAX_BYTES).partition(b"\0")[0].decode("l1"))
    text = re.split(r"(?m)^\s*(?:END|End)\s*$", text)[0]
    lists = re.search(r"(?is)\bWAVELENGTHS\s(.*)\bWAVELENGTHS_END", text)
    # A PDS label describes other objects too, with the same keys.
    core = re.search(r"(?s)\bOBJECT\s*=\s*(IMAGE|(SPECTRAL_)?QUBE)\s.*", text)
    pairs = [
        *_PAIR.findall(core[0] if core else ""),
        *_PAIR.findall(re.sub(r" unit=\S+>", ">", text)),
    ]
    keys = {key.upper(): "".join(value.split()) for key, value in reversed(pairs)}
    _check_keys(keys, dataset, label)
    packed = "ENCODING_TYPE" in keys or keys.get("COMPRESS", "'NONE'") != "'NONE'"
    if not packed and data.suffix.lower() not in (".tif", ".tiff"):
        extent = extent._replace(start=_start(keys, driver), shape=_stored_shape(keys, dataset))
    stated: dict[str, Any] = {name: keys[key] for name, key in _LISTS.items() if key in keys}
    stated |= {"wavelength": lists[1]} if lists else {}
    stated |= {"wavelength_units": keys["BAND_BIN_UNIT"]} if "BAND_BIN_UNIT" in keys else {}
    marks = [v for key in keys if re.fullmatch(_MARKS, key) for v in numbers(keys[key], 1) or ()]
    stated |= {"missing_value": marks} if marks else {}
    if driver == "EHdr":
        known = "|".join([_ESRI, *_UNDERSTOOD[driver], r"\d.*|WAVELENGTHS(_END)?"])
        unknown = [key for key in reversed(keys) if not re.fullmatch(known, key)]
        return extent, stated, (f"the header's {', '.join(unknown):.200}",) * bool(unknown)
    return extent, stated, ("the rest of the label",) * (driver in ("PDS", "ISIS2"))


def _check_keys(keys: dict[str, str], dataset: Any, label: Path) -> None:
    size = np.dtype(dataset.dtypes[0]).itemsize
    if dataset.driver == "EHdr" and size > 1:  # ESRI and GDAL assume opposite orders.
        keys = {"BYTEORDER": "nothing"} | keys
    row = dataset.width * size
    for key, pattern in _UNDERSTOOD[dataset.driver].items():
        if key in keys:
            value = keys[key] + (f"/{keys.get(_SIZES[key])}" if key in _SIZES else "")
            if not re.fullmatch(pattern.format(row=row, line=row * dataset.count), value, re.I):
                raise FileError(
                    f"{label} gives {key} as {value:.40}, which cppca does not read. Convert the "
                    "file with its maker's tools, or give a shape, dtype and interleave."
                )


def _stored_shape(keys: dict[str, str], dataset: Any) -> tuple[int, ...]:
    """The axes in their stored order; or just one, if tiles or prefixes lie between the rows."""
    if "TILELINES" in keys or {keys.get("LINE_PREFIX_BYTES"), keys.get("NBB")} - {None, "0"}:
        return (1,)
    names = ("LAYOUT", "ORG", "INTERLEAVING", "BANDORDER", "BAND_STORAGE_TYPE")
    usual = "bsq" if dataset.driver in ("PDS", "ISIS2", "ISIS3") else "bil"
    order = next((keys[name] for name in names if name in keys), usual).strip("'\"").lower()
    order = {"line_interleaved": "bil", "band_sequential": "bsq"}.get(order, order)
    known = order in INTERLEAVE_ORDERS and dataset.driver != "PDS4"
    return stored_shape((*dataset.shape, dataset.count), order) if known else (1,)


def _start(keys: dict[str, str], driver: str) -> int:
    """The bytes before the samples. PDS and ISIS count from 1, in records or in bytes."""
    if driver in _OFFSETS:
        return int((numbers(keys.get(_OFFSETS[driver]), 1) or [0])[0])
    names = ("STARTBYTE", "^IMAGE", "^QUBE", "^SPECTRAL_QUBE")
    pointer = next((keys[name] for name in names if name in keys), "")
    if not (found := re.search(r"(?:^|,)(\d+)(<BYTES>)?\)?$", pointer, re.I)):
        return 0
    record = [1] if found[2] or driver == "ISIS3" else numbers(keys.get("RECORD_BYTES"), 1)
    return max(int(found[1]) - 1, 0) * int((record or [0])[0])
