"""A whole cube through the sensor side, without quantisation."""

from dataclasses import replace
from typing import Any

import numpy as np

from cppca.decoding.cubes import open_cube
from cppca.encoding.acquisition import Acquisition, precision_for
from cppca.encoding.sample import SAMPLE_PIXELS, Sample, Screen, layout_of
from cppca.encoding.sensors import PriorLike, is_self, prior_covariance, sensor_for
from cppca.parallel import start_workers
from cppca.sensing.measurements import Measurements
from cppca.sensing.screening import SetAside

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
    jobs: int | None = None,
) -> Measurements:
    """Keep K = round(subrate × bands) random projections of each pixel's spectrum.

    `cube` is a (rows, cols, bands) or (samples, bands) array of any kind, a path or a `Cube`.
    The matrices depend only on the options and the number of bands. No-data, fill and bands
    flagged bad are set aside, and come back exactly.
    """
    source = open_cube(cube)
    layout, self_prior = layout_of(source), is_self(prior)
    with start_workers(jobs) as workers:
        thorough = self_prior or isinstance(weights, str)
        sample = Sample.of_cube(source, SAMPLE_PIXELS if thorough else _GLIMPSE_PIXELS)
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
        rules = Screen.of(source.metadata)
        applied = sensor.projection
        if not sensor.orthonormal:
            applied = replace(applied, matrices=sensor.matrices)
        acquisition = Acquisition(sensor, applied, rules, sample.bands.mean)

        narrow = np.can_cast(layout.dtype, np.float32) and sensor.n_measurements < layout.n_bands
        spread = float(np.sqrt(sample.bands.covariance.mean()))
        precision = precision_for(sample.peak, spread / 100) if narrow else np.float64
        values = np.empty((layout.n_rows, layout.n_columns, sensor.n_measurements), precision)
        assignment = np.empty(values.shape[:2], np.int16)

        def measure(rows: range) -> SetAside:
            out = values[rows.start : rows.stop].reshape(-1, sensor.n_measurements)
            block = source.read_rows(rows.start, rows.stop)
            strip = acquisition.measure(rows.start, block, precision, out)
            assignment[rows.start : rows.stop] = strip.assignment
            return strip.aside

        asides = list(workers.map(measure, layout.strips()))
    return Measurements._assemble(values, assignment, sensor, layout, asides)
