"""A cube, or its measurements, to a stream."""

import io
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, TypedDict, Unpack

from cppca.cube.adapters import DaskCube
from cppca.cube.lazy import Cube
from cppca.decoding.cubes import DecodedCube
from cppca.decoding.inputs import open_input
from cppca.encoding.planners import CubePlanner, MeasurementsPlanner, Planner
from cppca.encoding.search import Controller
from cppca.encoding.sensors import PriorLike, is_self
from cppca.encoding.targets import DEFAULT_SNR, Goal, QualityGoal, SizeGoal, SubrateGoal
from cppca.encoding.trial import confirm_quality
from cppca.errors import InputError
from cppca.files import PathLike, atomic_output
from cppca.formats.registry import READERS
from cppca.options import positive_number
from cppca.parallel import Progress, start_workers
from cppca.sensing.measurements import Measurements
from cppca.stream.reader import StreamReader
from cppca.stream.writer import StreamWriter

_SPOOL_IN_MEMORY = 1 << 24


class EncodeOptions(TypedDict, total=False):
    """The options of `encode` and `encode_file`."""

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


def encode(cube: Any, **options: Unpack[EncodeOptions]) -> bytes:
    """Compress a cube, or `Measurements`, with loss. Give at most one of these three:

    bits_per_sample
        The whole stream is at most this large, and within 5% of it unless it is exact.
    snr
        The `wiener` decoder reaches this many dB, to within −0.5 and +1.5. The default is 40.
    subrate
        Keep this share of measurements, and lose at most 0.25 dB to quantising them.
        `Measurements` with no option are coded like this.

    `prior` is a `Prior`, the path of one, or "self" to learn from the cube. `weights` is one
    number per band, or "equal" to keep weak bands as well as strong ones. `seed` and
    `n_partitions` set the random matrices. `jobs` is the number of threads; `scheduler` is a
    Dask address or client. `progress(task, done, total)` is called as the work goes on.
    """
    stream = io.BytesIO()
    _encode(_source(cube), stream, io.BytesIO(), **options)
    return stream.getvalue()


def encode_file(
    cube: Any, path: PathLike, *, overwrite: bool = False, **options: Unpack[EncodeOptions]
) -> Encoded:
    """Like `encode`, but to a file and in constant memory."""
    if (suffix := Path(path).suffix.lower()) in READERS:
        raise InputError(f"A stream is not a {suffix} file; end the output's name with .cppca.")
    source, prior = _source(cube), options.get("prior")
    inputs = list(source.files)
    if isinstance(prior, str | os.PathLike) and not is_self(prior):
        inputs.append(Path(prior))
    with (
        atomic_output(path, overwrite=overwrite, protect=inputs) as temporary,
        temporary.open("wb") as stream,
        tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY, dir=str(temporary.parent)) as spool,
    ):
        return _encode(source, stream, spool, **options)


def _source(cube: Any) -> Cube | Measurements:
    opened = open_input(cube)
    return DecodedCube(opened) if isinstance(opened, StreamReader) else opened


def _encode(
    source: Cube | Measurements,
    stream: IO[bytes],
    spool: IO[bytes],
    *,
    bits_per_sample: float | None = None,
    snr: float | None = None,
    subrate: float | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
    **sensing: Any,
) -> Encoded:
    if unknown := sorted(sensing.keys() - EncodeOptions.__annotations__.keys()):
        raise TypeError(f"encode() got an unexpected keyword argument {unknown[0]!r}")
    goal = _goal(bits_per_sample, snr, subrate, measured=isinstance(source, Measurements))
    if scheduler is None and isinstance(source, DaskCube):
        scheduler = _current_client()
    with start_workers(jobs, scheduler, progress) as workers:
        planner: Planner
        if isinstance(source, Measurements):
            _refuse_sensing(source, subrate, sensing)
            planner = MeasurementsPlanner(source, goal, workers)
        else:
            planner = CubePlanner(source, goal, workers, subrate=subrate, **sensing)
        controller = Controller(planner, goal, workers, spool)
        controller.run()
        expected = controller.plan.expected_snr(controller.outcomes, cautious=False)
        if isinstance(goal, QualityGoal) and isinstance(source, Cube):
            restart = partial(Controller, planner, workers=workers, spool=spool)
            controller, expected = confirm_quality(controller, goal, restart, source, workers)
    plan, writer = controller.plan, StreamWriter()
    for rows, payload in controller.payloads():
        stream.write(writer.strip(plan.setup, rows, payload))
    stream.write(writer.finish())
    layout = plan.layout
    return Encoded(
        writer.n_bytes,
        8 * writer.n_bytes / layout.n_samples,
        layout.n_samples * layout.dtype.itemsize / writer.n_bytes,
        expected,
        plan.setup.sensor.n_measurements,
        layout.n_bands,
    )


def _goal(bits: float | None, snr: float | None, subrate: float | None, *, measured: bool) -> Goal:
    asked = {"bits_per_sample": bits, "snr": snr, "subrate": subrate}
    given = [name for name, value in asked.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} were given together; choose one of them.")
    if bits is not None:
        return SizeGoal(positive_number("bits_per_sample", bits, 1e6))
    if subrate is not None:
        positive_number("subrate", subrate, 1)
    elif snr is not None or not measured:
        return QualityGoal(positive_number("snr", DEFAULT_SNR if snr is None else snr, 1000))
    return SubrateGoal()


def _refuse_sensing(source: Measurements, subrate: float | None, sensing: dict[str, Any]) -> None:
    given = [
        name
        for name, value in sensing.items()
        if value is not None and (name != "seed" or value not in (0, source.sensor.seed))
    ]
    if subrate is not None and round(subrate * source.n_bands) != source.n_measurements:
        given.append("subrate")
    if given:
        raise InputError(
            f"{given[0]} cannot change measurements that were already taken; leave it out."
        )


def _current_client() -> Any:
    """The Dask client in use, if any. Whoever made one has imported its module."""
    try:
        return sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None
