"""A cube, or its measurements, to a stream: open, sample, choose a basis, find a step, code."""

import io
import math
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.adapters import DaskCube
from cppca.cube.lazy import Cube
from cppca.decoding.cubes import DecodedCube, open_uncoded
from cppca.encoding.sample import SAMPLE_PIXELS, Sample, Screen, layout_of
from cppca.encoding.scoring import decibels, ordinary_sums
from cppca.encoding.sensors import PriorLike, is_self, prior_covariance, sensor_for
from cppca.encoding.spool import Spool
from cppca.encoding.study import Study
from cppca.encoding.targets import Target, choose_target
from cppca.encoding.waves import Waves
from cppca.errors import InputError
from cppca.files import PathLike, atomic_output
from cppca.formats.registry import READERS
from cppca.parallel import Progress, Workers, start_workers
from cppca.sensing.measurements import Measurements
from cppca.sensing.screening import screen
from cppca.stream.writer import StreamWriter

DEFAULT_SNR = 40.0
_SPOOL_IN_MEMORY = 1 << 24
# A basis that was chosen for one step serves steps within this factor of it.
_BASIS_REACH = 1.3
_MOST_BASES, _MOST_DECODES = 4, 8


@dataclass(frozen=True)
class Encoded:
    """What `encode_file` wrote. Sizes count every byte of the file."""

    n_bytes: int
    bits_per_sample: float
    #: The size of the stored values over the size of the file.
    ratio: float
    #: What the `wiener` decoder should reach, in dB; infinite if the cube comes back exactly.
    expected_snr: float
    n_measurements: int
    n_bands: int


@dataclass(frozen=True)
class _Request:
    bits_per_sample: float | None
    snr: float | None
    subrate: float | None
    prior: PriorLike
    weights: Any
    seed: int
    n_partitions: int | None
    jobs: int | None
    scheduler: Any
    progress: Progress | None


def encode(
    cube: Any,
    *,
    bits_per_sample: float | None = None,
    snr: float | None = None,
    subrate: float | None = None,
    prior: PriorLike = None,
    weights: Any = None,
    seed: int = 0,
    n_partitions: int | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> bytes:
    """Compress a cube, or `Measurements`, to a size or an SNR, at a subrate, or both."""
    request = _Request(
        bits_per_sample, snr, subrate, prior, weights, seed, n_partitions, jobs, scheduler, progress
    )
    stream = io.BytesIO()
    _encode(open_uncoded(cube), request, stream, io.BytesIO())
    return stream.getvalue()


def encode_file(
    cube: Any,
    path: PathLike,
    *,
    bits_per_sample: float | None = None,
    snr: float | None = None,
    subrate: float | None = None,
    prior: PriorLike = None,
    weights: Any = None,
    seed: int = 0,
    n_partitions: int | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Encoded:
    """Like `encode`, but to a file and in constant memory."""
    request = _Request(
        bits_per_sample, snr, subrate, prior, weights, seed, n_partitions, jobs, scheduler, progress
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


def _encode(
    source: Cube | Measurements, request: _Request, stream: IO[bytes], scratch: IO[bytes]
) -> Encoded:
    snr, scheduler = request.snr, request.scheduler
    if isinstance(source, Cube) and (request.bits_per_sample, snr, request.subrate) == (None,) * 3:
        snr = DEFAULT_SNR
    target = choose_target(request.bits_per_sample, snr)
    if scheduler is None and isinstance(source, DaskCube):
        scheduler = _current_client()
    with start_workers(request.jobs, scheduler, request.progress) as workers:
        study = _study(source, request, workers)
        spool, waves = _code(source, study, target, workers, scratch)
        for _ in range(_MOST_DECODES):
            waves.finish()
            n_bytes, totals = _write(spool, stream), waves.totals()
            signal, error = totals.signal, totals.error + totals.floor
            if isinstance(source, Measurements):
                break
            signal, error = _score(source, stream, study, workers)
            if waves.confirm(signal, error) or not error:
                break
    if waves.trial().over and (refusal := target.refusal(waves.totals())):
        raise refusal
    layout = study.layout
    return Encoded(
        n_bytes,
        8 * n_bytes / layout.n_samples,
        layout.n_samples * layout.dtype.itemsize / n_bytes,
        decibels(signal, error),
        study.sensor.n_measurements,
        layout.n_bands,
    )


def _study(source: Cube | Measurements, request: _Request, workers: Workers) -> Study:
    """Sample the cube, and make its sensor. Without a subrate, that measures every band."""
    if isinstance(source, Measurements):
        _refuse_sensing(source, request)
        return Study.of_measurements(source, workers)
    layout, sample = layout_of(source), Sample.of_cube(source, SAMPLE_PIXELS, workers.map)
    weights, self_prior = sample.weights(request.weights), is_self(request.prior)
    covariance = (
        sample.moments.scaled(weights).covariance
        if self_prior
        else prior_covariance(request.prior, layout.n_bands, source.metadata.nanometres(), weights)
    )
    sensor = sensor_for(
        layout.n_bands,
        1 if request.subrate is None else request.subrate,
        None if request.subrate is None else covariance,
        self_prior=self_prior,
        seed=request.seed,
        n_partitions=request.n_partitions,
        weights=weights,
    )
    return Study.of_sample(sample, layout, sensor, Screen.of(source.metadata))


def _code(
    source: Cube | Measurements, study: Study, target: Target, workers: Workers, scratch: IO[bytes]
) -> tuple[Spool, Waves]:
    """Choose a basis for a step and try it, until the strips call for about that step."""
    n_pixels = study.layout.n_pixels
    step, slope = study.first_step(target, n_pixels)

    def attempt(step: float) -> tuple[Spool, Waves]:
        encoder = study.strip_encoder(step, n_pixels, target.flagged_step)
        spool = Spool(source, encoder, workers, scratch)
        return spool, Waves(spool, study, target, step, slope)

    for _ in range(_MOST_BASES):
        spool, waves = attempt(step)
        if abs(math.log(waves.step / step)) < math.log(_BASIS_REACH):
            break
        step = min(waves.step, 4 * step)  # Too large a basis makes any step look too fine.
    waves.finish()
    if waves.trial().over and waves.step >= study.steps.coarsest:
        return attempt(study.steps.coarsest)  # The barest basis.
    return spool, waves


def _write(spool: Spool, stream: IO[bytes]) -> int:
    writer = StreamWriter()
    stream.seek(0)
    stream.writelines(writer.strip(spool.encoder.setup, *coded) for coded in spool.payloads())
    stream.write(writer.finish())
    return stream.truncate()


def _score(cube: Cube, stream: IO[bytes], study: Study, workers: Workers) -> tuple[float, float]:
    """Decode the stream, and compare it with the cube."""
    stream.seek(0)
    decoded, rules = DecodedCube(stream.read(), jobs=1), Screen.of(cube.metadata)
    origin = study.sensor.unweighted(study.model.mean)

    def score(rows: range) -> Array:
        block, result = (c.read_rows(rows.start, rows.stop) for c in (cube, decoded))
        aside = screen(block, rules.nodata, rules.bad_bands)[1]
        block, result = (values.reshape(-1, len(origin)) for values in (block, result))
        return ordinary_sums(block, result, aside, origin)

    counts, sums, squares, errors = np.sum(list(workers.map(score, study.layout.strips())), axis=0)
    return float((squares - sums**2 / np.maximum(counts, 1)).sum()), float(errors.sum())


def _refuse_sensing(source: Measurements, request: _Request) -> None:
    subrate = request.subrate
    changed = {
        "prior": request.prior is not None,
        "weights": request.weights is not None,
        "n_partitions": request.n_partitions is not None,
        "seed": request.seed not in (0, source.sensor.seed),
        "subrate": subrate is not None and round(subrate * source.n_bands) != source.n_measurements,
    }
    for name in filter(changed.get, changed):
        raise InputError(
            f"{name} cannot change measurements that were already taken; leave it out."
        )


def _current_client() -> Any:
    """The Dask client in use, if any. Whoever made one has imported its module."""
    try:
        return sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None
