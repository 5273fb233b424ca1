"""The sensor for a subrate and a prior."""

import os
from typing import Any, Literal, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_BANDS, whole_number
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.parallel.blas import single_threaded_blas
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

    Parameters
    ----------
    n_bands : int
        The bands of a spectrum.
    subrate : float
        K / bands, above 0 and at most 1.
    design : {"uniform", "smooth", "sums"}
        How the random directions are drawn. "uniform" is the paper's. "smooth" sees about 1 dB
        more of real spectra. "sums" needs no multiplier: its matrices hold 0 and ±1, so the
        values of an integer cube are exact sums. It takes neither a prior nor weights.
    seed : int
        From 0 to 2⁶⁴ − 1. It gives the same matrices on every machine.
    n_partitions : int, optional
        How many matrices are dealt to the pixels. The default suits the subrate.
    prior : Prior or path, optional
        Most measurements then follow the principal axes of other scenes.
    weights : (bands,) array, optional
        What each band is multiplied by first. The matrices include them.

    Returns
    -------
    Sensor
        `sensor.matrices` is (partitions, bands, K), and `sensor.assignment(first_row, n_rows,
        n_columns)` gives each pixel's partition.

    Examples
    --------
    >>> import cppca
    >>> sensor = cppca.make_sensor(50, subrate=0.2, design="sums", n_partitions=32)
    >>> sensor.matrices.shape
    (32, 50, 10)
    >>> int(abs(sensor.matrices).sum(axis=2).max())  # additions for each sample
    3
    """
    n_bands = whole_number("n_bands", n_bands, 1, MAX_BANDS)
    weights = None if weights is None else check_weights(weights, n_bands)
    with single_threaded_blas():
        covariance = prior_covariance(prior, n_bands, None, weights)
        sensor = sensor_for(
            n_bands,
            subrate,
            covariance,
            design=design,
            n_partitions=n_partitions,
            seed=seed,
            weights=weights,
        )
        _ = sensor.projection  # Its last bits depend on BLAS's threads, so it is built here.
    return sensor
