"""What a fit to a scene gives: a model, a prior and principal components."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.checks import whole_number
from cppca.decoding import analysis
from cppca.decoding.fitting import DecoderOptions, FittedDecoder
from cppca.decoding.models import SceneModel
from cppca.decoding.renderers import Scores
from cppca.decoding.sources import Decodable, float_type, open_source, strips_of
from cppca.errors import InputError
from cppca.inputs.open import open_input
from cppca.parallel import Progress, start_workers
from cppca.recovery.classic import heuristic_components
from cppca.sensing.moments import NOTHING
from cppca.sensing.prior import Prior, check_bands

# Enough for nearly all the variance of most scenes, and cheap to hold.
_USUAL_COUNT = 10


def fit(source: Any, *, jobs: int | None = None, progress: Progress | None = None) -> SceneModel:
    """The mean and covariance of a scene's valid spectra, to keep.

    Give the result to `reconstruct` as `model=`, and a few new spectra of such a scene, even one,
    decode as well as the whole of it. They may come from any sensor with the same bands.

    Args:
        source (Measurements, bytes, path, Cube or array): Measurements, a stream, or a cube of
            shape (rows, cols, bands) or (samples, bands).
        jobs, progress: As for `encode`.

    Returns:
        SceneModel: In the cube's units, whatever the sensor's weights. A band flagged bad has its
        own mean and variance, and no covariance with the others.

    Examples:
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
        sensed, mean, unmeasured = analysis.band_moments(decoder, workers)
    if not sensed.count:
        raise InputError("The source holds no valid pixels, so there is nothing to fit.")
    return SceneModel(mean, sensed.covariance + np.diag(unmeasured), sensed.count)


def learn_prior(*sources: Any, jobs: int | None = None, progress: Progress | None = None) -> Prior:
    """The principal axes of some scenes, for `prior=` when sensing others, and `save_prior`.

    Args:
        *sources (Measurements, bytes, path, Cube or array): Measurements, streams or cubes with the
            same bands; or one list of them. Every valid pixel counts alike.
        jobs, progress: As for `encode`.

    Examples:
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
            pooled += analysis.band_moments(FittedDecoder(opened.as_strips()), workers)[0]
            known = known or wavelengths
        if pooled.count < 2 or not np.trace(pooled.scatter) > 0:
            raise InputError("The sources hold no valid pixels that differ; give real scenes.")
        return Prior.from_covariance(pooled.covariance, pooled.count, known)


@dataclass(frozen=True, eq=False)
class PrincipalComponents:
    """What `principal_components` found: `mean + scores @ axes` approximates the cube.

    Attributes:
        axes (array of shape (components, bands)): Orthonormal rows, strongest first. They are 0 in
            constant bands and bands flagged bad.
        variances (array of shape (components,))
        mean (array of shape (bands,)): Of the valid pixels; 0 in a band that has none.
        scores (array of shape (rows, cols, components), or (samples, components)): NaN for no-data
            and fill.

    Examples:
        >>> import cppca
        >>> measurements = cppca.project(cppca.synthetic_scene(40, 40, 20), subrate=0.4)
        >>> found = cppca.principal_components(measurements, n_components=3)
        >>> (found.mean + found.scores @ found.axes).shape
        (40, 40, 20)
    """

    axes: Array
    variances: Array
    mean: Array
    scores: Array


def principal_components(
    measurements: Decodable,
    *,
    n_components: int | None = None,
    method: str = "wiener",
    jobs: int | None = None,
) -> PrincipalComponents:
    """The leading axes, their variances and each pixel's scores, without building the cube.

    Args:
        measurements (Measurements, bytes or path): The result of `project`, or a stream.
        n_components: 10 by default, or for "classic" the paper's heuristic L.
        method ({"wiener", "classic", "adaptive"}): The decoder whose model gives the axes;
            "adaptive" shares that of "wiener".
        jobs: The number of threads; one for each core by default.

    Examples:
        >>> import cppca
        >>> measurements = cppca.project(cppca.synthetic_scene(40, 40, 20), subrate=0.4)
        >>> found = cppca.principal_components(measurements, n_components=3)
        >>> found.axes.shape, found.scores.shape
        ((3, 20), (40, 40, 3))
    """
    opened, options = open_source(measurements), DecoderOptions(method)
    source = strips_of(opened)
    sensor = source.sensor
    count = min(_USUAL_COUNT, sensor.n_bands) if n_components is None else n_components
    if options.decoder.single_model:
        if n_components is None:
            count = heuristic_components(sensor.n_measurements, sensor.n_bands)
        options = DecoderOptions(method, count)
    decoder = FittedDecoder(source, options)
    count = whole_number("n_components", count, 1, sensor.n_bands)
    with start_workers(jobs) as workers:
        axes, variances, mean = analysis.principal_axes(decoder, count, workers)
        scores = Scores(decoder, axes, mean, float_type(opened)).image(workers)
    return PrincipalComponents(axes, variances, mean, scores)
