"""Attributes for the formats that hold only keys and text: ENVI headers and GeoTIFF tags."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cppca.cube.companions import VALIDITY, Companion
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.attributes import as_text, flattened, number, take_invalid, text
from cppca.formats.containers.labels import CODING
from cppca.formats.containers.position import counts_pixels


class Flat(NamedTuple):
    """Keys for the whole file, a list of text for each key of the bands, and the other arrays."""

    keys: dict[str, str]
    per_band: dict[str, list[str]]
    arrays: dict[str, Companion]


def flatten(
    metadata: Metadata, companions: Mapping[str, Companion], tags: Mapping[str, Any]
) -> Flat:
    """`tags` are those of the metadata's that have no other place in the format."""
    keys = flattened(tags)
    for key, value in flattened(metadata.cf_attributes()).items():
        keys[f"cube#{key}" if key in keys else key] = value
    for name, entry in metadata.variables.items():
        keys |= flattened({name: entry.get("value")}) | flattened({name: entry.get("attributes")})
    if metadata.reflectance_scale is not None:
        keys["reflectance_scale_factor"] = as_text(metadata.reflectance_scale)
    if metadata.coding:
        keys[CODING] = metadata.coding
    lists, arrays = dict(metadata.band_attributes), {}
    lists.pop(VALIDITY, None)  # It is a guess, which the reader makes again.
    for name, companion in companions.items():
        if _is_implied(companion, metadata):
            continue
        if companion.dims == ("bands",):
            lists[name] = np.asarray(companion.values[:]).tolist()
            keys |= flattened({name: companion.attributes})
        else:
            arrays[name] = companion
    per_band = {key: ["" if v is None else as_text(v) for v in row] for key, row in lists.items()}
    return Flat(keys, per_band, arrays)


def take_values(keys: dict[str, Any], nodata: float | None) -> dict[str, Any]:
    """Remove the keys that `flatten` made of fields of Metadata, and return those fields."""
    found = take_invalid(keys, nodata) | {"coding": text(keys.pop(CODING, None))}
    factor = number(keys, "reflectance_scale_factor")
    if factor is not None and np.isfinite(factor):
        found["reflectance_scale"] = factor
        del keys["reflectance_scale_factor"]
    return found


def _is_implied(companion: Companion, metadata: Metadata) -> bool:
    """Whether it only numbers an axis, or holds the places that the transform gives."""
    if companion.dims not in (("rows",), ("cols",), ("bands",)):
        return False
    values = np.asarray(companion.values[:])
    if not metadata.transform or companion.dims == ("bands",):
        return counts_pixels(values)
    a, _, c, _, e, f = metadata.transform
    step, edge = (e, f) if companion.dims == ("rows",) else (a, c)
    centres = edge + step * (np.arange(len(values)) + 0.5)
    return counts_pixels(values) or np.allclose(values, centres, 1e-7, 1e-3 * abs(step))
