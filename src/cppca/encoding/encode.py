"""A cube, or its measurements, to a stream: in memory, or in a file."""

import io
import os
import tempfile
from pathlib import Path
from typing import IO, Any

from cppca.addresses import locate_stream
from cppca.encoding.sensors import PriorLike, SensorOptions
from cppca.encoding.targets import MaxError
from cppca.encoding.whole import Encoded, WholeCoder
from cppca.errors import InputError
from cppca.files import PathLike, atomic_output
from cppca.formats.registry import READERS
from cppca.parallel import Progress

# Coded strips beyond this many bytes wait in a file.
_SPOOL_IN_MEMORY = 1 << 24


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
    """Compress a cube into a stream, which `decode` reads. With no target nothing is lost.

    Args:
        cube: A (rows, cols, bands) or (samples, bands) array of any kind, a `Cube` or a path. Or
            `Measurements`, which with no target lose at most 0.25 dB.
        max_error: No valid sample is off by more than this, in stored units: a number, one for each
            band, a percentage of its own magnitude such as "1%", or "noise" for the estimated noise
            of its band at its level. 0 is bit for bit. It takes no other target.
        bits_per_sample: The whole stream is at most this large, and within 5% of it unless exact.
        snr: The `wiener` decoder reaches this many dB, to within −0.5 and +1.5, unless it is exact.
            For a size or an SNR, the cube is coded along axes that are learned from it.
        subrate: Keep only round(subrate × bands) random projections of each pixel. Alone, it loses
            at most 0.25 dB to quantising them; it may also be given with a size or an SNR.
        design, seed, n_partitions: The matrices at a subrate: "smooth" (the default), "uniform" or
            "sums"; their seed; and how many different ones there are.
        prior: At a subrate, axes to measure along: a `Prior`, its path, or "self" for the cube's.
        weights: In a lossy stream, one number per band, or "equal" to keep weak bands as well.
        dark, gain: For raw counts, the detector's (columns, bands) tables or their paths, such that
            counts ≈ gain × light + dark. The counts come back either way. Without a subrate, tables
            are learned from the cube if none are given and they make the stream smaller.
        jobs, scheduler: The number of threads, and a Dask address or client to work on. Neither
            changes a byte.
        progress: Called as `progress(task, done, total)` while the work goes on.

    Examples:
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
    targets = {"max_error": max_error, "bits_per_sample": bits_per_sample, "snr": snr}
    coder = WholeCoder(cube, options, targets | {"dark": dark, "gain": gain})
    coder.run(stream := io.BytesIO(), io.BytesIO(), jobs, scheduler, progress)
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
    """Like `encode`, but to a file and in constant memory. Returns its size and its errors.

    Args:
        cube, max_error, bits_per_sample, snr, subrate, design, prior, weights, seed, n_partitions:
            As for `encode`.
        path: The stream to write, such as "scene.cppca". It appears whole or not at all. It may be
            an fsspec address or an open binary file, and is then made in the temporary folder
            first.
        overwrite: Whether a file of that name may be replaced. An input never is.
        dark, gain, jobs, scheduler, progress: As for `encode`.

    Examples:
        >>> import cppca
        >>> result = cppca.encode_file(cppca.synthetic_scene(32, 32, 40), "scene.cppca", snr=30)
        >>> result.mode, round(result.expected_snr)
        ('transform', 30)
    """
    options = SensorOptions(subrate, design, seed, n_partitions, prior, weights)
    suffix = locate_stream(path).suffix.lower() if isinstance(path, str | os.PathLike) else ""
    if suffix in READERS:
        raise InputError(f"A stream is not a {suffix} file; end the output's name with .cppca.")
    targets = {"max_error": max_error, "bits_per_sample": bits_per_sample, "snr": snr}
    coder = WholeCoder(cube, options, targets | {"dark": dark, "gain": gain})
    named = None if options.self_prior else prior, dark, gain
    inputs = [Path(name) for name in named if isinstance(name, str | os.PathLike)]
    with (
        atomic_output(path, overwrite=overwrite, protect=[*coder.source.files, *inputs]) as made,
        made.open("w+b") as stream,
        tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY, dir=str(made.parent)) as scratch,
    ):
        return coder.run(stream, scratch, jobs, scheduler, progress)
