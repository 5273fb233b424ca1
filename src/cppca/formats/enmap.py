"""EnMAP describes the bands of an image, in whichever format, in an XML file beside it."""

import re
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from cppca.cube.cube import Cube
from cppca.cube.metadata.text import parse_floats
from cppca.files import reading

_IMAGE = re.compile(r"(.*-)SPECTRAL_IMAGE(_VNIR|_SWIR)?(_COG)?", re.I)
_TAGS = {
    "wavelengths": "wavelengthCenterOfBand",
    "fwhm": "FWHMOfBand",
    "scales": "GainOfBand",
    "offsets": "OffsetOfBand",
}


def complete(cube: Cube) -> None:
    """Give an EnMAP image what its XML says. Any other cube is left as it is."""
    image, count = cube.files[0], cube.shape[2]
    if not (name := _IMAGE.fullmatch(image.stem)):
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
        for field, tag in _TAGS.items():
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
