"""Learn a prior from any mix of streams, measurements and cubes."""

import operator
from functools import reduce
from typing import Any

import numpy as np

from cppca.decoding.analysis import moments_of
from cppca.decoding.cubes import DecodedCube, open_cube
from cppca.encoding.sample import SAMPLE_PIXELS, Sample
from cppca.errors import InputError
from cppca.parallel import Progress, Workers, start_workers
from cppca.sensing.moments import Moments
from cppca.sensing.prior import Prior, check_bands


def learn_prior(*sources: Any, jobs: int | None = None, progress: Progress | None = None) -> Prior:
    """The principal axes of some scenes, for `prior=` when sensing others like them.

    Each source is a stream, `Measurements` or a cube, in memory or as a path. They may also
    come as one list. Every pixel counts alike.
    """
    if len(sources) == 1 and isinstance(sources[0], list | tuple):
        sources = tuple(sources[0])
    if not sources:
        raise InputError("There is nothing to learn from; give at least one stream or cube.")
    parts: list[Moments] = []
    known: tuple[float, ...] | None = None
    with start_workers(jobs, None, progress) as workers:
        for number, source in enumerate(sources, start=1):
            moments, wavelengths = _study(source, workers)
            if parts:
                counts = len(moments.mean), len(parts[0].mean)
                check_bands((f"Source {number}", "the earlier ones"), counts, (wavelengths, known))
            parts.append(moments)
            known = known or wavelengths
    pooled = reduce(operator.add, parts)
    if pooled.count < 2 or not np.trace(pooled.scatter) > 0:
        raise InputError("The sources hold no valid pixels that differ; give real scenes.")
    return Prior.from_covariance(pooled.covariance, pooled.count, known)


def _study(source: Any, workers: Workers) -> tuple[Moments, tuple[float, ...] | None]:
    cube = open_cube(source)
    if isinstance(cube, DecodedCube):
        return moments_of(cube.fitted, workers), cube.metadata.nanometres()
    sample = Sample.of_cube(cube, 2 * SAMPLE_PIXELS, workers.map)
    moments = sample.moments
    if not sample.whole:
        count = cube.shape[0] * cube.shape[1]
        moments = Moments(count, moments.mean, moments.covariance * count)
    return moments, cube.metadata.nanometres()
