"""The principal components of a cube, from its measurements alone."""

from dataclasses import dataclass

from cppca.arrays import Array
from cppca.checks import whole_number
from cppca.decoding.analysis import principal_axes
from cppca.decoding.fitting import DecoderOptions, FittedDecoder
from cppca.decoding.renderers import Scores
from cppca.decoding.sources import Decodable, float_type, open_source, strips_of
from cppca.parallel import start_workers
from cppca.recovery.classic import heuristic_components

# Enough for nearly all the variance of most scenes, and cheap to hold.
_USUAL_COUNT = 10


@dataclass(frozen=True, eq=False)
class PrincipalComponents:
    """What `principal_components` found: `mean + scores @ axes` approximates the cube.

    Attributes
    ----------
    axes : array of shape (components, bands)
        Orthonormal rows, strongest first. They are 0 in constant bands and bands flagged bad.
    variances : array of shape (components,)
    mean : array of shape (bands,)
        Of the valid pixels; 0 in a band that has none.
    scores : array of shape (rows, cols, components), or (samples, components)
        NaN for no-data and fill.

    Examples
    --------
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

    Parameters
    ----------
    measurements : Measurements, bytes or path
        The result of `project`, or a stream.
    n_components : int, optional
        10 by default, or for "classic" the paper's heuristic L.
    method : {"wiener", "classic", "adaptive"}
        The decoder whose model gives the axes; "adaptive" shares that of "wiener".
    jobs : int, optional
        The number of threads; one for each core by default.

    Returns
    -------
    PrincipalComponents

    Examples
    --------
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
    if options.decoder.takes_components:
        if n_components is None:
            count = heuristic_components(sensor.n_measurements, sensor.n_bands)
        options = DecoderOptions(method, count)
    decoder = FittedDecoder(source, options)
    count = whole_number("n_components", count, 1, sensor.n_bands)
    with start_workers(jobs) as workers:
        axes, variances, mean = principal_axes(decoder, count, workers)
        scores = Scores(decoder, axes, mean, float_type(opened)).image(workers)
    return PrincipalComponents(axes, variances, mean, scores)
