"""The sensor for a subrate and a prior."""

import os
from typing import Any, Literal, TypeAlias

import numpy as np

from cppca.arrays import MAX_BANDS, Array
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.options import whole_number
from cppca.sensing.prior import Prior, check_bands, learned_axes
from cppca.sensing.sensor import Sensor, check_weights, count_measurements
from cppca.stream.priors import load_prior

PriorLike: TypeAlias = Prior | Literal["self"] | PathLike | None


def is_self(prior: PriorLike) -> bool:
    return isinstance(prior, str) and prior == "self"


def prior_covariance(
    prior: PriorLike, n_bands: int, wavelengths: tuple[float, ...] | None, weights: Array | None
) -> Array | None:
    """The covariance of weighted spectra that a prior from other scenes holds, if one is given."""
    if prior is None:
        return None
    if is_self(prior):
        raise InputError("prior='self' needs the whole cube in hand; give a prior file instead.")
    if isinstance(prior, str | os.PathLike):
        prior = load_prior(prior)
    if not isinstance(prior, Prior):
        raise InputError(
            f"prior is a {type(prior).__name__}; give the result of learn_prior, the path of a "
            "prior file, or 'self'."
        )
    check_bands(
        ("The prior", "the cube"), (prior.n_bands, n_bands), (prior.wavelengths, wavelengths)
    )
    return prior.covariance() * (1 if weights is None else np.outer(weights, weights))


def sensor_for(
    n_bands: int,
    subrate: float,
    covariance: Array | None,
    *,
    self_prior: bool = False,
    **options: Any,
) -> Sensor:
    """A sensor that follows `covariance`, the cube's own if `self_prior`; or a blind one."""
    n_measurements = count_measurements(subrate, n_bands)
    if covariance is not None:
        options["learned"] = learned_axes(covariance, n_measurements, self_prior=self_prior)
    return Sensor.seeded(n_bands, n_measurements, **options)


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

    `sensor.matrices` is (partitions, bands, K), and `sensor.assignment(first_row, n_rows,
    n_columns)` gives each pixel's partition.
    """
    n_bands = whole_number("n_bands", n_bands, 1, MAX_BANDS)
    weights = None if weights is None else check_weights(weights, n_bands)
    covariance = prior_covariance(prior, n_bands, None, weights)
    return sensor_for(
        n_bands,
        subrate,
        covariance,
        design=design,
        n_partitions=n_partitions,
        seed=seed,
        weights=weights,
    )
