"""EnMAP: the bands of an image, in any format, are described by an XML file beside it."""

import re
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from cppca.cube.cube import Cube
from cppca.cube.metadata.text import parse_floats
from cppca.files import reading

_IMAGE = re.compile(r"(.*-)spectral_image(?:_(vnir|swir))?(?:_cog)?")
_TAGS = {"wavelengths": "wavelengthCenter", "fwhm": "FWHM", "scales": "Gain", "offsets": "Offset"}


def with_enmap_xml(cube: Cube) -> Cube:
    """Add what the XML says to the metadata. Any other cube is left as it is."""
    image, count = cube.files[0], cube.shape[2]
    if not (name := _IMAGE.fullmatch(image.stem.lower())):
        return cube
    for path in (f for f in image.parent.iterdir() if f.name.lower() == f"{name[1]}metadata.xml"):
        with reading(path):
            root = ElementTree.parse(path)
            bands = root.findall(".//{*}bandCharacterisation/{*}bandID")
            bands.sort(key=lambda band: int(band.get("number", 0)))
            if detector := name[2]:  # Level 1B has an image for each, and one list for both.
                own = int(root.findtext(f".//{{*}}numberOf{detector.upper()}Bands") or count)
                bands = bands[:own] if detector == "vnir" else bands[-own:]
        found: dict[str, Any] = {"wavelength_units": "nm", "fwhm": None}
        for field, tag in _TAGS.items():
            if values := parse_floats(band.findtext(f"{{*}}{tag}OfBand", "") for band in bands):
                found[field] = values
        if len(found.get("wavelengths", ())) != count:
            cube.left_out += (f"{path.name}, which does not describe {count} bands",)
            continue
        background = parse_floats([root.findtext(".//{*}backgroundValue", "")])
        if background and cube.metadata.nodata is None:
            found["nodata"] = background[0]
        cube.metadata = replace(cube.metadata, **found).checked_for(count, cube.dtype)
        cube.files += (path,)
        cube.left_out += (f"the rest of {path.name}",)
    return cube
