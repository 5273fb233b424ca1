"""The .npz files that sensor builders exchange with cppca: matrices out, measurements in."""

import math
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import MAX_BANDS, Array
from cppca.errors import FileError, InputError
from cppca.files import PathLike, atomic_output, reading
from cppca.options import whole_number
from cppca.sensing.measurements import Measurements
from cppca.sensing.sensor import Sensor, real_array

_MAX_ARRAY_BYTES = 1 << 34
_KEYS = (
    "values",
    "matrices",
    "assignment",
    "noise_variance",
    "seed",
    "n_bands",
    "n_partitions",
    "learned_axes",
)


def export_sensor(
    sensor: Sensor,
    path: PathLike,
    *,
    bits: int = 16,
    overwrite: bool = False,
    protect: Iterable[PathLike] = (),
) -> None:
    """Write a sensor's matrices, in floating and in `bits`-bit fixed point, and its pattern."""
    bits = whole_number("bits", bits, 2, 32)
    if Path(path).suffix.lower() != ".npz":
        raise InputError(f"The matrices are written as NumPy arrays; end {path} with .npz.")
    matrices, count = sensor.matrices, sensor.n_partitions
    scale = 2.0 ** math.floor(math.log2((2 ** (bits - 1) - 1) / np.abs(matrices).max()))
    arrays: dict[str, Any] = {
        "matrices": matrices,
        "fixed_matrices": np.rint(matrices * scale).astype(np.min_scalar_type(-(2 ** (bits - 1)))),
        "fixed_scale": scale,
        "row_shift": sensor.shift,
        "pattern": sensor.assignment(0, min(count, 256), min(count, 256)),
        "seed": np.uint64(sensor.seed),
        "n_bands": sensor.n_bands,
        "n_partitions": count,
        "learned_axes": sensor.learned.reshape(-1, sensor.n_bands).astype(np.int64),
    }
    with (
        atomic_output(path, overwrite=overwrite, protect=protect) as temporary,
        temporary.open("wb") as file,
    ):
        np.savez(file, **arrays)


def holds_measurements(path: Any) -> bool:
    """Whether this is a .npz of measurements, rather than of a cube."""
    if not (isinstance(path, str | Path) and Path(path).suffix.lower() == ".npz"):
        return False
    with reading(path), zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
    return "values.npy" in names and bool(names & {"matrices.npy", "seed.npy"})


def load_measurements(path: PathLike) -> Measurements:
    """Read `values` with either `matrices`, or the `seed` and sizes that `cppca export` wrote."""
    if not holds_measurements(Path(path)):
        raise FileError(
            f"{path} holds no measurements: it needs the arrays `values` and `matrices`. "
            "If it is a cube, encode it first."
        )
    with reading(path), Path(path).open("rb") as file, np.load(file, allow_pickle=False) as archive:
        if max(entry.file_size for entry in archive.zip.infolist()) > _MAX_ARRAY_BYTES:
            raise FileError(f"{path} holds an array of over 16 GiB; split the flight line.")
        arrays = {key: archive[key] for key in _KEYS if key in archive}
    noise = _scalar(arrays, "noise_variance") or 0.0
    values, assignment = arrays["values"], arrays.get("assignment")
    sensor = _seeded_sensor(arrays) if "seed" in arrays else None
    if sensor is None:
        measurements = Measurements(values, arrays["matrices"], assignment, noise_variance=noise)
    else:
        measurements = Measurements.from_sensor(values, sensor, assignment, noise_variance=noise)
    measurements.files = (Path(path).absolute(),)
    return measurements


def _seeded_sensor(arrays: dict[str, Array]) -> Sensor | None:
    """The sensor that the seed stands for, unless the file's own matrices say otherwise."""
    given = arrays.get("matrices")
    if given is not None and "n_bands" not in arrays:
        return None
    n_bands = whole_number("n_bands", _scalar(arrays, "n_bands"), 1, MAX_BANDS)
    n_measurements = whole_number(
        "The last axis of values", (0, *arrays["values"].shape)[-1], 1, n_bands
    )
    learned = arrays.get("learned_axes", np.zeros((0, n_bands), int))
    if (
        learned.dtype.kind not in "iu"
        or learned.shape[1:] != (n_bands,)
        or len(learned) > n_measurements
    ):
        raise InputError("learned_axes is not what `cppca export` wrote; copy it unchanged.")
    count, seed = _scalar(arrays, "n_partitions"), _scalar(arrays, "seed")
    sensor = Sensor.seeded(n_bands, n_measurements, count, seed=seed, learned=learned.astype(float))
    if given is None:
        return sensor
    same = given.shape == sensor.matrices.shape
    return (
        sensor
        if same and np.allclose(real_array("matrices", given), sensor.matrices, 0, 1e-6)
        else None
    )


def _scalar(arrays: dict[str, Array], key: str) -> Any:
    if key in arrays and arrays[key].size != 1:
        raise InputError(f"{key} has shape {arrays[key].shape}; give a single number.")
    return arrays[key].item() if key in arrays else None
