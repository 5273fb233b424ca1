"""The .npz files that sensor builders exchange with cppca: matrices out, measurements in."""

import math
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_BANDS, positive_number, real_array, whole_number
from cppca.errors import FileError, InputError
from cppca.files import PathLike, atomic_output, reading
from cppca.parallel.blas import single_threaded_blas
from cppca.recovery.statistics import Statistics, pool
from cppca.recovery.wiener.fit import fit_gaussian
from cppca.sensing.designs import DESIGNS
from cppca.sensing.measurements import Measurements
from cppca.sensing.sensor import Sensor, check_weights

# A limit on memory, since a small archive can hold a huge array.
_MAX_ARRAY_BYTES = 1 << 34
# Matrices rounded to this many bits err 80 dB below the signal, so the seed stands for them.
_ENOUGH_BITS = 16
# Matrices that were kept in single precision differ from the seed's by less than this.
_SINGLE_ROUNDING = 1e-6
# Enough pixels to tell which of two sets of matrices took the values.
_TEST_PIXELS = 1 << 14
# The arrays that are read: of the measurements, of a seeded sensor, and of its fixed point.
_KEYS = {"values", "matrices", "assignment", "noise_variance"}
_KEYS |= {"seed", "n_bands", "n_partitions", "learned_axes", "design", "weights"}
_KEYS |= {"bits", "fixed_matrices", "fixed_scale"}


@single_threaded_blas()
def export_sensor(
    sensor: Sensor,
    path: PathLike,
    *,
    bits: int = 16,
    overwrite: bool = False,
    protect: Iterable[PathLike] = (),
) -> None:
    """Write a sensor's matrices, in floating and in `bits`-bit fixed point, and its pattern.

    Add your sensor's `values` to these arrays, and `load_measurements` reads them back.

    Args:
        sensor (Sensor): What `cppca.make_sensor` returned.
        path (path): A .npz file. It gets `matrices` and `fixed_matrices`, both (partitions, bands,
            K), with `fixed_scale`; the pattern; and what makes the matrices again. The "sums"
            design adds `sum_indices` and `sum_signs`, both (partitions, bands, 3): the sums that
            each band is added to, and with which sign. An unused place has the index −1 and the
            sign 0.
        bits: The width of a signed fixed-point entry, from 2 to 32.
        overwrite: Whether an existing file may be replaced.
        protect (iterable of paths): Files that must not be replaced in any case, such as inputs.

    Examples:
        >>> import cppca, numpy as np
        >>> cppca.export_sensor(cppca.make_sensor(50, subrate=0.2), "sensor.npz", bits=8)
        >>> with np.load("sensor.npz") as arrays:
        ...     arrays["fixed_matrices"].shape, arrays["fixed_matrices"].dtype.name
        ((65, 50, 10), 'int8')
    """
    bits = whole_number("bits", bits, 2, 32)
    if Path(path).suffix.lower() != ".npz":
        raise InputError(f"The matrices are written as NumPy arrays; end {path} with .npz.")
    matrices, count = sensor.matrices, sensor.n_partitions
    fixed, scale = _fixed_point(sensor, bits)
    arrays: dict[str, Any] = {
        "matrices": matrices,
        "fixed_matrices": fixed,
        "fixed_scale": scale,
        "row_shift": sensor.shift,
        "pattern": sensor.assignment(0, min(count, 256), min(count, 256)),
        "bits": bits,
        "design": sensor.design,
        "seed": np.uint64(sensor.seed),
        "n_bands": sensor.n_bands,
        "n_partitions": count,
        "learned_axes": sensor.learned.reshape(-1, sensor.n_bands).astype(np.int64),
    }
    if sensor.weights is not None:
        arrays["weights"] = sensor.weights
    if DESIGNS[sensor.design].whole:
        places = np.argsort(fixed == 0, axis=2, kind="stable")[..., :3]
        padding = (0, 0), (0, 0), (0, 3 - places.shape[2])
        signs = np.pad(np.take_along_axis(fixed, places, axis=2), padding)
        arrays["sum_indices"] = np.where(signs, np.pad(places, padding), -1).astype(np.int16)
        arrays["sum_signs"] = signs.astype(np.int8)
    with atomic_output(path, overwrite=overwrite, protect=protect) as part, part.open("wb") as file:
        np.savez(file, **arrays)


def _fixed_point(sensor: Sensor, bits: int) -> tuple[Array, float]:
    """The matrices times a power of two and rounded, and that power."""
    matrices = sensor.matrices
    room = (2 ** (bits - 1) - 1) / np.abs(matrices).max()
    scale = 1.0 if DESIGNS[sensor.design].whole else 2.0 ** math.floor(math.log2(room))
    return np.rint(matrices * scale).astype(np.min_scalar_type(-(2 ** (bits - 1)))), scale


def holds_measurements(path: Any) -> bool:
    """Whether this is a .npz of measurements, rather than of a cube."""
    names = _names(path) if isinstance(path, str | Path) else set()
    return "values.npy" in names and bool(names & {"matrices.npy", "seed.npy"})


def _names(path: PathLike) -> set[str]:
    """The members of a .npz; none if it is another kind of file."""
    if Path(path).suffix.lower() != ".npz":
        return set()
    with reading(path), zipfile.ZipFile(path) as archive:
        return set(archive.namelist())


@single_threaded_blas()
def load_measurements(path: PathLike) -> Measurements:
    """Read `values` with either `matrices`, or the `seed` and sizes that `cppca export` wrote.

    If the file describes a sensor both in floating point and in fewer than 16 bits, the values
    themselves show which of the two took them.

    Args:
        path (path): A .npz file. `values`, `matrices` and the optional `assignment` and
            `noise_variance` are as for `Measurements`. Sums of `fixed_matrices` must be divided by
            `fixed_scale`.

    Examples:
        >>> import cppca, numpy as np
        >>> taken = cppca.project(cppca.synthetic_scene(30, 40, 50), design="sums", seed=7)
        >>> np.savez("capture.npz", values=taken.values, n_bands=50, design="sums", seed=7)
        >>> cppca.load_measurements("capture.npz")
        <Measurements of a 30 × 40 × 50 cube: 10 a pixel, 65 partitions>
    """
    if not holds_measurements(Path(path)):
        raise FileError(
            f"{path} holds no measurements: it needs the arrays `values` and `matrices`. "
            "If it is a cube, encode it first."
        )
    measurements = likeliest(_candidates(_read_arrays(path)))
    measurements.files = (Path(path).absolute(),)
    return measurements


def open_sensor(given: Sensor | PathLike) -> tuple[list[Sensor], float]:
    """A sensor and any coarse fixed-point form of it, and the scale of its integer sums."""
    if isinstance(given, Sensor):
        return [given], _fixed_point(given, _ENOUGH_BITS)[1] if given.custom is None else 1.0
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"sensor is a {type(given).__name__}; give the result of `cppca.make_sensor`, or the "
            "file that `cppca export` wrote."
        )
    if "matrices.npy" not in _names(given):
        raise FileError(f"{given} holds no `matrices`; write a sensor's .npz with `cppca export`.")
    arrays = _read_arrays(given, leave={"values", "assignment"})
    arrays["values"] = np.zeros((1, *arrays["matrices"].shape[-1:]))
    scale = positive_number("fixed_scale", _scalar(arrays, "fixed_scale") or 1)
    return [measurements.sensor for measurements in _candidates(arrays)], scale


def likeliest(candidates: list[Measurements]) -> Measurements:
    """Of the same values with different matrices, those with the matrices that took them."""
    return min(candidates, key=_expected_error) if len(candidates) > 1 else candidates[0]


def _read_arrays(path: PathLike, leave: Iterable[str] = ()) -> dict[str, Array]:
    with reading(path), Path(path).open("rb") as file, np.load(file, allow_pickle=False) as archive:
        if max(entry.file_size for entry in archive.zip.infolist()) > _MAX_ARRAY_BYTES:
            raise FileError(f"{path} holds an array of over 16 GiB; split the flight line.")
        return {key: archive[key] for key in _KEYS.difference(leave) if key in archive}


def _candidates(arrays: dict[str, Array]) -> list[Measurements]:
    """The values with the file's matrices, and with its fixed-point ones if those are coarse."""
    noise = arrays.get("noise_variance", 0.0)
    values, assignment = arrays["values"], arrays.get("assignment")
    sensor = _seeded_sensor(arrays) if "seed" in arrays else None
    if sensor is None:
        measurements = Measurements(values, arrays["matrices"], assignment, noise_variance=noise)
    else:
        measurements = Measurements.from_sensor(values, sensor, assignment, noise_variance=noise)
    if (rounded := _coarse_matrices(arrays, measurements.sensor)) is None:
        return [measurements]
    fixed = Measurements(values, rounded, measurements.assignment, noise_variance=noise)
    return [measurements, fixed]


def _coarse_matrices(arrays: dict[str, Array], sensor: Sensor) -> Array | None:
    """The file's fixed-point matrices, if they differ enough from the sensor's to matter."""
    if "fixed_matrices" in arrays and "fixed_scale" in arrays:
        fixed = real_array("fixed_matrices", arrays["fixed_matrices"])
        scale = positive_number("fixed_scale", _scalar(arrays, "fixed_scale"))
    elif "bits" in arrays:
        fixed, scale = _fixed_point(sensor, whole_number("bits", _scalar(arrays, "bits"), 2, 32))
    else:
        return None
    rounded: Array = fixed / scale
    # The greatest entry fills at least half of a signed word.
    fine = max(fixed.max(), -float(fixed.min())) >= 2 ** (_ENOUGH_BITS - 2)
    if fine or rounded.shape != sensor.matrices.shape or np.array_equal(rounded, sensor.matrices):
        return None
    return rounded


def _expected_error(measurements: Measurements) -> float:
    """The wrong matrices look like noise in the scene, which no filter can recover."""
    stride = max(1, measurements.assignment.size // _TEST_PIXELS)
    strips = map(measurements.strip, range(0, len(measurements.spans), stride))
    data = pool(map(Statistics.of, strips))
    variances = fit_gaussian(data).residual_variances(data.projection)
    return float((variances * measurements.sensor.importance).sum())


def _seeded_sensor(arrays: dict[str, Array]) -> Sensor | None:
    """The sensor that the seed stands for, unless the file's own matrices say otherwise."""
    given = arrays.get("matrices")
    if given is not None and "n_bands" not in arrays:
        return None
    n_bands = whole_number("n_bands", _scalar(arrays, "n_bands"), 1, MAX_BANDS)
    depth = arrays["values"].shape[-1] if arrays["values"].ndim else 0
    n_measurements = whole_number("The last axis of values", depth, 1, n_bands)
    learned = arrays.get("learned_axes", np.zeros((0, n_bands), int))
    shaped = learned.shape[1:] == (n_bands,) and len(learned) <= n_measurements
    if not shaped or learned.dtype.kind not in "iu":
        raise InputError("learned_axes is not what `cppca export` wrote; copy it unchanged.")
    count, seed = _scalar(arrays, "n_partitions"), _scalar(arrays, "seed")
    weights = check_weights(arrays["weights"], n_bands) if "weights" in arrays else None
    design = _scalar(arrays, "design") if "design" in arrays else "uniform"
    options = {"seed": seed, "learned": learned.astype(float), "weights": weights, "design": design}
    sensor = Sensor.seeded(n_bands, n_measurements, count, **options)
    if given is None:
        return sensor
    same = given.shape == sensor.matrices.shape
    same = same and np.allclose(real_array("matrices", given), sensor.matrices, 0, _SINGLE_ROUNDING)
    return sensor if same else None


def _scalar(arrays: dict[str, Array], key: str) -> Any:
    if key in arrays and arrays[key].size != 1:
        raise InputError(f"{key} has shape {arrays[key].shape}; give a single number.")
    return arrays[key].item() if key in arrays else None
