"""A look at a stream, a prior, measurements or a cube: its facts, and its picture."""

import os
from collections import deque
from typing import Any

from cppca.addresses import locate_stream
from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.position import crs_code
from cppca.cube.place import bounds_of
from cppca.decoding.sources import earlier_loss, metadata_of
from cppca.errors import InputError, StreamError
from cppca.files import locate
from cppca.inputs.open import kind_of, open_input
from cppca.modes import LevelBound, Mode
from cppca.parallel import start_workers
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.sensing.sensor import Sensor
from cppca.stream.container.companions import read_parts
from cppca.stream.container.contents import SeveralStreams
from cppca.stream.container.packets import MAGIC
from cppca.stream.container.reader import StreamReader
from cppca.stream.fields import checksum_of
from cppca.stream.priors import load_prior


def info(
    source: Any, *, verify: bool = False, stream: int | None = None, jobs: int | None = None
) -> dict[str, Any]:
    """What a file holds, as plain values.

    Args:
        source: A stream, a prior, measurements or a cube.
        verify: Whether to check every byte of a stream or a prior. Damage is then a `StreamError`.
            A lossless stream's samples are checked against its source's checksum too.
        stream: Which stream to describe in a file that holds several. Without it, such a file has
            the kind "streams", and the list "streams" says what is left of each.
        jobs: The number of threads that verify.

    Returns:
        dict: "kind", "shape", "dtype", "crs", "bounds" (west, south, east, north),
        "wavelength_range_nm" and so on. A stream also has its "source", "mode" and "bytes", and its
        mode's own fields.

    Examples:
        >>> import cppca
        >>> facts = cppca.info(cppca.encode(cppca.synthetic_scene(24, 24, 20), max_error=2))
        >>> facts["kind"], facts["shape"], facts["coding"]
        ('stream', [24, 24, 20], 'every sample within 2')
    """
    if isinstance(source, str | os.PathLike) and kind_of(locate_stream(source)) == "prior":
        prior, version = load_prior(path := locate(source)), path.read_bytes()[len(MAGIC)]
        sizes = {"bands": prior.n_bands, "axes": len(prior.axes), "pixels": prior.n_pixels}
        return {"kind": "prior", "format_version": version} | sizes | _range(prior.wavelengths)
    try:
        opened = open_input(source, verify=verify, stream=stream).content
    except SeveralStreams as several:
        passes = several.passes
        readers = (StreamReader(passes, stream=n) for n in range(len(passes.streams)))
        return {"kind": "streams", "streams": [_describe(each, verify, jobs) for each in readers]}
    if isinstance(opened, Cube):
        if verify:
            raise InputError("Only streams and priors have checksums; leave out --verify.")
        return {"kind": "cube", **_cube(opened, opened.metadata, opened.companions)}
    if isinstance(opened, Measurements):
        facts = _cube(opened.layout, metadata_of(opened), {})
        return {"kind": "measurements", **facts, **_sensor(opened.sensor)}
    return _describe(opened, verify, jobs)


def quicklook(source: Any, *, salvage: bool = False, stream: int | None = None) -> Array:
    """A stretched colour picture. Of a large stream, only the overview that it carries is read.

    Args:
        source: A cube, a stream or measurements.
        salvage, stream: As for `decode`.

    Returns:
        numpy.ndarray: (rows, cols, 3) uint8, in natural colours if the cube has those wavelengths.
        No-data is 0, and nothing else is. Of a large cube, it shows every few rows and columns.

    Examples:
        >>> import cppca
        >>> cppca.quicklook(cppca.synthetic_scene(40, 30, 20)).shape
        (40, 30, 3)
    """
    return open_input(source, salvage=salvage, stream=stream).as_cube().picture()


def _describe(opened: StreamReader, verify: bool, jobs: int | None) -> dict[str, Any]:
    if verify:
        _verify(opened, jobs)
    layout, n_strips = opened.layout, len(opened.spans)
    origin, checksum = opened.origin, opened.source_checksum
    facts = {
        "kind": "stream",
        **_cube(layout, metadata_of(opened), opened.companions),
        "source": origin.names[0] if origin.names else None,
        "source_checksum": None if checksum is None else f"crc32:{checksum:08x}",
        "left_out": list(origin.left_out),
        "format_version": opened.version,
        "mode": opened.mode.value,
        "input_coding": earlier_loss(opened),
    }
    if opened.mode is Mode.BOUNDED:
        bounds = opened.setup.bounds
        facts["bound"] = None if isinstance(bounds, LevelBound) else float(bounds.max())
        facts["error_bounds"] = opened.describe_bounds()
    elif opened.mode is Mode.TRANSFORM and opened.setup.direct:
        facts["learned_axes"] = opened.setup.n_axes
        facts["weighted"] = opened.sensor.weights is not None
    elif not opened.mode.exact:
        facts |= _sensor(opened.sensor)
    if not opened.mode.exact:
        facts["step"] = opened.step(n_strips // 2)
    if opened.quality and opened.mode is not Mode.LOSSLESS:
        facts |= opened.quality._asdict()
    return facts | {
        "bytes": opened.n_bytes,
        "bits_per_sample": 8 * opened.n_bytes / layout.n_samples,
        "ratio": layout.n_samples * layout.dtype.itemsize / opened.n_bytes,
        "strips": n_strips,
        "detector_tables": getattr(opened.setup, "tables", None) is not None,
        "companions": list(opened.companions) or None,
        "damage": opened.damage,
        "verified": verify,
    }


def _sensor(sensor: Sensor) -> dict[str, Any]:
    return {
        "measurements": sensor.n_measurements,
        "subrate": sensor.n_measurements / sensor.n_bands,
        "partitions": sensor.n_partitions,
        "learned_axes": len(sensor.learned),
        "design": sensor.design if sensor.custom is None else "custom",
        "seed": sensor.seed if sensor.custom is None else None,
        "weighted": sensor.weights is not None,
    }


def _verify(reader: StreamReader, jobs: int | None) -> None:
    reader.refuse_damage()
    decode: Any = reader.samples if reader.mode.exact else reader.strip
    with start_workers(jobs) as workers:
        strips = workers.map(decode, range(len(reader.spans)))
        if reader.mode is not Mode.LOSSLESS:
            deque(strips, 0)
        elif reader.source_checksum not in (None, checksum_of(samples for samples, _ in strips)):
            raise StreamError(f"{reader.name} is not its source's samples; encode those again.")
    reader.overview()
    for companion in reader.companions.values():
        deque(read_parts(companion), 0)


def _cube(cube: Cube | Layout, metadata: Metadata, companions: Any) -> dict[str, Any]:
    bounds = bounds_of(cube.shape, metadata, companions)
    crs = "EPSG:4326" if bounds and not metadata.transform else metadata.crs
    return {
        "shape": list(cube.shape[:: 2 if cube.flat else 1]),
        "dtype": str(cube.dtype),
        "coding": metadata.coding,
        **_range(metadata.nanometres()),
        "nodata": metadata.nodata,
        "bad_bands": (metadata.good_bands or ()).count(False),
        "georeferenced": metadata.transform is not None,
        "crs": crs and (crs_code(crs) or crs),
        "bounds": bounds,
    }


def _range(nanometres: tuple[float, ...] | None) -> dict[str, Any]:
    return {"wavelength_range_nm": [min(nanometres), max(nanometres)] if nanometres else None}
