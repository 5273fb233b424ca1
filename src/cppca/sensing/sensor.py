"""What a sensor multiplies by: its matrices, and the pattern that assigns them to pixels."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from cppca import checks
from cppca.arrays import Array
from cppca.errors import InputError
from cppca.sensing.designs import DESIGNS, check_design, sensing_matrices, span, unmixing
from cppca.sensing.strips import Projection, default_partitions, pattern, row_shift

#: Eight shots of 512 × 512 × 31, with one matrix for each pixel.
MAX_CUSTOM_ENTRIES = 1 << 26
# Its square still fits single precision.
_MAX_WEIGHT_RATIO = 1e12


@dataclass(frozen=True, eq=False)
class Sensor:
    """Seeded matrices with any learned axes in front, or a camera's `custom` matrices.

    Get one from `cppca.make_sensor`, or as the `sensor` of measurements or of a line encoder.

    Attributes:
        n_bands, n_measurements, n_partitions: N, K and the number of matrices.
        matrices ((partitions, bands, K) array): A pixel's values are `spectrum @
            matrices[partition]`.
        shift: Pixel (row, column) is in partition (column + shift × row) mod partitions.
        design: The rule for the random directions.
        seed: What that rule starts from.
        learned ((axes, bands) array): Every matrix's first axes, as integers of any scale.
        weights ((bands,) array or None): What each band is multiplied by before it is projected.
        custom ((partitions, bands, K) array or None): A camera's matrices, of any type and rank.
        noise_variance (float or (partitions, K) array): Of the sensor's noise in each value.

    Examples:
        >>> import cppca
        >>> sensor = cppca.make_sensor(50, subrate=0.2, n_partitions=8)
        >>> sensor.assignment(0, 2, 5)  # first row, rows, columns
        array([[0, 1, 2, 3, 4],
               [3, 4, 5, 6, 7]], dtype=int16)
    """

    n_bands: int
    n_measurements: int
    n_partitions: int
    shift: int
    seed: int = 0
    learned: Array = field(default_factory=lambda: np.zeros((0, 0)))
    weights: Array | None = None
    custom: Array | None = None
    noise_variance: float | Array = 0.0
    design: str = "uniform"

    def __post_init__(self) -> None:
        checks.whole_number("The number of bands", self.n_bands, 1, checks.MAX_BANDS)
        checks.whole_number("The number of measurements", self.n_measurements, 1, self.n_bands)
        n_entries = self.n_bands * self.n_measurements
        most = min(checks.MAX_PARTITIONS, checks.MAX_MATRIX_ENTRIES // n_entries)
        most = most if self.custom is None else MAX_CUSTOM_ENTRIES // n_entries
        checks.whole_number("n_partitions", self.n_partitions, 1, most)
        checks.whole_number("seed", self.seed, 0, checks.MAX_SEED)
        if check_design(self.design).whole and (len(self.learned) or self.weights is not None):
            raise InputError(
                f"The design {self.design!r} has no multiplier, so it cannot follow a prior or "
                "weights; leave them out, or give design='smooth'."
            )

    @classmethod
    def seeded(
        cls, n_bands: int, n_measurements: int, n_partitions: int | None = None, **options: Any
    ) -> "Sensor":
        """A sensor with the usual pattern, and the usual number of partitions unless given."""
        if n_partitions is None:
            led, design = len(options.get("learned", ())) > 0, options.get("design", "uniform")
            n_partitions = default_partitions(n_measurements, n_bands, learned=led, design=design)
        shift = row_shift(
            checks.whole_number("n_partitions", n_partitions, 1, checks.MAX_PARTITIONS)
        )
        return cls(n_bands, n_measurements, int(n_partitions), shift, **options)

    @cached_property
    def projection(self) -> Projection:
        """Orthonormal matrices that measure the same subspaces, of the weighted spectra.

        A custom column that adds nothing becomes zero, as does its value. It has a noise of 1,
        which keeps every covariance of the values invertible and changes no estimate.
        """
        matrices, n_learned = self._orthonormal, len(self.learned)
        if self.custom is not None:
            # Columns that every matrix shares count as learned: they cannot estimate the error.
            shared = (self.custom.min(axis=0) == self.custom.max(axis=0)).all(axis=0)
            n_learned = int(np.argmin(shared))
        noise = None
        if np.any(self.noise_variance) or self.deficient:
            noise = np.eye(self.n_measurements) * ~matrices.any(axis=1, keepdims=True)
            noise += (self.unmixing.mT * self.noise_variances[:, None]) @ self.unmixing
        return Projection(matrices, np.zeros(self.n_bands), n_learned, noise)

    def masks(self, partitions: Array) -> Projection:
        """Some of the matrices that the sensor really applies to weighted spectra."""
        noise = self.noise_variances[partitions, None] * np.eye(self.n_measurements)
        return Projection(self._masks[partitions].astype(float), np.zeros(self.n_bands), 0, noise)

    @property
    def noise_variances(self) -> Array:
        return np.broadcast_to(self.noise_variance, (self.n_partitions, self.n_measurements))

    @cached_property
    def _masks(self) -> Array:
        if self.custom is not None:
            return self.custom
        learned = self.learned.reshape(-1, self.n_bands)
        design, seed, count = self.design, self.seed, self.n_partitions
        return sensing_matrices(design, seed, count, self.n_measurements, learned)

    @cached_property
    def _orthonormal(self) -> Array:
        return self._masks if self.orthonormal else span(self._masks)

    @property
    def orthonormal(self) -> bool:
        """Whether the sensor's values are those of `projection`, with no need of `unmixing`."""
        return self.custom is None and not DESIGNS[self.design].whole

    @cached_property
    def deficient(self) -> bool:
        """Whether any matrix has a column that adds nothing to its others."""
        return not self.orthonormal and not self._orthonormal.any(axis=1).all()

    @property
    def matrices(self) -> Array:
        """What a stored spectrum is multiplied by: (partitions, bands, measurements)."""
        return self.weighted(self._masks.astype(np.float64, copy=False))

    @cached_property
    def unmixing(self) -> Array:
        """What takes this sensor's values to those of `projection`: (partitions, K, K)."""
        return unmixing(self._orthonormal, self._masks)

    @property
    def invertible(self) -> bool:
        """Whether the values fix the spectrum, so that every Gaussian gives the same filter."""
        noisy = np.any(self.noise_variance)
        return self.n_measurements == self.n_bands and not (noisy or self.deficient)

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

    def measures_like(self, other: "Sensor") -> bool:
        """Whether both have the same matrices, pattern and noise."""
        pairs = ((getattr(self, entry.name), getattr(other, entry.name)) for entry in fields(self))
        return all(np.array_equal(*pair) for pair in pairs)

    def assignment(self, first_row: int, n_rows: int, n_columns: int) -> Array:
        """The partition of each pixel in these rows."""
        return pattern(first_row, n_rows, n_columns, self.n_partitions, self.shift)


def count_measurements(subrate: float, n_bands: int) -> int:
    """K = round(subrate × N), and at least 1."""
    return max(1, round(checks.positive_number("subrate", subrate, 1) * n_bands))


def check_weights(weights: Any, n_bands: int) -> Array:
    """Per-band weights, scaled to a largest of 1 and rounded as a stream stores them."""
    values = checks.real_array("weights", weights).astype(np.float64)
    if values.shape != (n_bands,):
        raise InputError(f"There are {values.size} weights for {n_bands} bands; give one per band.")
    if not 0 < values.max() <= values.min() * _MAX_WEIGHT_RATIO < math.inf:
        raise InputError(
            f"The weights run from {values.min():g} to {values.max():g}; give positive numbers "
            f"within a factor of {_MAX_WEIGHT_RATIO:g} of each other."
        )
    return np.asarray((values / values.max()).astype(np.float32), np.float64)
