"""What the measurements say without the cube: its principal components and its error."""

import math
import operator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.decoding.delivery import Window, to_array
from cppca.decoding.fitting import FittedDecoder, Segment, Source
from cppca.decoding.inputs import Decodable, float_type, open_source
from cppca.decoding.renderers import Errors, Renderer, Scores
from cppca.options import whole_number
from cppca.parallel import Workers, start_workers
from cppca.recovery.classic import heuristic_components
from cppca.recovery.estimate import rounded_error
from cppca.sensing.moments import Moments, eigenpairs
from cppca.stream.reader import StreamReader

#: The estimate for an exact result: the precision of a double, in dB.
EXACT_SNR = 313.0
# Another machine's decoder may round a few samples the other way, which moves an SNR this far.
_RECORDED = 0.01


@dataclass(frozen=True, eq=False)
class PrincipalComponents:
    """`mean + scores @ axes` approximates the cube."""

    #: (components, bands), orthonormal, strongest first.
    axes: Array
    #: (components,)
    variances: Array
    #: (bands,)
    mean: Array
    #: (rows, cols, components) or (samples, components); NaN for no-data and fill.
    scores: Array


class SnrEstimate(NamedTuple):
    """An SNR in dB, with an interval that should hold the truth."""

    snr: float
    low: float
    high: float


def principal_components(
    measurements: Decodable,
    *,
    n_components: int | None = None,
    method: str = "wiener",
    jobs: int | None = None,
) -> PrincipalComponents:
    """The leading axes, their variances and each pixel's scores, without building the cube.

    `n_components` is 10 by default, or for "classic" the paper's heuristic L.
    """
    source = open_source(measurements)
    sensor, fitted = source.sensor, FittedDecoder(source, method)
    count = min(10, sensor.n_bands) if n_components is None else n_components
    if fitted.decoder.takes_components:
        if n_components is None:
            count = heuristic_components(sensor.n_measurements, sensor.n_bands)
        fitted = FittedDecoder(source, method, count)
    count = whole_number("n_components", count, 1, sensor.n_bands)
    with start_workers(jobs) as workers:
        axes, variances, mean = axes_of(fitted, count, workers)
        scores = _image(fitted, Scores(fitted.strips, axes, mean, float_type(source)), workers)
    return PrincipalComponents(axes, variances, mean, scores)


def estimate_snr(measurements: Decodable, *, jobs: int | None = None) -> float:
    """The SNR of the `wiener` reconstruction in dB, estimated without the original.

    An exact reconstruction gets 313 dB, the precision of a double.
    """
    return estimate_snr_interval(measurements, jobs=jobs).snr


def estimate_snr_interval(measurements: Decodable, *, jobs: int | None = None) -> SnrEstimate:
    """`estimate_snr` with an interval, which odd pixels or a tiny K make wide."""
    source = open_source(measurements)
    if measured := measured_snr(source):
        return measured
    fitted = FittedDecoder(source)
    tally = Tally(fitted)
    with start_workers(jobs) as workers:
        for _ in fitted.segments(workers):
            pass
    estimate = tally.estimate()
    assert estimate
    return estimate


def estimate_error_map(measurements: Decodable, *, jobs: int | None = None) -> Array:
    """Each pixel's estimated root-mean-square error under `wiener`; NaN for no-data and fill."""
    fitted = FittedDecoder(open_source(measurements))
    Tally(fitted)
    with start_workers(jobs) as workers:
        return _image(fitted, Errors(fitted.strips), workers)[..., 0]


def measured_snr(source: Source) -> SnrEstimate | None:
    """The SNR that the encoder measured, if the source records it."""
    if (measured := getattr(source, "measured", None)) is None:
        return None
    return SnrEstimate(*(min(measured.snr + side * _RECORDED, EXACT_SNR) for side in (0, -1, 1)))


def moments_of(fitted: FittedDecoder, workers: Workers) -> Moments:
    """Of all the spectra, as the models of the segments have them."""
    parts = (
        Moments(segment.n_pixels, segment.model.mean, segment.n_pixels * segment.model.spread())
        for segment in fitted.segments(workers)
    )
    weights = fitted.source.sensor.weights
    return reduce(operator.add, parts).scaled(None if weights is None else 1 / weights)


def axes_of(fitted: FittedDecoder, count: int, workers: Workers) -> tuple[Array, Array, Array]:
    """The leading axes, their variances, and the mean."""
    moments = moments_of(fitted, workers)
    variances, axes = eigenpairs(moments.covariance)
    return axes[:count], variances[:count], moments.mean


class Tally:
    """Has a fitted estimate the error of each segment that it fits, and adds them up."""

    def __init__(self, fitted: FittedDecoder) -> None:
        self._source = fitted.source
        self._seen: set[range] = set()
        self._means = Moments(0, np.zeros(0), np.zeros(0))
        self._sums = np.zeros(5)
        self._varying = np.zeros(self._source.layout.n_bands, bool)
        fitted.on_estimate = self._add

    def estimate(self) -> SnrEstimate | None:
        if not self._seen:
            return None
        within, n_samples, *errors = self._sums.tolist()
        signal = within + float(self._means.scatter[self._varying].sum())
        if isinstance(self._source, StreamReader) and self._source.layout.dtype.kind != "f":
            errors = [n_samples * rounded_error(error / max(1, n_samples)) for error in errors]
            errors = [error if error > 0.01 else 0 for error in errors]
        ratios = (signal / error if signal and error else math.inf for error in errors)
        return SnrEstimate(*(min(10 * math.log10(ratio), EXACT_SNR) for ratio in ratios))

    def _add(self, segment: Segment) -> None:
        if (estimate := segment.estimate) and segment.strips not in self._seen:
            self._seen.add(segment.strips)
            mean = self._source.sensor.unweighted(segment.model.mean)
            self._means += Moments(segment.n_pixels, mean, np.zeros(len(mean))) + segment.fill
            self._varying |= segment.varying
            n_samples = segment.n_pixels * segment.varying.sum()
            self._sums += (estimate.signal, n_samples, estimate.error, estimate.high, estimate.low)


def _image(fitted: FittedDecoder, renderer: Renderer, workers: Workers) -> Array:
    layout = fitted.source.layout
    window = Window.of((layout.n_rows, layout.n_columns, renderer.n_outputs))
    image = to_array(fitted, renderer, window, workers)
    return image[:, 0] if layout.flat else image
