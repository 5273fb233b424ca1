"""Describe a stream, a prior, measurements or a cube, without decoding it."""

import os
from pathlib import Path
from typing import Any

from cppca.cube.lazy import Cube
from cppca.cube.metadata import Metadata
from cppca.decoding.inputs import is_cppca, metadata_of, open_input
from cppca.errors import InputError
from cppca.files import reading
from cppca.stream.packets import MAGIC, PRIOR, VERSION
from cppca.stream.priors import load_prior
from cppca.stream.reader import StreamReader


def info(source: Any, *, verify: bool = False) -> dict[str, Any]:
    """What a file holds, as plain values. `verify` checks every byte of a stream or a prior."""
    if _is_prior(source):
        prior = load_prior(source)
        return {
            "kind": "prior",
            "format_version": VERSION,
            "bands": prior.n_bands,
            "axes": len(prior.axes),
            "pixels": prior.n_pixels,
            **_wavelengths(prior.wavelengths),
        }
    opened = open_input(source, verify=verify)
    if isinstance(opened, Cube):
        if verify:
            raise InputError("Only streams and priors have checksums; leave out --verify.")
        return {"kind": "cube", **_cube(opened.shape, opened.dtype, opened.metadata, opened.flat)}
    layout, sensor = opened.layout, opened.sensor
    facts = {
        "kind": "measurements",
        **_cube(layout.shape, layout.dtype, metadata_of(opened), layout.flat),
        "measurements": sensor.n_measurements,
        "subrate": sensor.n_measurements / sensor.n_bands,
        "partitions": sensor.n_partitions,
        "learned_axes": len(sensor.learned),
        "seed": sensor.seed if sensor.custom is None else None,
        "weighted": sensor.weights is not None,
    }
    if not isinstance(opened, StreamReader):
        return facts
    n_strips = len(opened.spans)
    for index in range(n_strips if verify else 0):
        opened.strip(index)
    return facts | {
        "kind": "stream",
        "format_version": VERSION,
        "bytes": opened.n_bytes,
        "bits_per_sample": 8 * opened.n_bytes / layout.n_samples,
        "ratio": layout.n_samples * layout.dtype.itemsize / opened.n_bytes,
        "strips": n_strips,
        "step": opened.step(n_strips // 2),
        "verified": verify,
    }


def _is_prior(source: Any) -> bool:
    if not (isinstance(source, str | os.PathLike) and is_cppca(Path(source))):
        return isinstance(source, str | os.PathLike) and Path(source).suffix == ".prior"
    with reading(source), Path(source).open("rb") as file:
        return file.read(len(MAGIC) + 2) == MAGIC + bytes([VERSION]) + PRIOR


def _cube(shape: tuple[int, ...], dtype: Any, metadata: Metadata, flat: bool) -> dict[str, Any]:
    flags = metadata.good_bands
    return {
        "shape": [shape[0], shape[2]] if flat else list(shape),
        "dtype": str(dtype),
        **_wavelengths(metadata.nanometres()),
        "nodata": metadata.nodata,
        "bad_bands": flags.count(False) if flags else 0,
        "georeferenced": metadata.transform is not None,
    }


def _wavelengths(nanometres: tuple[float, ...] | None) -> dict[str, Any]:
    return {"wavelength_range_nm": [min(nanometres), max(nanometres)] if nanometres else None}
