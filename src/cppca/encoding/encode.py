"""A cube, or its measurements, to a stream: open, sample, design a setup, code the strips."""

import io
import math
import operator
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import IO, Any

import numpy as np

from cppca.cube.cube import Cube
from cppca.decoding.decode import DecodedCube
from cppca.encoding.exact.design import design_predictor
from cppca.encoding.exact.tile import ExactEncoder
from cppca.encoding.lossy.plan import ScenePlan
from cppca.encoding.lossy.waves import WaveCoder
from cppca.encoding.sample import PixelSample, sample_patches
from cppca.encoding.scoring import Comparer
from cppca.encoding.sensors import PriorLike, SensorOptions
from cppca.encoding.spool import Spool
from cppca.encoding.targets import Bound, LossyTarget, MaxError, Target, choose_target
from cppca.errors import InputError
from cppca.files import PathLike, atomic_output
from cppca.formats.arrays import DaskCube
from cppca.formats.registry import READERS
from cppca.inputs.open import open_input
from cppca.modes import Coding, Mode
from cppca.parallel import Progress, Workers, start_workers
from cppca.quality import EXACT, RecordedQuality, decibels, sum_good, summarise
from cppca.sensing.measurements import Measurements
from cppca.stream.v2.setup import ExactSetup, LossySetup

# Coded strips beyond this many bytes wait in a file.
_SPOOL_IN_MEMORY = 1 << 24
# A compressive stream is decoded at most this often, to bring its error to the target.
_MOST_DECODES = 8
# With a step of under this many gaps between a band's values, losing nothing may cost less.
_NEARLY_LOSSLESS = 3


@dataclass(frozen=True)
class Encoded:
    """What `encode_file` wrote. Sizes count every byte of the file, and ratios are in dB.

    Attributes
    ----------
    n_bytes, bits_per_sample, ratio
        The file's size; `ratio` is the size of the stored values over it.
    n_measurements, n_bands
        The numbers kept of each pixel, and the bands that it has.
    mode
        "lossless", "bounded", "transform" (along axes learned from the cube) or "compressive".
    guarantee
        What the decoded samples can be trusted to be, in a sentence.
    expected_snr
        What `compare` gives for the `wiener` decoder, measured over the whole cube; infinite if
        `exact`. For `Measurements` there is no original, so it is an estimate.
    ordinary_snr
        The same without fill, outliers and bands flagged bad. An `snr` target is for this.
    max_error, worst_band, worst_band_snr
        The largest error of a sample, and the band with the lowest SNR. None where unknown.
    exact
        Whether every sample comes back equal.
    left_out
        What the input's file holds that a stream cannot carry.

    Examples
    --------
    >>> import cppca
    >>> result = cppca.encode_file(cppca.synthetic_scene(24, 24, 20), "scene.cppca", max_error=3)
    >>> result.mode, result.exact, result.max_error
    ('bounded', False, 3.0)
    """

    n_bytes: int
    bits_per_sample: float
    ratio: float
    n_measurements: int
    n_bands: int
    mode: str
    guarantee: str
    expected_snr: float
    ordinary_snr: float
    max_error: float | None
    worst_band: int | None
    worst_band_snr: float | None
    exact: bool
    left_out: tuple[str, ...]


def encode(
    cube: Any,
    *,
    max_error: MaxError | None = None,
    bits_per_sample: float | None = None,
    snr: float | None = None,
    subrate: float | None = None,
    design: str | None = None,
    prior: PriorLike = None,
    weights: Any = None,
    seed: int = 0,
    n_partitions: int | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> bytes:
    """Compress a cube. With no target nothing is lost.

    Parameters
    ----------
    cube
        A (rows, cols, bands) or (samples, bands) array of any kind, a `Cube` or a path. Or
        `Measurements`, which with no target lose at most 0.25 dB.
    max_error
        No valid sample is off by more than this, in stored units: a number, one for each band, or
        "noise" for each band's own estimated noise. 0 is bit for bit. It takes no other target.
    bits_per_sample
        The whole stream is at most this large, and within 5% of it unless it is exact.
    snr
        The `wiener` decoder reaches this many dB, to within −0.5 and +1.5, unless it is exact.
        For a size or an SNR, the cube is coded along axes that are learned from it.
    subrate
        Keep only round(subrate × bands) random projections of each pixel. Alone, it loses at most
        0.25 dB to quantising them; it may also be given with a size or an SNR.
    design, seed, n_partitions
        The matrices at a subrate: "smooth" (the default), "uniform" or "sums"; their seed; and
        how many different ones there are.
    prior
        At a subrate, axes to measure along: a `Prior`, its path, or "self" for the cube's own.
    weights
        In a lossy stream, one number per band, or "equal" to keep weak bands as well as strong.
    jobs, scheduler
        The number of threads, and a Dask address or client to work on. Neither changes a byte.
    progress
        Called as `progress(task, done, total)` while the work goes on.

    Returns
    -------
    bytes
        The stream, which `decode` reads.

    Examples
    --------
    >>> import cppca, numpy as np
    >>> cube = np.asarray(cppca.synthetic_scene(32, 32, 40))
    >>> np.array_equal(cppca.decode(cppca.encode(cube)), cube)
    True
    >>> int(np.abs(cppca.decode(cppca.encode(cube, max_error=4)) - cube).max())
    4
    >>> len(cppca.encode(cube, bits_per_sample=0.5)) <= 0.5 * cube.size / 8
    True
    """
    options = SensorOptions(subrate, design, seed, n_partitions, prior, weights)
    source, stream = open_input(cube).as_uncoded(), io.BytesIO()
    target = _target(source, options, max_error, bits_per_sample, snr)
    with start_workers(jobs, _scheduler(source, scheduler), progress) as workers:
        _encode(source, target, options, workers, stream, io.BytesIO())
    return stream.getvalue()


def encode_file(
    cube: Any,
    path: PathLike,
    *,
    max_error: MaxError | None = None,
    bits_per_sample: float | None = None,
    snr: float | None = None,
    subrate: float | None = None,
    design: str | None = None,
    prior: PriorLike = None,
    weights: Any = None,
    seed: int = 0,
    n_partitions: int | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Encoded:
    """Like `encode`, but to a file and in constant memory.

    Parameters
    ----------
    cube, max_error, bits_per_sample, snr, subrate, design, prior, weights, seed, n_partitions
        As for `encode`.
    path
        The stream to write, such as "scene.cppca". It appears whole or not at all.
    overwrite
        Whether a file of that name may be replaced. An input never is.
    jobs, scheduler, progress
        As for `encode`.

    Returns
    -------
    Encoded
        The file's size and guarantee, and the errors that were measured.

    Examples
    --------
    >>> import cppca
    >>> result = cppca.encode_file(cppca.synthetic_scene(32, 32, 40), "scene.cppca", snr=30)
    >>> result.mode, round(result.expected_snr)
    ('transform', 30)
    """
    options = SensorOptions(subrate, design, seed, n_partitions, prior, weights)
    if (suffix := Path(path).suffix.lower()) in READERS:
        raise InputError(f"A stream is not a {suffix} file; end the output's name with .cppca.")
    source = open_input(cube).as_uncoded()
    target, inputs = _target(source, options, max_error, bits_per_sample, snr), list(source.files)
    if isinstance(prior, str | os.PathLike) and not options.self_prior:
        inputs.append(Path(prior))
    with (
        atomic_output(path, overwrite=overwrite, protect=inputs) as temporary,
        temporary.open("w+b") as stream,
        tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY, dir=str(temporary.parent)) as scratch,
        start_workers(jobs, _scheduler(source, scheduler), progress) as workers,
    ):
        return _encode(source, target, options, workers, stream, scratch)


def _target(
    source: Cube | Measurements, options: SensorOptions, max_error: Any, bits: Any, snr: Any
) -> Target:
    n_bands, taken = source.shape[-1], isinstance(source, Measurements)
    if taken and max_error is not None:
        raise InputError(
            "max_error bounds the samples of a cube, and measurements do not hold those; "
            "give snr or bits_per_sample, or no target."
        )
    projected = taken or options.compressive(n_bands)
    given = {"bits_per_sample": bits, "snr": snr, "subrate": options.subrate}
    return choose_target(n_bands, projected, max_error=max_error, **given)


def _scheduler(source: Cube | Measurements, given: Any) -> Any:
    """For a Dask array, the client in use. Whoever made one has imported its module."""
    if given is None and isinstance(source, DaskCube):
        with suppress(KeyError, ValueError):
            return sys.modules["distributed"].default_client()
    return given


def _encode(
    source: Cube | Measurements,
    target: Target,
    options: SensorOptions,
    workers: Workers,
    stream: IO[bytes],
    scratch: IO[bytes],
) -> Encoded:
    if isinstance(source, Measurements):
        assert isinstance(target, LossyTarget)
        options.check_taken(source)
        spool = Spool(source, workers, scratch, fitted=True)
        coder = WaveCoder(ScenePlan.of_measurements(source, workers), target, spool)
        coder.finish()
        coder.check()
        spool.write(stream)
        totals = coder.totals()
        return _report(
            spool, stream, None, (), decibels(totals.signal, totals.error + totals.floor)
        )

    n_bands, validity = source.shape[2], source.validity
    options = options.for_stream(n_bands, source.metadata.nanometres())
    if isinstance(target, Bound):
        return _finish(source, _code_exactly(source, target, workers, scratch), stream)
    spool = Spool(source, workers, scratch, fitted=options.compressive(n_bands))
    sample = PixelSample.of_cube(source, workers.map)
    plan = ScenePlan.of_sample(sample, spool.layout, options.build(n_bands, sample), validity)
    coder, grain = WaveCoder(plan, target, spool), sample.grain
    del sample
    coder.finish()
    if spool.encoder.setup.mode is Mode.COMPRESSIVE:
        return _confirm(source, coder, spool, workers, stream)
    totals = coder.totals()
    if coder.control.step < _NEARLY_LOSSLESS * grain or target.trial(totals).over:
        exact = _code_exactly(source, Bound(np.zeros(n_bands)), workers, scratch)
        if target.prefers_lossless(exact.size + exact.overhead(exact.size), totals):
            return _finish(source, exact, stream)
    coder.check()
    return _finish(source, spool, stream)


def _code_exactly(cube: Cube, target: Bound, workers: Workers, scratch: IO[bytes]) -> Spool:
    """Design a predictor from a sample, and code every strip once."""
    spool = Spool(cube, workers, scratch, fitted=False)
    layout, tile_pixels = spool.layout, len(spool.spans[0]) * cube.shape[1]
    sample = partial(sample_patches, cube, map=workers.map)
    predictor = design_predictor(
        sample, layout.n_bands, target.bounds, layout.n_pixels, tile_pixels
    )
    spool.encoder = ExactEncoder(ExactSetup(layout, spool.companions, predictor), cube.validity)
    spool.code(spool.runs)
    return spool


def _confirm(
    cube: Cube, coder: WaveCoder, spool: Spool, workers: Workers, stream: IO[bytes]
) -> Encoded:
    """With few measurements the error depends on the decoder's fit, so decode and compare."""
    bad_bands = cube.validity.bad_bands
    for attempt in range(_MOST_DECODES):
        if attempt:
            coder.finish()
        spool.write(stream)
        DecodedCube(stream).write_to(comparer := Comparer(cube), workers.local())
        if coder.confirm(sum_good((errors := comparer.errors()).bands, bad_bands)):
            break
    coder.check()
    assert spool.signal
    return _report(spool, stream, summarise(spool.signal, errors, bad_bands), cube.left_out)


def _finish(cube: Cube, spool: Spool, stream: IO[bytes]) -> Encoded:
    """Write strips whose errors were summed as they were coded."""
    spool.write(stream)
    quality = EXACT
    if spool.signal:
        errors = [cost.errors for _, cost in sorted(spool.costs.items()) if cost.errors]
        quality = summarise(spool.signal, reduce(operator.add, errors), cube.validity.bad_bands)
    return _report(spool, stream, quality, cube.left_out)


def _report(
    spool: Spool,
    stream: IO[bytes],
    quality: RecordedQuality | None,
    left_out: tuple[str, ...],
    estimate: float = math.nan,
) -> Encoded:
    setup, layout, n_bytes = spool.encoder.setup, spool.layout, spool.record(quality, stream)
    return Encoded(
        n_bytes,
        8 * n_bytes / layout.n_samples,
        layout.n_samples * layout.dtype.itemsize / n_bytes,
        setup.sensor.n_measurements if isinstance(setup, LossySetup) else layout.n_bands,
        layout.n_bands,
        setup.mode.value,
        Coding(setup.mode, setup.bounds, quality).guarantee,
        quality.snr if quality else estimate,
        quality.ordinary_snr if quality else estimate,
        quality.max_error if quality else None,
        quality.worst_band if quality else None,
        quality.worst_band_snr if quality else None,
        quality == EXACT,
        left_out,
    )
