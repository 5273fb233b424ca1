"""The sensor for a subrate and a prior."""

import os
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from cppca.arrays import MAX_BANDS, Array
from cppca.errors import InputError
from cppca.files import PathLike, atomic_output, reading
from cppca.options import whole_number
from cppca.sensing.prior import Prior, check_bands, learned_axes
from cppca.sensing.sensor import Sensor, check_weights, count_measurements
from cppca.stream.priors import MAX_PRIOR_SIZE, pack_prior, unpack_prior

PriorLike: TypeAlias = Prior | Literal["self"] | PathLike | None


def load_prior(path: PathLike) -> Prior:
    """Read a file that `cppca learn` or `save_prior` wrote."""
    with reading(path), Path(path).open("rb") as file:
        return unpack_prior(file.read(MAX_PRIOR_SIZE), str(path))


def save_prior(prior: Prior, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a prior to a file."""
    with atomic_output(path, overwrite=overwrite) as temporary:
        temporary.write_bytes(pack_prior(prior))


def is_own(prior: PriorLike) -> bool:
    return isinstance(prior, str) and prior == "self"


def prior_covariance(
    prior: PriorLike, n_bands: int, wavelengths: tuple[float, ...] | None, weights: Array | None
) -> Array | None:
    """The covariance of weighted spectra that a prior from other scenes holds, if one is given."""
    if prior is None:
        return None
    if is_own(prior):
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
    n_bands: int, subrate: float, covariance: Array | None, *, own: bool = False, **options: Any
) -> Sensor:
    """A sensor that follows `covariance`, which may be the cube's `own`, or else is blind."""
    n_measurements = count_measurements(subrate, n_bands)
    if covariance is not None:
        options["learned"] = learned_axes(covariance, n_measurements, own=own)
    return Sensor.seeded(n_bands, n_measurements, **options)


def make_sensor(
    n_bands: int,
    *,
    subrate: float,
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
        n_bands, subrate, covariance, n_partitions=n_partitions, seed=seed, weights=weights
    )
