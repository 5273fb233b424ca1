"""A whole cube's measurements, in memory."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_PARTITIONS, check_cube, real_array
from cppca.cube.validity import is_invalid
from cppca.errors import InputError
from cppca.screening.aside import SetAside
from cppca.sensing.layout import Layout
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import UNSENSED, Strip, multiply, partition_type, row_shift


class Mending(NamedTuple):
    """A real camera's (pixels, K) values once they are completed, and what is still unknown."""

    values: Array
    #: (partitions, K, K): the covariance of the true values about these.
    uncertainty: Array
    #: (pixels,): the squared error that this adds to each spectrum, to within a factor `slack`.
    errors: Array
    slack: float = 1.0


class Measurements:
    """What a compressive sensor kept: `values[pixel] = spectrum @ matrices[assignment[pixel]]`.

    `cppca.project` makes these from a cube. Build them yourself from a real camera's data.

    Args:
        values ((rows, cols, K) or (samples, K) array): NaN or masked where a value is missing. A
            pixel is recovered from its other values, and comes back as NaN if it has none. Values
            that pile up at the top are taken for saturated.
        matrices ((partitions, bands, K) array, or (rows, cols, bands, K) for one a pixel): Any real
            numbers, such as masks of 0 and 1. They need be neither orthonormal nor of full rank.
            There may be 67 million entries in all.
        assignment ((rows, cols) or (samples,) array, optional): Each pixel's partition, or −1 where
            nothing was measured. The default is the pattern that `cppca.project` uses; more than
            16,384 matrices go to the pixels in row order.
        noise_variance (float or array): The variance of independent sensor noise in each value,
            which the decoders then remove. An array broadcasts against `values`: one for each shot,
            say, or for each value.

    Examples:
        >>> import cppca, numpy as np
        >>> cube = np.asarray(cppca.synthetic_scene(30, 40, 20))
        >>> masks = np.random.default_rng(0).integers(0, 2, (30, 40, 20, 6))
        >>> measurements = cppca.Measurements(np.einsum("rcb,rcbk->rck", cube, masks), masks)
        >>> measurements
        <Measurements of a 30 × 40 × 20 cube: 6 a pixel, 1200 partitions>
        >>> cppca.reconstruct(measurements).shape
        (30, 40, 20)
    """

    #: What these were read from, which no output may replace.
    files: tuple[Path, ...] = ()
    #: Every strip comes from the one sensor.
    sensor_numbers: Sequence[int] | None = None
    #: Whether the values are known to be complete, and just what the sensor states.
    ideal = False
    mending: Mending | None = None
    #: As given, which broadcasts against `values`. The sensor states the least of it.
    noise_variance: Array | float = 0.0
    #: What `project` set aside from each strip.
    _asides: Sequence[SetAside] = ()

    def __init__(
        self, values: Any, matrices: Any, assignment: Any = None, *, noise_variance: Any = 0.0
    ) -> None:
        custom, shape = real_array("matrices", matrices), real_array("values", values).shape
        each_pixel = custom.ndim == 4 and custom.shape[:2] == shape[:-1]
        if custom.ndim == 2 or each_pixel:
            custom = custom.reshape(-1, *custom.shape[-2:])
        if custom.ndim != 3 or custom.shape[2] > custom.shape[1]:
            raise InputError(
                f"matrices has shape {custom.shape}; give (partitions, bands, measurements) or "
                "(rows, cols, bands, measurements), with no more measurements than bands."
            )
        n_partitions, n_bands, n_measurements = custom.shape
        in_order = each_pixel or n_partitions > MAX_PARTITIONS
        shift = math.prod(shape[1:-1]) % n_partitions if in_order else row_shift(n_partitions)
        sensor = Sensor(n_bands, n_measurements, n_partitions, shift, custom=custom)
        check_rank(sensor)
        kept = custom.astype(np.uint8 if custom.dtype == bool else custom.dtype)
        self._accept(values, replace(sensor, custom=kept), assignment, noise_variance)

    @classmethod
    def from_sensor(
        cls, values: Any, sensor: Sensor, assignment: Any = None, *, noise_variance: Any = 0.0
    ) -> "Measurements":
        """Your own values, taken with the matrices of `cppca.make_sensor`.

        A stream then stores the sensor's seed rather than its matrices.

        Args:
            values, assignment, noise_variance: As for `Measurements`. The assignment is by default
                the sensor's.
            sensor (Sensor): What `cppca.make_sensor` returned. Its `matrices` took the values.

        Examples:
            >>> import cppca, numpy as np
            >>> cube = np.asarray(cppca.synthetic_scene(30, 40, 20))
            >>> sensor = cppca.make_sensor(20, subrate=0.3)
            >>> matrices = sensor.matrices[sensor.assignment(0, 30, 40)]
            >>> values = np.einsum("rcb,rcbk->rck", cube, matrices)
            >>> cppca.Measurements.from_sensor(values, sensor).shape
            (30, 40, 20)
        """
        measurements = cls.__new__(cls)
        measurements._accept(values, sensor, assignment, noise_variance)
        return measurements

    def _accept(self, given: Any, sensor: Sensor, assignment: Any, noise_variance: Any) -> None:
        """Check a camera's values, and keep a copy."""
        values = real_array("values", given)
        if values.ndim not in (2, 3) or values.shape[-1] != sensor.n_measurements:
            raise InputError(
                f"values has shape {values.shape}, but the matrices make {sensor.n_measurements} "
                "measurements; give (rows, cols, measurements) or (samples, measurements)."
            )
        grid = (len(values), 1 if values.ndim == 2 else values.shape[1])
        dtype = np.dtype(np.float32 if values.dtype == np.float32 else np.float64)
        check_cube((*grid, sensor.n_bands), dtype)
        self.layout: Layout = Layout(*grid, sensor.n_bands, dtype, flat=values.ndim == 2)
        self.spans: Sequence[range] = self.layout.strips()
        if assignment is None:
            partitions = sensor.assignment(0, *grid)
        else:
            partitions = _check_assignment(assignment, values.shape[:-1], sensor.n_partitions)
        self._values: Array = values.astype(dtype).reshape(*grid, -1)
        missing = is_invalid(self.values) | np.ma.getmaskarray(given)
        missing |= (partitions.reshape(values.shape[:-1]) == UNSENSED)[..., None]
        variances = _check_variances(noise_variance, missing)
        missing |= variances == math.inf
        self.values[missing] = np.nan
        lost = missing.all(axis=-1).reshape(grid)
        self._assignment: Array = np.where(lost, UNSENSED, partitions.reshape(grid))
        most = float(variances.max(where=~missing, initial=0))
        least = float(variances.min(where=~missing, initial=most))
        self.noise_variance = variances if least < most else least
        if least != sensor.noise_variance:  # A copy would build its matrices again.
            sensor = replace(sensor, noise_variance=least)
        self.sensor: Sensor = sensor

    @classmethod
    def _assemble(
        cls, values: Array, pattern: Array, sensor: Sensor, layout: Layout, asides: list[SetAside]
    ) -> "Measurements":
        """From parts that are known to fit together, with one of `asides` for each strip."""
        self = cls.__new__(cls)
        self._values, self._assignment, self._asides = values, pattern, asides
        self.sensor, self.layout, self.spans = sensor, layout, layout.strips()
        self.ideal = True
        return self

    def mended(self, sensor: Sensor, assignment: Array, mending: Mending | None) -> "Measurements":
        """An `ideal` copy with other partitions, and the values of any `mending`."""
        made = copy.copy(self)
        made._values = mending.values.reshape(self._values.shape) if mending else self._values
        made._assignment = assignment.reshape(self._assignment.shape)
        made.sensor, made.mending, made.ideal = sensor, mending, True
        return made

    @property
    def values(self) -> Array:
        """(rows, cols, K), or (samples, K)."""
        return self._values[:, 0] if self.layout.flat else self._values

    @property
    def assignment(self) -> Array:
        """Each pixel's partition; −1 for no-data and fill, which are not projected."""
        return self._assignment[:, 0] if self.layout.flat else self._assignment

    @property
    def matrices(self) -> Array:
        """(partitions, bands, K)."""
        return self.sensor.matrices

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the cube that was measured."""
        return (*self.assignment.shape, self.n_bands)

    @property
    def n_bands(self) -> int:
        return self.sensor.n_bands

    @property
    def n_measurements(self) -> int:
        return self.sensor.n_measurements

    @property
    def n_partitions(self) -> int:
        return self.sensor.n_partitions

    @property
    def subrate(self) -> float:
        return self.n_measurements / self.n_bands

    def __repr__(self) -> str:
        return (
            f"<Measurements of a {' × '.join(map(str, self.shape))} cube: "
            f"{self.n_measurements} a pixel, {self.n_partitions} partitions>"
        )

    def strip(self, index: int) -> Strip:
        """One strip, as the values that orthonormal matrices would have given."""
        rows = slice(self.spans[index].start, self.spans[index].stop)
        values, assignment = self._values[rows], self._assignment[rows]
        if not self.ideal:  # Until it is mended, a pixel with a missing value cannot be used.
            assignment = np.where(np.isnan(values).any(axis=2), UNSENSED, assignment)
        strip = camera_strip(rows.start, values, assignment, self.sensor, values.dtype)
        aside = self._asides[index] if self._asides else strip.aside
        errors = self.mending.errors.reshape(self._assignment.shape)[rows] if self.mending else None
        return replace(strip, aside=aside, coding_errors=errors)


def camera_strip(
    first_row: int, values: Array, assignment: Array, sensor: Sensor, dtype: np.dtype[Any]
) -> Strip:
    """A sensor's own values along orthonormal matrices. Unsensed pixels become a fill of NaN."""
    aside, lost = SetAside(), assignment == UNSENSED
    if lost.any():
        values = np.where(lost[..., None], 0, values)
        aside = SetAside(np.full((1, sensor.n_bands), np.nan, dtype), lost.ravel().view(np.uint8))
    if not sensor.orthonormal:
        vectors = values.reshape(assignment.size, -1)
        values = multiply(vectors, assignment, sensor.unmixing).reshape(values.shape)
    return Strip(first_row, values, assignment, sensor.projection, aside=aside)


def check_rank(sensor: Sensor) -> None:
    """Refuse a camera's own matrices unless they are finite and measure something."""
    if sensor.custom is None:
        return
    if is_invalid(np.array([sensor.custom.min(), sensor.custom.max()])).any():
        raise InputError("The matrices hold NaN or infinite values; give finite ones.")
    if not sensor.custom.any():
        raise InputError("The matrices are all zero, so they see no direction; give the camera's.")


def _check_variances(given: Any, missing: Array) -> Array:
    """A copy, broadcast to the values. That of a missing value may be anything."""
    variances = real_array("noise_variance", given).astype(np.float64)
    try:
        variances = np.broadcast_to(variances, missing.shape)
    except ValueError:
        raise InputError(
            f"noise_variance has shape {variances.shape}, which does not broadcast against the "
            f"values' {missing.shape}; give one for each shot, or add axes of length 1."
        ) from None
    if not (least := variances.min(where=~missing, initial=0)) >= 0:
        raise InputError(f"noise_variance goes down to {least}; give numbers of 0 or more.")
    return variances


def _check_assignment(given: Any, shape: tuple[int, ...], n_partitions: int) -> Array:
    assignment = real_array("assignment", given)
    if assignment.shape not in (shape, (math.prod(shape),)):
        raise InputError(f"assignment has shape {assignment.shape}; give one of shape {shape}.")
    if not np.isin(assignment, np.arange(UNSENSED, n_partitions)).all():
        raise InputError(
            f"assignment runs from {assignment.min()} to {assignment.max()}; give whole numbers "
            f"from 0 to {n_partitions - 1}, one for each matrix, or −1 for an unmeasured pixel."
        )
    return assignment.astype(partition_type(n_partitions))
