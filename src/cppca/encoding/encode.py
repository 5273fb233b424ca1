"""A cube, or its measurements, to a stream: open, sample, choose a basis, find a step, code."""

import io
import math
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import IO, Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.decoding.decode import DecodedCube
from cppca.encoding.exact.encoder import ExactEncoder, MaxError, check_bounds
from cppca.encoding.lossy.plan import ScenePlan
from cppca.encoding.lossy.rate import RateControl
from cppca.encoding.options import Encoded, Request
from cppca.encoding.sample import SAMPLE_PIXELS, PixelSample, layout_of, sample_blocks
from cppca.encoding.scoring import Comparer, ErrorSums, summarise, without_bad_bands
from cppca.encoding.sensors import PriorLike, is_self
from cppca.encoding.spool import CodedStrips
from cppca.encoding.stream_layout import StreamLayout
from cppca.encoding.targets import Target, choose_target
from cppca.errors import InputError
from cppca.files import PathLike, atomic_output
from cppca.formats.arrays import DaskCube
from cppca.formats.registry import READERS
from cppca.inputs.open import open_uncoded
from cppca.modes import Coding
from cppca.parallel import Progress, Workers, start_workers
from cppca.quality import EXACT, RecordedQuality, decibels
from cppca.sensing.measurements import Measurements
from cppca.stream.v2.setup import ExactSetup

_SPOOL_IN_MEMORY = 1 << 24
# A basis that was chosen for one step serves steps within this factor of it.
_BASIS_REACH = 1.3
# A large cube loses little by another step, if the planes that it skips are a matter of time.
_HURRIED_REACH = 3
_MOST_BASES, _MOST_DECODES = 4, 8
# With a step of under this many gaps between a band's values, losing nothing may cost less.
_NEARLY_LOSSLESS = 3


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
    request = Request(
        max_error=max_error,
        bits_per_sample=bits_per_sample,
        snr=snr,
        subrate=subrate,
        design=design,
        prior=prior,
        weights=weights,
        seed=seed,
        n_partitions=n_partitions,
        jobs=jobs,
        scheduler=scheduler,
        progress=progress,
    )
    stream = io.BytesIO()
    _encode(open_uncoded(cube), request, stream, io.BytesIO())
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
    request = Request(
        max_error=max_error,
        bits_per_sample=bits_per_sample,
        snr=snr,
        subrate=subrate,
        design=design,
        prior=prior,
        weights=weights,
        seed=seed,
        n_partitions=n_partitions,
        jobs=jobs,
        scheduler=scheduler,
        progress=progress,
    )
    if (suffix := Path(path).suffix.lower()) in READERS:
        raise InputError(f"A stream is not a {suffix} file; end the output's name with .cppca.")
    source = open_uncoded(cube)
    inputs = list(source.files)
    if isinstance(prior, str | os.PathLike) and not is_self(prior):
        inputs.append(Path(prior))
    with (
        atomic_output(path, overwrite=overwrite, protect=inputs) as temporary,
        temporary.open("w+b") as stream,
        tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY, dir=str(temporary.parent)) as scratch,
    ):
        return _encode(source, request, stream, scratch)


@dataclass(frozen=True)
class _Work:
    """What the steps of one encoding share."""

    workers: Workers
    assembly: StreamLayout
    stream: IO[bytes]
    #: Holds coded strips until the whole stream is settled.
    scratch: IO[bytes]


def _encode(
    source: Cube | Measurements, request: Request, stream: IO[bytes], scratch: IO[bytes]
) -> Encoded:
    target, scheduler = choose_target(request.bits_per_sample, request.snr), request.scheduler
    if scheduler is None and isinstance(source, DaskCube):
        scheduler = _current_client()
    with start_workers(request.jobs, scheduler, request.progress) as workers:
        companions = source.companions if isinstance(source, Cube) else {}
        work = _Work(workers, StreamLayout(companions, workers, scratch), stream, scratch)
        if isinstance(source, Measurements):
            request.check_measured(source)
            return _encode_measurements(source, target, work)
        if request.is_exact(source.shape[2]):
            request.sensor(source, None)
            return _finish(source, _code_exactly(source, _bounds(source, request), work), work)
        sample = PixelSample.of_cube(source, SAMPLE_PIXELS, workers.map)
        sensor = request.sensor(source, sample)
        study = ScenePlan.of_sample(
            sample, layout_of(source), sensor, source.validity, target.least_gain
        )
        waves = _code_lossily(source, study, target, work)
        if not sensor.invertible:
            return _confirm(source, waves, work)
        if waves.step < _NEARLY_LOSSLESS * sample.grain or waves.trial().over:
            exact = _code_exactly(source, np.zeros(sensor.n_bands), work)
            size = exact.size + work.assembly.overhead(exact, exact.size)
            if target.prefers_lossless(size, waves.totals()):
                return _finish(source, exact, work)
        waves.check()
        return _finish(source, waves.spool, work)


def _bounds(cube: Cube, request: Request) -> Array | None:
    if request.max_error is None:
        return np.zeros(cube.shape[2])
    others = {name: getattr(request, name) for name in ("bits_per_sample", "snr", "subrate")}
    return check_bounds(request.max_error, cube.shape[2], **others)


def _code_exactly(cube: Cube, bounds: Array | None, work: _Work) -> CodedStrips:
    """Design a predictor from a sample, and code every strip once."""
    layout, sample = layout_of(cube), sample_blocks(cube, work.workers.map)
    sizes = layout.n_pixels, len(layout.strips()[0]) * layout.n_columns
    described = layout, work.assembly.description, cube.validity
    encoder = ExactEncoder.design(*described, bounds, sample, *sizes)
    spool = CodedStrips(cube, encoder, work.workers, work.scratch)
    spool.code(spool.units, 0.0)
    return spool


def _code_lossily(
    source: Cube | Measurements, study: ScenePlan, target: Target, work: _Work
) -> RateControl:
    """Choose a basis for a step and try it, until the strips call for about that step."""
    n_pixels = study.layout.n_pixels
    step, slope = study.first_step(target, n_pixels)

    def pilot(step: float) -> RateControl:
        description = work.assembly.description
        encoder = study.strip_encoder(step, n_pixels, target.flagged_step, description)
        spool = CodedStrips(source, encoder, work.workers, work.scratch)
        return RateControl(spool, work.assembly, study, target, step, slope)

    reach = _HURRIED_REACH if study.least_gain > 1 else _BASIS_REACH
    waves = pilot(step)
    for _ in range(_MOST_BASES - 1):
        if abs(math.log(waves.step / step)) < math.log(reach):
            break
        step = min(waves.step, 4 * step)  # Too large a basis makes any step look too fine.
        del waves  # Its matrices can be large.
        waves = pilot(step)
    waves.finish()
    if waves.trial().over and waves.step >= study.steps.coarsest:
        (waves := pilot(waves.step)).finish()  # With the barest basis.
    return waves


def _confirm(cube: Cube, waves: RateControl, work: _Work) -> Encoded:
    """With few measurements the error depends on the decoder's fit, so decode and compare."""
    validity = cube.validity
    for _ in range(_MOST_DECODES):
        waves.finish()
        work.assembly.write(waves.spool, work.stream)
        misses = _misses(cube, work)
        if waves.confirm(without_bad_bands(misses.bands, validity)):
            break
    waves.check()
    assert waves.spool.survey
    return _report(
        waves.spool, summarise(waves.spool.survey, misses, validity), work, cube.left_out
    )


def _misses(cube: Cube, work: _Work) -> ErrorSums:
    """Of the stream as the default decoder gives it."""
    comparer = Comparer(cube, cube.validity)
    DecodedCube(work.stream).write_to(comparer, work.workers.local())
    return comparer.misses()


def _encode_measurements(measurements: Measurements, target: Target, work: _Work) -> Encoded:
    study = ScenePlan.of_measurements(measurements, work.workers)
    waves = _code_lossily(measurements, study, target, work)
    waves.check()
    work.assembly.write(waves.spool, work.stream)
    totals = waves.totals()
    return _report(
        waves.spool, None, work, (), decibels(totals.signal, totals.error + totals.floor)
    )


def _finish(cube: Cube, spool: CodedStrips, work: _Work) -> Encoded:
    """Write strips whose errors were measured as they were coded."""
    work.assembly.write(spool, work.stream)
    misses = [cost.misses for _, cost in sorted(spool.costs.items()) if cost.misses]
    measured = (
        summarise(spool.survey, reduce(ErrorSums.plus, misses), cube.validity)
        if spool.survey
        else EXACT
    )
    return _report(spool, measured, work, cube.left_out)


def _report(
    spool: CodedStrips,
    measured: RecordedQuality | None,
    work: _Work,
    left_out: tuple[str, ...],
    estimate: float = math.nan,
) -> Encoded:
    setup, n_bytes = spool.encoder.setup, work.assembly.record(measured, work.stream)
    layout = setup.layout
    return Encoded(
        n_bytes,
        8 * n_bytes / layout.n_samples,
        layout.n_samples * layout.dtype.itemsize / n_bytes,
        layout.n_bands if isinstance(setup, ExactSetup) else setup.sensor.n_measurements,
        layout.n_bands,
        setup.mode.value,
        Coding(setup.mode, setup.bounds, measured).guarantee,
        measured.snr if measured else estimate,
        measured.ordinary_snr if measured else estimate,
        measured.max_error if measured else None,
        measured.worst_band if measured else None,
        measured.worst_band_snr if measured else None,
        measured == EXACT,
        left_out,
    )


def _current_client() -> Any:
    """The Dask client in use, if any. Whoever made one has imported its module."""
    try:
        return sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None
