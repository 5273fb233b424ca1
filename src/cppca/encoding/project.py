"""A whole cube through the sensor side, without quantisation."""

from typing import Any

import numpy as np

from cppca.arrays import Array, precision_for
from cppca.encoding.sample import PixelSample
from cppca.encoding.sensors import PriorLike, SensorOptions
from cppca.errors import InputError
from cppca.inputs.open import open_input
from cppca.parallel import start_workers
from cppca.screening.aside import SetAside, screen
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import measure_strip

# Enough to judge a cube's level and spread.
_FEW_PIXELS = 512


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

    Nothing is quantised. Without a prior, the matrices depend only on the options and band count.

    Args:
        cube (array, path or Cube): (rows, cols, bands), or (samples, bands).
        subrate: K / bands, above 0 and at most 1.
        design ({"uniform", "smooth", "sums"}): How the random directions are drawn. "uniform" is
            the paper's. "smooth" sees about 1 dB more of real spectra. "sums" needs no multiplier:
            its matrices hold 0 and ±1, so the values of an integer cube are exact sums. It takes
            neither a prior nor weights.
        seed: From 0 to 2⁶⁴ − 1. It gives the same matrices on every machine.
        n_partitions: How many matrices are dealt to the pixels. The default suits the subrate.
        prior (Prior, path or "self", optional): Most measurements then follow the principal axes of
            other scenes, or of this cube.
        weights ((bands,) array or "equal", optional): What each band is multiplied by first.
            "equal" gives all bands the same spread.
        set_aside: Whether no-data, fill, gross outliers, constant bands and bands flagged bad
            travel beside the measurements, and come back exactly. With False the values are all
            that is kept, as a fair comparison of decoders needs, and an invalid sample is an error.
        jobs: The number of threads; by default one for each core.

    Returns:
        Measurements: With `values` of shape (rows, cols, K) or (samples, K).

    Examples:
        >>> import cppca
        >>> cube = cppca.synthetic_scene(30, 40, 50)
        >>> measurements = cppca.project(cube, subrate=0.2, design="smooth")
        >>> measurements.values.shape
        (30, 40, 10)
        >>> cppca.reconstruct(measurements).shape
        (30, 40, 50)
    """
    source = open_input(cube).as_cube()
    layout, validity = Layout.of(source), source.validity
    options = SensorOptions(subrate, design, seed, n_partitions, prior, weights)
    with start_workers(jobs) as workers:
        options = options.checked(layout.n_bands, source.metadata.nanometres())
        if options.self_prior or options.equal_weights:
            sample = PixelSample.of_cube(source, workers.map)
        else:
            sample = PixelSample.of_cube(source, n_pixels=_FEW_PIXELS)
        sensor, bands = options.build(layout.n_bands, sample), sample.moments(diagonal=True)
        matrices = _matrices(sensor, sample, float(np.sqrt(bands.covariance.mean())))
        values = np.empty((layout.n_rows, layout.n_columns, sensor.n_measurements), matrices.dtype)
        assignment = sensor.assignment(0, layout.n_rows, layout.n_columns)
        projection = sensor.projection

        def measure(rows: range) -> SetAside:
            block, own = source.read_rows(rows.start, rows.stop), slice(rows.start, rows.stop)
            invalid = validity.invalid_mask(rows.start, block)
            if set_aside:
                spectra, aside = screen(block, invalid, validity.bad_bands, bands.mean)
            elif invalid is None:
                spectra, aside = block.reshape(-1, layout.n_bands), SetAside()
            else:
                raise InputError(
                    "The cube has invalid samples, which set_aside=False cannot project; "
                    "crop them away, or leave that option out."
                )
            out = values[own].reshape(-1, sensor.n_measurements)
            measure_strip(rows.start, spectra, aside, assignment[own], projection, matrices, out)
            return aside

        asides = list(workers.map(measure, layout.strips()))
    return Measurements._assemble(values, assignment, sensor, layout, asides)


def _matrices(sensor: Sensor, sample: PixelSample, spread: float) -> Array:
    """The sensor's, in single precision if that resolves a hundredth of the bands' spread."""
    matrices, dtype = sensor.matrices, sample.spectra.dtype
    narrow = np.can_cast(dtype, np.float32) and sensor.n_measurements < sensor.n_bands
    if not sensor.orthonormal and dtype.kind != "f":  # Sums of integers must be exact.
        narrow &= np.abs(matrices).sum(axis=1).max() * 256.0**dtype.itemsize <= 2**24
    precision = precision_for(sample.peak, spread / 100) if narrow else np.float64
    return np.ascontiguousarray(matrices, precision)
