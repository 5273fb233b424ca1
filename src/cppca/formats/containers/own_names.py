"""A NetCDF or Zarr product goes back to its format under its own names, in its own order.

`Metadata.layout` has an entry for each of the source's groups and variables. Its `key` is that of
our counterpart in `write_cf.described`, or "#" and the name of one band, or "" for a group. Among
its attributes, None stands for the value of ours. After a window or an edit the source's
description may be untrue, so ours takes its place, under the source's names.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from cppca.cube.cube import LazyArray
from cppca.formats.containers import write_cf
from cppca.formats.containers.position import MAPPING, upright_axes
from cppca.formats.containers.variables import Variable, without
from cppca.formats.containers.write_cf import CUBE, Dataset, as_array
from cppca.formats.description import CODING
from cppca.formats.output import Output

_MAX_AXES = 32  # HDF5's limit.


def dataset_for(output: Output, format_name: str) -> Dataset:
    """What to write: as the source was, if it was of this format; or else in the usual way."""
    # A layout that does not fit came from a damaged stream, or with another cube's metadata.
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        if output.metadata.layout[""]["format"] == format_name:
            return write_cf.legalised(_restore(output), output.dtype)
    return write_cf.usual_dataset(output, format_name)


def _restore(output: Output) -> Dataset:
    metadata, layout, n_bands = output.metadata, output.metadata.layout, output.shape[2]
    is_changed = layout[""]["digest"] != write_cf.digest(output)
    usual, tags = write_cf.described(output, layout[""]["names"])
    paths, cube = {entry["key"]: path for path, entry in layout.items()}, usual.pop(CUBE)
    if MAPPING in paths and MAPPING in usual:
        cube.attributes["grid_mapping"] = paths[MAPPING].rpartition("/")[2]
    ours = upright_axes(output.shape) | usual | {CUBE: cube}
    image = LazyArray((*output.shape[:2], 1), output.dtype, np.empty)
    for band, name in enumerate(metadata.band_names or ()):
        ours[f"#{name}"] = replace(cube, store=image, bands=slice(band, band + 1))
    variables, groups = (without(usual, paths), tags) if is_changed else ({}, {})
    for path, entry in layout.items():
        key, found = entry["key"], ours.get(entry["key"])
        made = found.attributes if found else tags.get(path, {})
        stated = {k: made.get(k) if v is None else v for k, v in entry["attributes"].items()}
        if is_changed and not key.startswith("#"):  # One band's own attributes stay true.
            stated = {name: stated.get(name) for name in ("coordinates", "Conventions")}
        stated |= {k: made[k] for k in made if is_changed or k == CODING}
        if "value" in entry and not is_changed:
            value = as_array(entry["value"])
            found = Variable(path, value, cube.dimensions[2:] * value.ndim)
        if not key:
            groups[path] = stated
        elif found:
            variables[f"#{path}"] = _placed(replace(found, name=path, attributes=stated), entry)
    held = (band for v in variables.values() if v.bands for band in range(n_bands)[v.bands])
    if sorted(held) != list(range(n_bands)) or len({*cube.dimensions}) < 3:
        raise ValueError(layout)
    return variables, groups


def _placed(variable: Variable, entry: Mapping[str, Any]) -> Variable:
    """With the source's type and order, if the values fit those."""
    values, dims, order = variable.store, variable.dimensions, tuple(map(str, entry["order"]))
    if len(dims) < 2:
        values = values[:] if dims else values
        dims = order if len(order) == len(dims) else dims
        if re.fullmatch(r"[iufb][1248]" if dims else r"[iufb][1248]|S1", entry["dtype"]):
            with np.errstate(invalid="ignore", over="ignore"):
                cast = values.astype(entry["dtype"])
            values = cast if cast.astype(values.dtype).tobytes() == values.tobytes() else values
    elif entry["dtype"] == "b1":  # A companion holds flags as bytes.
        values = LazyArray(values.shape, np.dtype(bool), values.__getitem__)
    long = [dim for dim, size in zip(dims, values.shape, strict=True) if size > 1]
    fits = {*long} <= {*order} and len({*order}) == len(order) <= _MAX_AXES
    return replace(variable, store=values, dimensions=dims, order=order if fits else ())
