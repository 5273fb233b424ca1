"""A cube, or its measurements, to a stream: open, sample, design a setup, code the strips."""

import io
import math
import operator
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import IO, Any

import numpy as np

from cppca.addresses import locate
from cppca.cube.cube import Cube
from cppca.decoding.decode import DecodedCube
from cppca.encoding.detector import given_tables
from cppca.encoding.lossy.plan import ScenePlan
from cppca.encoding.lossy.waves import WaveCoder
from cppca.encoding.prepare import prepare_exact, prepare_lossy
from cppca.encoding.recipe import Recipe
from cppca.encoding.scoring import Comparer
from cppca.encoding.sensors import PriorLike, SensorOptions
from cppca.encoding.spool import Spool
from cppca.encoding.targets import Bound, LossyTarget, MaxError, Target, choose_target
from cppca.errors import InputError
from cppca.files import PathLike, atomic_output
from cppca.formats.arrays import DaskCube
from cppca.formats.registry import READERS
from cppca.formats.spectra import per_band
from cppca.inputs.open import open_input
from cppca.modes import Bounds, Coding, LevelBound, Mode
from cppca.parallel import Progress, Workers, start_workers
from cppca.quality import EXACT, RecordedQuality, decibels, sum_good, summarise
from cppca.recovery.readings import idealised
from cppca.screening.detector import DetectorTables
from cppca.sensing.measurements import Measurements
from cppca.stream.v2.setup import LossySetup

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
        The same without fill, outliers, junk and flagged bands. An `snr` target is for this.
    max_error, worst_band, worst_band_snr
        The largest error of a sample, and the band with the lowest SNR. None where unknown.
    exact
        Whether every sample comes back equal.
    left_out
        What the input's file holds that a stream cannot carry.
    junk_bands
        In a lossy stream, the bands that were found to be loud noise, and coded as flagged ones.
    tables
        Whether the stream holds detector tables, given or learned.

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
    junk_bands: tuple[int, ...] = ()
    tables: bool = False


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
    dark: Any = None,
    gain: Any = None,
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
        No valid sample is off by more than this, in stored units: a number, one for each band, a
        percentage of its own magnitude such as "1%", or "noise" for the estimated noise of its
        band at its level. 0 is bit for bit. It takes no other target.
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
    dark, gain
        For raw counts, the detector's (columns, bands) tables or their paths, such that
        counts ≈ gain × light + dark. The counts come back either way. Without a subrate, tables
        are learned from the cube if none are given and they make the stream smaller.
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
    source, stream = (opened := open_input(cube)).as_uncoded(), io.BytesIO()
    asked = {"max_error": max_error, "bits_per_sample": bits_per_sample, "snr": snr}
    target = _target(source, options, **asked)
    recipe = Recipe(opened.names, vars(options) | asked | {"dark": dark, "gain": gain})
    with start_workers(jobs, _scheduler(source, scheduler), progress) as workers:
        new_spool = partial(
            Spool, source=source, workers=workers, scratch=io.BytesIO(), recipe=recipe
        )
        _encode(source, target, options, (dark, gain), workers, stream, new_spool)
    return stream.getvalue()


def encode_file(
    cube: Any,
    path: PathLike | IO[bytes],
    *,
    max_error: MaxError | None = None,
    bits_per_sample: float | None = None,
    snr: float | None = None,
    subrate: float | None = None,
    design: str | None = None,
    prior: PriorLike = None,
    weights: Any = None,
    dark: Any = None,
    gain: Any = None,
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
    cube, max_error, bits_per_sample, snr, subrate, design, prior, weights, dark, gain
        As for `encode`.
    seed, n_partitions
        As for `encode`.
    path
        The stream to write, such as "scene.cppca". It appears whole or not at all. It may be an
        fsspec address or an open binary file, and is then made in the temporary folder first.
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
    if isinstance(path, str | os.PathLike) and (suffix := locate(path).suffix.lower()) in READERS:
        raise InputError(f"A stream is not a {suffix} file; end the output's name with .cppca.")
    source = (opened := open_input(cube)).as_uncoded()
    asked = {"max_error": max_error, "bits_per_sample": bits_per_sample, "snr": snr}
    target, inputs = _target(source, options, **asked), list(source.files)
    recipe = Recipe(opened.names, vars(options) | asked | {"dark": dark, "gain": gain})
    named = (None if options.self_prior else prior, dark, gain)
    inputs += [Path(name) for name in named if isinstance(name, str | os.PathLike)]
    with (
        atomic_output(path, overwrite=overwrite, protect=inputs) as temporary,
        temporary.open("w+b") as stream,
        tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY, dir=str(temporary.parent)) as scratch,
        start_workers(jobs, _scheduler(source, scheduler), progress) as workers,
    ):
        new_spool = partial(Spool, source=source, workers=workers, scratch=scratch, recipe=recipe)
        return _encode(source, target, options, (dark, gain), workers, stream, new_spool)


def _target(
    source: Cube | Measurements, options: SensorOptions, max_error: Any, **lossy: Any
) -> Target:
    n_bands, taken = source.shape[-1], isinstance(source, Measurements)
    if taken and max_error is not None:
        raise InputError(
            "max_error bounds the samples of a cube, and measurements do not hold those; "
            "give snr or bits_per_sample, or no target."
        )
    projected = taken or options.compressive(n_bands)
    if isinstance(source, Cube):
        max_error = per_band(max_error, "max_error", n_bands, source.metadata.nanometres())
    given = lossy | {"subrate": options.subrate}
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
    detector: tuple[Any, Any],
    workers: Workers,
    stream: IO[bytes],
    new_spool: Callable[..., Spool],
) -> Encoded:
    if isinstance(source, Measurements):
        assert isinstance(target, LossyTarget)
        options.check_taken(source)
        if any(table is not None for table in detector):
            raise InputError("dark and gain correct samples before they are measured; omit them.")
        source = idealised(source, even_noise=True, map=workers.map)
        spool = new_spool(source=source, fitted=True)
        coder = WaveCoder(ScenePlan.of_measurements(source, workers), target, spool)
        coder.finish()
        coder.check()
        spool.write(stream)
        totals = coder.totals()
        return _report(
            spool, stream, None, (), decibels(totals.signal, totals.error + totals.floor)
        )

    n_bands = source.shape[2]
    options = options.for_stream(n_bands, source.metadata.nanometres())
    tables = partial(given_tables, *detector, source.shape[1:])
    if isinstance(target, Bound):
        spool = _code_exactly(source, target.bounds, tables(exact=True), workers, new_spool)
        _check_units(spool, target.bounds)
        return _finish(source, spool, stream)
    plan, stored, grain = prepare_lossy(source, target, options, tables(exact=False), workers.map)
    spool = new_spool(fitted=options.compressive(n_bands))
    coder = WaveCoder(plan, target, spool, stored)
    coder.finish()
    if spool.encoder.setup.mode is Mode.COMPRESSIVE:
        return _confirm(source, coder, spool, workers, stream)
    totals = coder.totals()
    if (
        coder.control.step < _NEARLY_LOSSLESS * max(grain, plan.steps.finest)
        or target.trial(totals).over
    ):
        exact = _code_exactly(source, np.zeros(n_bands), tables(exact=True), workers, new_spool)
        if target.prefers_lossless(exact.size + exact.overhead(exact.size), totals):
            return _finish(source, exact, stream)
    coder.check()
    return _finish(source, spool, stream)


def _code_exactly(
    cube: Cube,
    bounds: Bounds,
    tables: DetectorTables | None,
    workers: Workers,
    new_spool: Callable[..., Spool],
) -> Spool:
    """Design a predictor from a sample, and code every strip once."""
    spool = new_spool(fitted=False)
    tile_pixels = len(spool.spans[0]) * cube.shape[1]
    spool.encoder = prepare_exact(cube, bounds, tables, spool.companions, tile_pixels, workers.map)
    spool.code(spool.runs)
    return spool


def _check_units(spool: Spool, bounds: Bounds) -> None:
    """Refuse a bound that would erase a cube of floats, as one in counts does to reflectance."""
    if spool.layout.dtype.kind != "f" or isinstance(bounds, LevelBound) or not spool.signal:
        return
    sums = spool.signal.ordinary
    varying = (sums.lows < sums.highs) & (bounds > 0)
    low, high = (
        sums.lows.min(where=varying, initial=np.inf),
        sums.highs.max(where=varying, initial=-np.inf),
    )
    if varying.any() and high - low < (bound := bounds[varying].min()):
        raise InputError(
            f"max_error is {bound:g}, but the values only run from {low:g} to {high:g}, so nothing "
            "would be left of them; give it in their units, or as a percentage such as '1%'."
        )


def _confirm(
    cube: Cube, coder: WaveCoder, spool: Spool, workers: Workers, stream: IO[bytes]
) -> Encoded:
    """With few measurements the error depends on the decoder's fit, so decode and compare."""
    bad_bands = spool.encoder.validity.bad_bands if spool.encoder.validity else None
    assert bad_bands is not None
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
    if spool.signal and (validity := spool.encoder.validity):
        errors = [cost.errors for _, cost in sorted(spool.costs.items()) if cost.errors]
        quality = summarise(spool.signal, reduce(operator.add, errors), validity.bad_bands)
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
        validity.junk_bands if (validity := spool.encoder.validity) else (),
        setup.tables is not None,
    )
