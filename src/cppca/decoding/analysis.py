"""What the measurements say without the cube: its principal components and its error."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.checks import whole_number
from cppca.decoding.delivery import Window, to_array
from cppca.decoding.fitting import FittedDecoder
from cppca.decoding.renderers import Errors, Renderer, Scores
from cppca.decoding.sections import validity_of
from cppca.decoding.sources import Decodable, float_type, open_source
from cppca.decoding.tally import EXACT_SNR as EXACT_SNR
from cppca.decoding.tally import SnrEstimate as SnrEstimate
from cppca.decoding.tally import SnrTotal as SnrTotal
from cppca.decoding.tally import measured_snr as measured_snr
from cppca.parallel import Workers, start_workers
from cppca.recovery.classic import heuristic_components
from cppca.sensing.measurements import Measurements
from cppca.sensing.moments import NOTHING, Moments, eigenpairs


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
    source = open_source(measurements)
    sensor, fitted = source.sensor, FittedDecoder(source, method)
    count = min(10, sensor.n_bands) if n_components is None else n_components
    if fitted.method.takes_components:
        if n_components is None:
            count = heuristic_components(sensor.n_measurements, sensor.n_bands)
        fitted = FittedDecoder(source, method, count)
    count = whole_number("n_components", count, 1, sensor.n_bands)
    with start_workers(jobs) as workers:
        axes, variances, mean = axes_of(fitted, count, workers)
        scores = _image(fitted, Scores(fitted.strips, axes, mean, float_type(source)), workers)
    return PrincipalComponents(axes, variances, mean, scores)


def estimate_snr(measurements: Decodable, *, jobs: int | None = None) -> float:
    """The SNR of the `wiener` reconstruction, without the original.

    Parameters
    ----------
    measurements : Measurements, bytes or path
        The result of `project`, or a stream.
    jobs : int, optional
        The number of threads; one for each core by default.

    Returns
    -------
    float
        In dB: the middle of `estimate_snr_interval`, which says how it is found and when it
        cannot be. An exact reconstruction gets 313 dB, the precision of a double.

    Examples
    --------
    >>> import cppca
    >>> cube = cppca.synthetic_scene(60, 60, 30)
    >>> measurements = cppca.project(cube, subrate=0.4)
    >>> truth = cppca.compare(cube, cppca.reconstruct(measurements)).snr
    >>> abs(cppca.estimate_snr(measurements) - truth) < 1
    True
    """
    return estimate_snr_interval(measurements, jobs=jobs).snr


def estimate_snr_interval(measurements: Decodable, *, jobs: int | None = None) -> SnrEstimate:
    """The SNR of the `wiener` reconstruction, with an interval that should hold the truth.

    An intact stream records the SNR that its encoder measured. Otherwise each measurement is
    predicted from its pixel's others. Odd pixels, noise or very few measurements widen the
    interval.

    Parameters
    ----------
    measurements : Measurements, bytes or path
        The result of `project`, or a stream.
    jobs : int, optional
        The number of threads; one for each core by default.

    Returns
    -------
    SnrEstimate
        `snr`, `low` and `high`, in dB.

    Raises
    ------
    InputError
        If the matrices leave the error unknown: they miss some spectral directions, or take one
        measurement a pixel. Such measurements still decode.

    Examples
    --------
    >>> import cppca
    >>> cube = cppca.synthetic_scene(60, 60, 30)
    >>> measurements = cppca.project(cube, subrate=0.4)
    >>> estimate = cppca.estimate_snr_interval(measurements)
    >>> estimate.low < cppca.compare(cube, cppca.reconstruct(measurements)).snr < estimate.high
    True
    """
    source = open_source(measurements)
    if measured := measured_snr(source):
        return measured
    fitted = FittedDecoder(source)
    tally = SnrTotal(fitted, strict=True)
    with start_workers(jobs) as workers:
        for _ in fitted.segments(workers):
            pass
    estimate = tally.estimate()
    assert estimate
    return estimate


def estimate_error_map(measurements: Decodable, *, jobs: int | None = None) -> Array:
    """Each pixel's root-mean-square error under `wiener`, estimated without the original.

    Parameters
    ----------
    measurements : Measurements, bytes or path
        The result of `project`, or a stream. It is refused if `estimate_snr_interval` would be.
    jobs : int, optional
        The number of threads; one for each core by default.

    Returns
    -------
    float32 array of shape (rows, cols), or (samples,)
        In the cube's units; NaN for no-data and fill.

    Examples
    --------
    >>> import cppca
    >>> measurements = cppca.project(cppca.synthetic_scene(40, 40, 20), subrate=0.4)
    >>> cppca.estimate_error_map(measurements).shape
    (40, 40)
    """
    fitted = FittedDecoder(open_source(measurements))
    SnrTotal(fitted)
    with start_workers(jobs) as workers:
        return _image(fitted, Errors(fitted.strips), workers)[..., 0]


def moments_of(fitted: FittedDecoder, workers: Workers) -> Moments:
    """Of the spectra as they were sensed, where only bands that were measured vary."""
    return band_moments(fitted, workers)[0]


def band_moments(fitted: FittedDecoder, workers: Workers) -> tuple[Moments, Array, Array]:
    """`moments_of`; and the true mean and unmeasured variance of each band, flagged ones too."""
    source, total = fitted.source, NOTHING
    varying, beside = np.zeros(source.layout.n_bands, bool), np.zeros((3, source.layout.n_bands))
    for segment in fitted.segments(workers):
        count, model = segment.n_pixels, segment.model
        total += Moments(count, model.mean, count * model.spread())
        varying |= segment.varying
        beside += segment.beside
    weights = source.sensor.weights
    total = total.scaled(None if weights is None else 1 / weights)
    means, squares = beside[1:] / np.maximum(beside[0], 1)
    empty = means == validity_of(source).nodata
    means, variances = np.where(empty, 0, [means, np.maximum(squares - means**2, 0)])
    sensed = Moments(total.count, total.mean, total.scatter * np.outer(varying, varying))
    return sensed, np.where(varying, total.mean, means), np.where(varying, 0, variances)


def axes_of(fitted: FittedDecoder, count: int, workers: Workers) -> tuple[Array, Array, Array]:
    """The leading axes, their variances, and the mean."""
    sensed, mean, _ = band_moments(fitted, workers)
    variances, axes = eigenpairs(sensed.covariance, count)
    return axes, variances, mean


def _image(fitted: FittedDecoder, renderer: Renderer, workers: Workers) -> Array:
    layout = fitted.source.layout
    window = Window.of((layout.n_rows, layout.n_columns, renderer.n_outputs))
    image = to_array(fitted, renderer, window, workers)
    return image[:, 0] if layout.flat else image


def estimate_scene(measurements: Measurements, workers: Workers) -> tuple[Moments, float]:
    """The moments of the weighted spectra, and the squared error that `wiener` leaves in all."""
    fitted, total, error = FittedDecoder(measurements), NOTHING, 0.0
    SnrTotal(fitted)
    for segment in fitted.segments(workers):
        assert segment.estimate
        count, model = max(1, segment.n_pixels), segment.model
        total += Moments(count, model.mean, count * model.spread())
        error += segment.estimate.error
    return total, error
