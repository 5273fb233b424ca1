"""How wrong the `wiener` reconstruction is, without the original."""

from cppca.arrays import Array
from cppca.decoding.analysis import SnrEstimate, estimated_snr, recorded_snr
from cppca.decoding.fitting import DecoderOptions, FittedDecoder
from cppca.decoding.models import ModelLike
from cppca.decoding.renderers import Errors
from cppca.decoding.sources import Decodable, open_source, strips_of
from cppca.errors import InputError
from cppca.parallel import start_workers


def estimate_snr(
    measurements: Decodable, *, model: ModelLike | None = None, jobs: int | None = None
) -> float:
    """The SNR of the `wiener` reconstruction in dB, without the original.

    It is the middle of `estimate_snr_interval`. An exact result gets 313 dB, a double's precision.

    Args:
        measurements, model, jobs: As for `estimate_snr_interval`.

    Examples:
        >>> import cppca
        >>> cube = cppca.synthetic_scene(60, 60, 30)
        >>> measurements = cppca.project(cube, subrate=0.4)
        >>> truth = cppca.compare(cube, cppca.reconstruct(measurements)).snr
        >>> abs(cppca.estimate_snr(measurements) - truth) < 1
        True
    """
    return estimate_snr_interval(measurements, model=model, jobs=jobs).snr


def estimate_snr_interval(
    measurements: Decodable, *, model: ModelLike | None = None, jobs: int | None = None
) -> SnrEstimate:
    """The SNR of the `wiener` reconstruction in dB, with an interval that should hold the truth.

    An intact stream records the SNR that its encoder found. Otherwise each measurement is
    predicted from its pixel's others. Odd pixels, noise or very few measurements widen the
    interval.

    Args:
        measurements (Measurements, bytes or path): The result of `project`, or a stream.
        model (SceneModel or path, optional): As for `reconstruct`: the estimate is then of what
            that model gives.
        jobs: The number of threads; one for each core by default.

    Raises:
        InputError: If the matrices leave the error unknown: they miss some spectral directions, or
            take one measurement a pixel. Such measurements still decode. Also if a few pixels fit a
            `model` badly.

    Examples:
        >>> import cppca
        >>> cube = cppca.synthetic_scene(60, 60, 30)
        >>> measurements = cppca.project(cube, subrate=0.4)
        >>> estimate = cppca.estimate_snr_interval(measurements)
        >>> estimate.low < cppca.compare(cube, cppca.reconstruct(measurements)).snr < estimate.high
        True
    """
    source = open_source(measurements)
    if model is None and (recorded := recorded_snr(source)):
        return recorded
    decoder = FittedDecoder(strips_of(source), DecoderOptions(model=model), estimate=True)
    with start_workers(jobs) as workers:
        for segment in decoder.segments(workers):
            assert segment.estimate
            segment.estimate.check()
        estimate = estimated_snr(decoder, range(source.layout.n_rows), workers)
    if estimate is None:
        raise InputError(
            "The SNR cannot be estimated, since the model recovers too little of these few pixels "
            "to show how much they vary. Give more pixels, or see `estimate_error_map`."
        )
    return estimate


def estimate_error_map(
    measurements: Decodable, *, model: ModelLike | None = None, jobs: int | None = None
) -> Array:
    """Each pixel's root-mean-square error under `wiener`, estimated without the original.

    Args:
        measurements, model, jobs: As for `estimate_snr_interval`, whose refusals this shares.

    Returns:
        float32 (rows, cols) or (samples,): In the cube's units; NaN for no-data and fill.

    Examples:
        >>> import cppca
        >>> measurements = cppca.project(cppca.synthetic_scene(40, 40, 20), subrate=0.4)
        >>> cppca.estimate_error_map(measurements).shape
        (40, 40)
    """
    source = strips_of(open_source(measurements))
    decoder = FittedDecoder(source, DecoderOptions(model=model), estimate=True)
    with start_workers(jobs) as workers:
        return Errors(decoder).image(workers)[..., 0]
