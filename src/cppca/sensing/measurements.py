"""A whole cube's measurements, in memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.checks import check_cube, real_array
from cppca.cube.validity import is_invalid
from cppca.errors import InputError
from cppca.screening.aside import SetAside
from cppca.sensing.layout import Layout
from cppca.sensing.partitions import MAX_PARTITIONS, UNSENSED, multiply, partition_type, row_shift
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip


class Measurements:
    """What a compressive sensor kept: `values[pixel] = spectrum @ matrices[assignment[pixel]]`.

    `cppca.project` makes these from a cube. Build them yourself from a real camera's data.

    Parameters
    ----------
    values : (rows, cols, K) or (samples, K) array
        A pixel with a NaN or a masked value comes back as NaN.
    matrices : (partitions, bands, K) array, or (rows, cols, bands, K) for one a pixel
        Any real numbers, such as masks of 0 and 1. They need be neither orthonormal nor of
        full rank. There may be 67 million entries in all.
    assignment : (rows, cols) or (samples,) array, optional
        Each pixel's partition, or −1 where nothing was measured. The default is the pattern
        that `cppca.project` uses; more than 16,384 matrices go to the pixels in row order.
    noise_variance : float
        The variance of independent sensor noise in each value, which the decoders then remove.

    Examples
    --------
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

    def __init__(
        self, values: Any, matrices: Any, assignment: Any = None, *, noise_variance: float = 0.0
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
        copy = custom.astype(np.uint8 if custom.dtype == bool else custom.dtype)
        self._accept(values, replace(sensor, custom=copy), assignment, noise_variance)

    @classmethod
    def from_sensor(
        cls, values: Any, sensor: Sensor, assignment: Any = None, *, noise_variance: float = 0.0
    ) -> "Measurements":
        """Your own values, taken with the matrices of `cppca.make_sensor`.

        A stream then stores the sensor's seed rather than its matrices.

        Parameters
        ----------
        values : (rows, cols, K) or (samples, K) array
            Each pixel's `spectrum @ sensor.matrices[partition]`.
        sensor : Sensor
            What `cppca.make_sensor` returned.
        assignment : (rows, cols) or (samples,) array, optional
            Each pixel's partition, or −1 where nothing was measured; by default the sensor's.
        noise_variance : float
            The variance of independent sensor noise in each value.

        Returns
        -------
        Measurements

        Examples
        --------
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

    def _accept(self, given: Any, sensor: Sensor, assignment: Any, noise_variance: float) -> None:
        """Check a camera's values, and keep a copy."""
        values = real_array("values", given)
        if values.ndim not in (2, 3) or values.shape[-1] != sensor.n_measurements:
            raise InputError(
                f"values has shape {values.shape}, but the matrices make {sensor.n_measurements} "
                "measurements; give (rows, cols, measurements) or (samples, measurements)."
            )
        if not (isinstance(noise_variance, Real) and 0 <= float(noise_variance) < math.inf):
            raise InputError(f"noise_variance is {noise_variance!r}; give a number, 0 or more.")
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
        lost = is_invalid(self._values).any(axis=2)
        lost |= np.ma.getmaskarray(given).any(axis=-1).reshape(grid)
        self._assignment: Array = np.where(lost, UNSENSED, partitions.reshape(grid))
        self._asides: list[SetAside] = []
        nothing = np.full((1, sensor.n_bands), np.nan, dtype)
        for rows in self.spans:
            labels = (self._assignment[rows.start : rows.stop] == UNSENSED).ravel().view(np.uint8)
            self._asides.append(SetAside(nothing, labels) if labels.any() else SetAside())
        if noise_variance != sensor.noise_variance:  # A copy would build its matrices again.
            sensor = replace(sensor, noise_variance=float(noise_variance))
        self.sensor: Sensor = sensor

    @classmethod
    def _assemble(
        cls, values: Array, pattern: Array, sensor: Sensor, layout: Layout, asides: list[SetAside]
    ) -> "Measurements":
        """From parts that are known to fit together, with one of `asides` for each strip."""
        self = cls.__new__(cls)
        self._values, self._assignment, self._asides = values, pattern, asides
        self.sensor, self.layout, self.spans = sensor, layout, layout.strips()
        return self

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
        if not self.sensor.orthonormal:
            vectors = values.reshape(assignment.size, -1)
            values = multiply(vectors, assignment, self.sensor.unmixing).reshape(values.shape)
        projection, aside = self.sensor.projection, self._asides[index]
        return Strip(rows.start, values, assignment, projection, aside=aside)


def check_rank(sensor: Sensor) -> None:
    """Refuse a camera's own matrices unless they are finite and measure something."""
    if sensor.custom is None:
        return
    if is_invalid(np.array([sensor.custom.min(), sensor.custom.max()])).any():
        raise InputError("The matrices hold NaN or infinite values; give finite ones.")
    if not sensor.custom.any():
        raise InputError("The matrices are all zero, so they see no direction; give the camera's.")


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
