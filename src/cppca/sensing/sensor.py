"""What a sensor multiplies by: its matrices, and the pattern that deals them to pixels."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from cppca.arrays import MAX_BANDS, Array
from cppca.errors import InputError
from cppca.options import positive_number, whole_number
from cppca.sensing.matrices import MAX_MATRIX_ENTRIES, MAX_SEED, orthonormalise, sensing_matrices
from cppca.sensing.partitions import MAX_PARTITIONS, default_partitions, pattern, row_shift
from cppca.sensing.strips import Projection

_MAX_WEIGHT_RATIO = 1e12


@dataclass(frozen=True, eq=False)
class Sensor:
    """Seeded matrices with any learned axes in front, or a camera's `custom` matrices."""

    n_bands: int
    n_measurements: int
    n_partitions: int
    #: Pixel (row, column) is in partition (column + shift × row) mod partitions.
    shift: int
    seed: int = 0
    #: (axes, bands) integers, of any scale.
    learned: Array = field(default_factory=lambda: np.zeros((0, 0)))
    #: (bands,): what each band is multiplied by before it is projected.
    weights: Array | None = None
    #: (partitions, bands, measurements)
    custom: Array | None = None
    noise_variance: float = 0.0

    def __post_init__(self) -> None:
        whole_number("The number of bands", self.n_bands, 1, MAX_BANDS)
        whole_number("The number of measurements", self.n_measurements, 1, self.n_bands)
        most = min(MAX_PARTITIONS, MAX_MATRIX_ENTRIES // (self.n_bands * self.n_measurements))
        whole_number("n_partitions", self.n_partitions, 1, most)
        whole_number("seed", self.seed, 0, MAX_SEED)

    @classmethod
    def seeded(
        cls, n_bands: int, n_measurements: int, n_partitions: int | None = None, **options: Any
    ) -> "Sensor":
        """A sensor with the usual pattern, and the usual number of partitions unless given."""
        if n_partitions is None:
            learned = len(options.get("learned", ())) > 0
            n_partitions = default_partitions(n_measurements, n_bands, learned=learned)
        shift = row_shift(whole_number("n_partitions", n_partitions, 1, MAX_PARTITIONS))
        return cls(n_bands, n_measurements, int(n_partitions), shift, **options)

    @cached_property
    def projection(self) -> Projection:
        """Orthonormal matrices that measure the same subspaces, of the weighted spectra."""
        if self.custom is None:
            learned = self.learned.reshape(-1, self.n_bands)
            matrices = sensing_matrices(self.seed, self.n_partitions, self.n_measurements, learned)
            n_learned = len(learned)
        else:
            matrices = orthonormalise(self.custom)
            # Columns that every matrix shares are no fair probes of the error.
            n_learned = int(np.argmin((self.custom == self.custom[0]).all(axis=(0, 1))))
        noise = None
        if self.noise_variance:
            unmixing = self.unmixing(matrices)
            noise = self.noise_variance * unmixing.mT @ unmixing
        return Projection(matrices, np.zeros(self.n_bands), n_learned, noise)

    @property
    def matrices(self) -> Array:
        """What a stored spectrum is multiplied by: (partitions, bands, measurements)."""
        return self.custom if self.custom is not None else self.weighted(self.projection.matrices)

    @property
    def invertible(self) -> bool:
        """Whether the values fix the spectrum, so that every Gaussian gives the same filter."""
        return self.n_measurements == self.n_bands and not self.noise_variance

    @property
    def importance(self) -> Array | float:
        """What takes a squared error in each weighted band back to the stored units."""
        return 1.0 if self.weights is None else self.weights**-2.0

    def weighted(self, matrices: Array) -> Array:
        """Matrices for weighted spectra, made to take stored ones."""
        return matrices if self.weights is None else matrices * self.weights[:, None]

    def unweighted(self, spectra: Array) -> Array:
        """Weighted spectra, back in the stored units."""
        return spectra if self.weights is None else spectra / self.weights

    def unmixing(self, orthonormal: Array) -> Array:
        """What takes this sensor's values to those of its `orthonormal` matrices."""
        return np.linalg.inv(orthonormal.mT @ (orthonormal if self.custom is None else self.custom))

    def measures_like(self, other: "Sensor") -> bool:
        """Whether both have the same matrices, pattern and noise."""
        pairs = ((getattr(self, entry.name), getattr(other, entry.name)) for entry in fields(self))
        return all(np.array_equal(*pair) for pair in pairs)

    def assignment(self, first_row: int, n_rows: int, n_columns: int) -> Array:
        """The partition of each pixel in these rows."""
        return pattern(first_row, n_rows, n_columns, self.n_partitions, self.shift)


def count_measurements(subrate: float, n_bands: int) -> int:
    """K = round(subrate × N), and at least 1."""
    return max(1, round(positive_number("subrate", subrate, 1) * n_bands))


def check_weights(weights: Any, n_bands: int) -> Array:
    """Per-band weights, scaled to a largest of 1 and rounded as a stream stores them."""
    values = real_array("weights", weights).astype(np.float64)
    if values.shape != (n_bands,):
        raise InputError(f"There are {values.size} weights for {n_bands} bands; give one per band.")
    if not 0 < values.max() <= values.min() * _MAX_WEIGHT_RATIO < math.inf:
        raise InputError(
            f"The weights run from {values.min():g} to {values.max():g}; give positive numbers "
            f"within a factor of {_MAX_WEIGHT_RATIO:g} of each other."
        )
    rounded: Array = (values / values.max()).astype(np.float32).astype(np.float64)
    return rounded


def real_array(name: str, value: Any) -> Array:
    """`value` as an array of real numbers that is not empty."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(
            f"{name} must be an array of real numbers that is not empty, "
            f"not one of type {array.dtype} and shape {array.shape}."
        )
    return array
