"""Learn a model or a prior from streams, measurements or cubes."""

from typing import Any

import numpy as np

from cppca.decoding.analysis import band_moments
from cppca.decoding.fitting import FittedDecoder
from cppca.decoding.models import SceneModel
from cppca.errors import InputError
from cppca.inputs.open import open_input
from cppca.parallel import Progress, start_workers
from cppca.sensing.moments import NOTHING
from cppca.sensing.prior import Prior, check_bands


def fit(source: Any, *, jobs: int | None = None, progress: Progress | None = None) -> SceneModel:
    """The mean and covariance of a scene's valid spectra, to keep.

    Give the result to `reconstruct` as `model=`, and a few new spectra of such a scene, even one,
    decode as well as the whole of it. They may come from any sensor with the same bands.

    Parameters
    ----------
    source : Measurements, bytes, path, Cube or array
        Measurements, a stream, or a cube of shape (rows, cols, bands) or (samples, bands).
    jobs : int, optional
        The number of threads; one for each core by default.
    progress : callable, optional
        Called with what is being done, how much of it is done, and how much there is.

    Returns
    -------
    SceneModel
        In the cube's units, whatever the sensor's weights. A band flagged bad has its own mean
        and variance, and no covariance with the others.

    Examples
    --------
    >>> import cppca
    >>> cube = cppca.synthetic_scene(60, 60, 30)[:]
    >>> model = cppca.fit(cppca.project(cube[:50], subrate=0.3))
    >>> model.mean.shape, model.covariance.shape
    ((30,), (30, 30))
    >>> few = cppca.project(cube[55, :8], subrate=0.3)
    >>> cppca.reconstruct(few, model=model).shape
    (8, 30)
    """
    with start_workers(jobs, None, progress) as workers:
        decoder = FittedDecoder(open_input(source, verify=True).as_strips())
        sensed, mean, unmeasured = band_moments(decoder, workers)
    if not sensed.count:
        raise InputError("The source holds no valid pixels, so there is nothing to fit.")
    return SceneModel(mean, sensed.covariance + np.diag(unmeasured), sensed.count)


def learn_prior(*sources: Any, jobs: int | None = None, progress: Progress | None = None) -> Prior:
    """The principal axes of some scenes, for `prior=` when sensing others like them.

    Parameters
    ----------
    *sources : Measurements, bytes, path, Cube or array
        Measurements, streams or cubes with the same bands; or one list of them. Every valid
        pixel counts alike.
    jobs : int, optional
        The number of threads; one for each core by default.
    progress : callable, optional
        Called with what is being done, how much of it is done, and how much there is.

    Returns
    -------
    Prior
        `save_prior` writes it to a file.

    Examples
    --------
    >>> import cppca
    >>> prior = cppca.learn_prior(cppca.synthetic_scene(40, 40, 30))
    >>> prior
    <Prior of 30 bands, learned from 1,600 pixels>
    >>> cppca.project(cppca.synthetic_scene(20, 20, 30, seed=1), prior=prior).n_bands
    30
    """
    if len(sources) == 1 and isinstance(sources[0], list | tuple):
        sources = tuple(sources[0])
    if not sources:
        raise InputError("There is nothing to learn from; give at least one stream or cube.")
    pooled, n_bands = NOTHING, 0
    known: tuple[float, ...] | None = None
    with start_workers(jobs, None, progress) as workers:
        for number, given in enumerate(sources, start=1):
            opened = open_input(given, verify=True)
            cube = opened.as_cube()
            wavelengths, n_bands = cube.metadata.nanometres(), n_bands or cube.shape[2]
            names = f"Source {number}", "the earlier ones"
            check_bands(names, (cube.shape[2], n_bands), (wavelengths, known))
            pooled += band_moments(FittedDecoder(opened.as_strips()), workers)[0]
            known = known or wavelengths
        if pooled.count < 2 or not np.trace(pooled.scatter) > 0:
            raise InputError("The sources hold no valid pixels that differ; give real scenes.")
        return Prior.from_covariance(pooled.covariance, pooled.count, known)
