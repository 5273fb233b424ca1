"""A whole cube through the sensor side, without quantisation."""

from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.encoding.acquisition import precision_for
from cppca.encoding.sample import SAMPLE_PIXELS, PixelSample, layout_of
from cppca.encoding.sensors import PriorLike, is_self, prior_covariance, sensor_for
from cppca.errors import InputError
from cppca.inputs.open import open_cube
from cppca.parallel import start_workers
from cppca.screening.aside import SetAside, screen
from cppca.sensing.measurements import Measurements
from cppca.sensing.partitions import UNSENSED, multiply
from cppca.sensing.sensor import Sensor

# Enough to judge a cube's level and spread.
_GLIMPSE_PIXELS = 512


def project(
    cube: Any,
    *,
    subrate: float = 0.2,
    design: str = "uniform",
    seed: int = 0,
    n_partitions: int | None = None,
    prior: PriorLike = None,
    weights: Any = None,
    set_aside: bool = True,
    jobs: int | None = None,
) -> Measurements:
    """Keep K = round(subrate × bands) random projections of each pixel's spectrum.

    Nothing is quantised. Without a prior, the matrices depend only on the options and the number
    of bands.

    Parameters
    ----------
    cube : array, path or Cube
        (rows, cols, bands), or (samples, bands).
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
    prior : Prior, path or "self", optional
        Most measurements then follow the principal axes of other scenes, or of this cube.
    weights : (bands,) array or "equal", optional
        What each band is multiplied by first. "equal" gives all bands the same spread.
    set_aside : bool
        Whether no-data, fill, gross outliers, constant bands and bands flagged bad travel beside
        the measurements, and come back exactly. With False the values are all that is kept, as
        a fair comparison of decoders needs, and an invalid sample is an error.
    jobs : int, optional
        The number of threads; by default one for each core.

    Returns
    -------
    Measurements
        With `values` of shape (rows, cols, K) or (samples, K).

    Examples
    --------
    >>> import cppca
    >>> cube = cppca.synthetic_scene(30, 40, 50)
    >>> measurements = cppca.project(cube, subrate=0.2, design="smooth")
    >>> measurements.values.shape
    (30, 40, 10)
    >>> cppca.reconstruct(measurements).shape
    (30, 40, 50)
    """
    source = open_cube(cube)
    layout, self_prior = layout_of(source), is_self(prior)
    with start_workers(jobs) as workers:
        thorough = self_prior or isinstance(weights, str)
        sample = PixelSample.of_cube(source, SAMPLE_PIXELS if thorough else _GLIMPSE_PIXELS)
        weights = sample.weights(weights)
        covariance = (
            sample.moments.scaled(weights).covariance
            if self_prior
            else prior_covariance(prior, layout.n_bands, source.metadata.nanometres(), weights)
        )
        sensor = sensor_for(
            layout.n_bands,
            subrate,
            covariance,
            self_prior=self_prior,
            design=design,
            n_partitions=n_partitions,
            seed=seed,
            weights=weights,
        )
        validity, typical = source.validity, sample.bands.mean
        matrices = _matrices(sensor, sample)
        values = np.empty((layout.n_rows, layout.n_columns, sensor.n_measurements), matrices.dtype)
        assignment = sensor.assignment(0, layout.n_rows, layout.n_columns)

        def measure(rows: range) -> SetAside:
            block = source.read_rows(rows.start, rows.stop)
            marked = validity.invalid_mask(rows.start, block)
            if set_aside:
                spectra, aside = screen(block, marked, validity.bad_bands, typical)
            else:
                spectra, aside = _all_valid(block, marked), SetAside()
            partitions = assignment[rows.start : rows.stop].ravel()
            partitions[np.flatnonzero(aside.labels)] = UNSENSED
            out = values[rows.start : rows.stop].reshape(-1, sensor.n_measurements)
            multiply(spectra, partitions, matrices, None, out)
            return aside

        asides = list(workers.map(measure, layout.strips()))
    return Measurements._assemble(values, assignment, sensor, layout, asides)


def _matrices(sensor: Sensor, sample: PixelSample) -> Array:
    """The sensor's, in single precision if that is enough."""
    matrices, dtype = sensor.matrices, sample.spectra.dtype
    narrow = np.can_cast(dtype, np.float32) and sensor.n_measurements < sensor.n_bands
    if not sensor.orthonormal and dtype.kind != "f":  # Sums of integers must be exact.
        narrow &= np.abs(matrices).sum(axis=1).max() * 256.0**dtype.itemsize <= 2**24
    spread = float(np.sqrt(sample.bands.covariance.mean()))
    precision = precision_for(sample.peak, spread / 100) if narrow else np.float64
    return np.ascontiguousarray(matrices, precision)


def _all_valid(block: Array, marked: Array | None) -> Array:
    if marked is not None:
        raise InputError(
            "The cube has invalid samples, which set_aside=False cannot project; "
            "crop them away, or leave that option out."
        )
    return block.reshape(-1, block.shape[2])
