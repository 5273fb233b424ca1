"""Which of a container's arrays is the cube, and which of its axes are the bands."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cppca.cube import axes
from cppca.cube.metadata.text import as_text, first_text, number, numbers
from cppca.cube.stored import stacked
from cppca.errors import FileError, NotACubeError
from cppca.formats.bands import UNITS, field_of, names_a_time, natural_key, normal_name, series_name
from cppca.formats.containers.variables import Container, Variable

#: An attribute with the order of the axes, for a copy whose dimensions' names do not tell it.
AXES = "cppca_axes"
_USUAL_NAMES = ("cube", "Reflectance_Data")
# Words in the names of arrays that describe a cube, and are not one.
_ANCILLARY = re.compile(
    r"mask|flag|quality|uncertaint|preview|quicklook|thumbnail|label|ground_?truth|latitude"
    r"|longitude|(^|_)(rgb|qa|qc|gt|glt|unc|err|errors?|lat|lon|bounds|bnds)(_|\d|$)"
)
_AXES_KEYS = ("dimension_labels", "dimensionnames", "dimension_names", "dimensions", "dims", "axes")
_COLOUR_PLANES = 4  # An array with no more along one axis may be a picture or a few maps.
_MAX_LISTED = 20  # So many candidates keep an error message readable.


def find_cube(path: Path, container: Container, name: str | None) -> Variable:
    """The variable that the user names, or else the only one that can be the cube."""
    arrays = [v for v in container.variables if v.is_real or v.store.dtype.kind == "c"]
    series = find_series(arrays)
    listed = _candidates(arrays, series)
    if name is None:
        usual = [v for v in container.variables if v.leaf in _USUAL_NAMES]
        has_volume = any(variable.rank > 2 for variable in listed)
        found = [v for v in usual if len(v.shape) > 1 + has_volume] or _preferred(listed, container)
        problem = "holds several cubes" if found else "holds no 2-D or 3-D array of real numbers"
    else:
        named = [*container.variables, *series]
        found = [v for v in named if name.strip("/") in (v.name, v.name.replace("/", "."))]
        found = found or [v for v in named if name in (v.leaf, v.leaf.strip("*_"))]
        problem = f"has {'several variables' if found else 'no variable'} named {name!r}"
    if len(found) == 1:
        return found[0]
    listing = ", ".join(f"{variable.name} {variable.shape}" for variable in listed[:_MAX_LISTED])
    remedy = f"choose with --variable (variable= in Python): {listing}"
    error = FileError if found or name else NotACubeError
    raise error(f"{path} {problem}; {remedy if listed else 'check that it is the right file'}.")


def find_series(variables: Sequence[Variable]) -> list[Variable]:
    """Images with numbered names, or with a wavelength each, stacked as bands."""
    numbered: dict[tuple[Any, ...], list[Variable]] = defaultdict(list)
    others: dict[tuple[Any, ...], list[Variable]] = defaultdict(list)
    for variable in variables:
        if variable.rank == 2 and variable.is_real:
            image = variable.squeezed(2)
            numbered[series_name(image.name), image.shape, image.dimensions].append(image)
    series = []
    for (name, *layout), images in numbered.items():
        if len(images) > 1:
            series.append(_stack(name, sorted(images, key=lambda v: natural_key(v.name))))
        elif _wavelength(images[0]):
            others[f"{images[0].group}*", *layout].append(images[0])
    for (name, *_), images in others.items():
        series += [_stack(name, sorted(images, key=_wavelength))] if len(images) > 1 else []
    return series


def named(cube: Variable, container: Container) -> Variable:
    """With the names of axes that an attribute of it or its group lists, if it has none."""
    for attributes in (cube.attributes, container.groups.get(cube.group.rstrip("/"), {})):
        stated = {normal_name(key): as_text(value) for key, value in attributes.items()}
        for key in _AXES_KEYS if not any(cube.dimensions) else ():
            names = re.findall(r"[A-Za-z]\w*|\.", stated.get(key, ""))
            names = list(names[0]) if len(names) == 1 else names  # Such as "CYX".
            if len(names) == len(cube.shape):
                return replace(cube, dimensions=tuple(name.strip(".") for name in names))
    return cube


def find_order(cube: Variable, container: Container, given: axes.Axes = None) -> axes.Order:
    """The user's order; or that of the dimension names; or what the rest of the file implies."""
    axes.check_rank(cube.shape)
    stated = {normal_name(key): value for key, value in cube.attributes.items()}
    if given := given or first_text(stated.get(AXES)):
        return axes.parse_axes(given, cube.shape)
    names = list(named(cube, container).dimensions or [""] * len(cube.shape))
    for vector in container.variables:  # A coordinate's attributes count before its name.
        if vector.dimensions == (vector.leaf,) and vector.leaf in names:
            role = "bands" if is_spectral(vector) else {"Y": "rows", "X": "cols"}.get(vector.axis)
            names[names.index(vector.leaf)] = role or vector.leaf
    if any(map(axes.is_band_name, names)) or axes.names_an_image(names):
        return axes.order_from_names(names)
    lengths = set(_wavelength_counts(container, cube))
    last = len(names) - 1
    fitting = [axis for axis in (last, *range(last)) if cube.shape[axis] in lengths]
    interleave = str(stated.get("interleave")).lower()
    order = axes.INTERLEAVE_ORDERS.get(interleave) if last == 2 else None
    if order and (order[2] in fitting or not fitting):  # NEON's is untrue.
        return order
    grids = {v.shape for v in container.variables if re.match(r"lat(itude)?$", v.leaf.lower())}
    fitting += [i for i in (2, 0, 1) if last == 2 and cube.shape[:i] + cube.shape[i + 1 :] in grids]
    if fitting:
        names[fitting[0]] = "bands"
    return axes.order_from_names(names)


def is_spectral(vector: Variable) -> bool:
    """Whether a vector holds wavelengths, going by its name or by what it says of itself."""
    described = "wavelength" in str(vector.attributes.get("standard_name"))
    units = str(vector.attributes.get("units")).strip()
    # A microscope's x, y and z have the units of wavelengths too.
    is_spatial = any(axes.names_an_image([vector.leaf, other]) for other in "xy")
    is_spatial |= bool(vector.axis) or names_a_time(vector.leaf)
    in_units = vector.dimensions == (vector.leaf,) and bool(re.fullmatch(UNITS, units, re.I))
    return field_of(vector.leaf) == "wavelengths" or described or (in_units and not is_spatial)


def _candidates(arrays: Sequence[Variable], series: Sequence[Variable]) -> list[Variable]:
    """The arrays of the most cube-like kind that the file has."""
    referred = {
        word
        for variable in arrays
        for key in ("coordinates", "ancillary_variables", "bounds")
        for word in str(variable.attributes.get(key, "")).split()
    }

    def primary(variables: Sequence[Variable]) -> list[Variable]:
        return [
            v
            for v in variables
            if v.leaf not in referred and "flag_masks" not in v.attributes
            if v.store.dtype.kind != "b" and not _ANCILLARY.search(normal_name(v.leaf))
        ]

    volumes = [variable for variable in arrays if variable.rank > 2]
    members = {member.name for variable in series for member in variable.members}
    flat = (variable for variable in arrays if variable.name not in members and variable.rank < 3)
    planes = [variable for variable in flat if variable.rank == 2 or len(variable.shape) > 2]
    cubes = primary(volumes)
    if all(map(_is_thin, cubes)):
        cubes += primary(series)
    if cubes and all(map(_is_thin, cubes)):  # A picture does not outrank a larger table of spectra.
        cubes += [v for v in primary(planes) if v.size > max(cube.size for cube in cubes)]
    if not cubes and volumes:
        cubes = volumes + [v for v in primary(planes) if v.size * _COLOUR_PLANES > volumes[0].size]
    return cubes or [v for v in primary(planes) if len(v.shape) > 2] or primary(planes) or planes


def _preferred(candidates: Sequence[Variable], container: Container) -> list[Variable]:
    """The largest candidate, if the others cannot be cubes of spectra; or else all of them."""
    if len(candidates) < 2:
        return list(candidates)
    *others, largest = sorted(candidates, key=lambda variable: variable.size)

    def fits(variable: Variable) -> bool:
        return bool(set(variable.shape) & set(_wavelength_counts(container, variable)))

    def outranked(other: Variable) -> bool:
        slighter = largest.rank > 2 and _is_thin(other) and not _is_thin(largest)
        return other.size < largest.size and not fits(other) and (slighter or fits(largest))

    return [largest] if all(map(outranked, others)) else list(candidates)


def _is_thin(variable: Variable) -> bool:
    return min(variable.squeezed(3).shape) <= _COLOUR_PLANES


def _wavelength_counts(container: Container, cube: Variable) -> Iterator[int]:
    """The length of each list of wavelengths that could be this variable's."""
    yield from (v.size for v in container.variables if v.rank == 1 and v.is_real and is_spectral(v))
    above = [found for name, found in container.groups.items() if cube.name.startswith(name)]
    for attributes in (cube.attributes, *above):
        for key, value in attributes.items():
            if field_of(key) == "wavelengths" and len(values := numbers(value) or ()) > 1:
                yield len(values)


def _wavelength(image: Variable) -> float:
    keys = (key for key in image.attributes if field_of(key) == "wavelengths")
    return number(image.attributes, *keys) or 0


def _stack(name: str, images: Sequence[Variable]) -> Variable:
    store = stacked([image.store for image in images])
    return Variable(name, store, ("bands", *(images[0].dimensions or ("", ""))), {}, tuple(images))
