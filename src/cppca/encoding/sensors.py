"""The one way from a user's options to a sensor."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_BANDS, MAX_PARTITIONS, MAX_SEED, whole_number
from cppca.encoding.sample import PixelSample
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.formats.spectra import per_band
from cppca.parallel.blas import single_threaded_blas
from cppca.sensing.designs import check_design
from cppca.sensing.measurements import Measurements
from cppca.sensing.prior import Prior, check_bands, learned_axes
from cppca.sensing.sensor import Sensor, check_weights, count_measurements
from cppca.sensing.strips import default_partitions
from cppca.stream.priors import load_prior

PriorLike: TypeAlias = Prior | Literal["self"] | PathLike | None

# A stream describes its own matrices, so it can take the best design.
_STREAM_DESIGN = "smooth"
# Seeing every direction more often than this gains under 0.05 dB, while a fit's time and memory
# grow with the partitions. So a stream whose matrices have over a few entries gets no more.
_LOOKS, _FEW_ENTRIES = 16, 1 << 19
# "equal" weights lift a band by at most this factor.
_MOST_LIFT = 1e6


@dataclass(frozen=True, eq=False)
class SensorOptions:
    """The options of `encode`, `StreamEncoder`, `project` and `make_sensor`, as they were given."""

    subrate: Any
    design: Any
    seed: int
    n_partitions: int | None
    prior: PriorLike
    weights: Any
    #: A stream stores its number of partitions. Measurements saved with only a seed do not.
    streamed: bool = False

    @property
    def self_prior(self) -> bool:
        return isinstance(self.prior, str) and self.prior == "self"

    @property
    def equal_weights(self) -> bool:
        return isinstance(self.weights, str) and self.weights == "equal"

    def compressive(self, n_bands: int) -> bool:
        """Whether there are fewer measurements than bands."""
        return self.subrate is not None and count_measurements(self.subrate, n_bands) < n_bands

    def checked(self, n_bands: int, wavelengths: tuple[float, ...] | None) -> "SensorOptions":
        """With any prior loaded and any weights as an array. Refuses what no sensor could be."""
        whole_number("seed", self.seed, 0, MAX_SEED)
        if self.n_partitions is not None:
            whole_number("n_partitions", self.n_partitions, 1, MAX_PARTITIONS)
        design, prior, weights = self.design, self.prior, self.weights
        check_design(design := _STREAM_DESIGN if design is None else design)
        if weights is not None and not self.equal_weights:
            if isinstance(weights, str):
                raise InputError(f"weights is {weights!r}; give 'equal', or one number per band.")
            weights = check_weights(per_band(weights, "weights", n_bands, wavelengths), n_bands)
        if prior is not None and not self.self_prior:
            prior = load_prior(prior) if isinstance(prior, str | os.PathLike) else prior
            if not isinstance(prior, Prior):
                raise InputError(
                    f"prior is a {type(prior).__name__}; give the result of learn_prior, the path "
                    "of a prior file, or 'self'."
                )
            names, counts = ("The prior", "the cube"), (prior.n_bands, n_bands)
            check_bands(names, counts, (prior.wavelengths, wavelengths))
        return replace(self, design=design, prior=prior, weights=weights)

    def for_stream(self, n_bands: int, wavelengths: tuple[float, ...] | None) -> "SensorOptions":
        """Checked. A stream that keeps every band has no matrices, so only the weights count."""
        options = self.checked(n_bands, wavelengths)
        if self.compressive(n_bands):
            return replace(options, streamed=True)
        return SensorOptions(1, "uniform", self.seed, 1, None, options.weights)

    def build(self, n_bands: int, sample: PixelSample | None = None) -> Sensor:
        """The sensor for checked options. "self" and "equal" are taken from the cube's `sample`."""
        weights, covariance = self.weights, None
        if sample is None and (self.self_prior or self.equal_weights):
            name = "prior='self'" if self.self_prior else "weights='equal'"
            remedy = "a prior file" if self.self_prior else "one number per band"
            raise InputError(f"{name} needs the whole cube in hand; give {remedy} instead.")
        if sample and self.equal_weights:
            spreads = np.sqrt(sample.moments(diagonal=True).covariance)
            largest = spreads.max() or 1.0
            spreads = np.where(spreads > 0, np.maximum(spreads, largest / _MOST_LIFT), largest)
            weights = check_weights(1 / spreads, n_bands)
        if sample and self.self_prior:
            covariance = sample.moments().covariance
        elif isinstance(self.prior, Prior):
            covariance = self.prior.covariance()
        if covariance is not None and weights is not None:
            covariance = covariance * np.outer(weights, weights)
        n_pixels = len(sample.spectra) if sample else MAX_PARTITIONS
        return replace(self, weights=weights).following(n_bands, covariance, n_pixels)

    def following(
        self, n_bands: int, covariance: Array | None, n_pixels: int = MAX_PARTITIONS
    ) -> Sensor:
        """A sensor that starts with the axes of this covariance of weighted spectra, if any."""
        count, learned = count_measurements(self.subrate, n_bands), np.zeros((0, n_bands))
        if covariance is not None:
            learned = learned_axes(covariance, count, self_prior=self.self_prior)
        n_partitions = self.n_partitions
        if n_partitions is None and self.streamed:
            usual = default_partitions(count, n_bands, learned=len(learned) > 0, design=self.design)
            enough = _LOOKS * n_bands // (count - len(learned))
            enough = min(enough, n_pixels)
            n_partitions = min(usual, max(enough, _FEW_ENTRIES // (n_bands * count), 1))
        return Sensor.seeded(
            n_bands,
            count,
            n_partitions,
            design=self.design,
            seed=self.seed,
            learned=learned,
            weights=self.weights,
        )

    def check_taken(self, source: Measurements) -> None:
        """Refuse an option that only the sensor of these measurements could have followed."""
        asked = self.subrate is not None and count_measurements(self.subrate, source.n_bands)
        changed = {
            "subrate": asked not in (False, source.n_measurements),
            "design": self.design not in (None, source.sensor.design),
            "seed": self.seed not in (0, source.sensor.seed),
            "prior": self.prior is not None,
            "weights": self.weights is not None,
            "n_partitions": self.n_partitions is not None,
        }
        for name in filter(changed.get, changed):
            raise InputError(
                f"{name} cannot change measurements that were already taken; leave it out."
            )


def make_sensor(
    n_bands: int,
    *,
    subrate: float,
    design: str = "uniform",
    seed: int = 0,
    n_partitions: int | None = None,
    prior: PriorLike = None,
    weights: Any = None,
) -> Sensor:
    """The sensor that `project` uses with these options, for people who build one.

    Args:
        n_bands: The bands of a spectrum.
        subrate, design, seed, n_partitions: As for `project`.
        prior (Prior or path, optional): Most measurements then follow other scenes' principal axes.
        weights ((bands,) array, optional): What each band is multiplied by first. The matrices
            include them.

    Returns:
        Sensor: `sensor.matrices` is (partitions, bands, K), and `sensor.assignment(first_row,
        n_rows, n_columns)` gives each pixel's partition.

    Examples:
        >>> import cppca
        >>> sensor = cppca.make_sensor(50, subrate=0.2, design="sums", n_partitions=32)
        >>> sensor.matrices.shape
        (32, 50, 10)
        >>> int(abs(sensor.matrices).sum(axis=2).max())  # additions for each sample
        3
    """
    n_bands = whole_number("n_bands", n_bands, 1, MAX_BANDS)
    options = SensorOptions(subrate, design, seed, n_partitions, prior, weights)
    with single_threaded_blas():
        sensor = options.checked(n_bands, None).build(n_bands)
        _ = sensor.projection  # Its last bits depend on BLAS's threads, so it is built here.
    return sensor
