"""A map of where a target or an anomaly is, without decoding the cube."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cppca.analysis.detection_map import DetectionMap
from cppca.arrays import Array
from cppca.decoding.delivery import Window
from cppca.decoding.models import ModelLike
from cppca.files import PathLike
from cppca.formats.registry import create
from cppca.inputs.open import open_input
from cppca.parallel import Progress, start_workers


@dataclass(frozen=True)
class Detected:
    """What `detect_file` wrote.

    Attributes
    ----------
    shape : (rows, cols)
    n_scored : int
        How many pixels have a score; the others are NaN.
    highest : float
        The highest score.
    highest_pixel : (row, col)
        Where it is, counting from 0.

    Examples
    --------
    >>> import cppca
    >>> cppca.detect_file(cppca.synthetic_scene(30, 40, 10), "odd.npy").shape
    (30, 40)
    """

    shape: tuple[int, int]
    n_scored: int
    highest: float
    highest_pixel: tuple[int, int]


def detect(
    source: Any,
    target: Any = None,
    *,
    subtract_mean: bool = False,
    pixel_noise: bool | None = None,
    model: ModelLike | None = None,
    salvage: bool = False,
    stream: int | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Array:
    """Score each pixel for a target with the matched filter, or for oddness with RX.

    Measurements and streams are scored as they are. That finds more than decoding them first,
    since a decoded cube hides which directions were never measured or were quantised away.

    Parameters
    ----------
    source : Measurements, stream, cube or path
        A stream of any mode, or a plain (rows, cols, bands) or (samples, bands) cube.
    target : array of shape (bands,), optional
        What the target *adds* to a pixel's spectrum, in the cube's units: for a gas, the
        (negative) change in radiance. Its scale does not matter. Constant bands and those
        flagged bad are ignored. With no target, the score is RX.
    subtract_mean : bool
        Take `target` for the spectrum of a material that fills a pixel, as from a library,
        and subtract the background's mean from it. Its scale then matters.
    pixel_noise : bool, optional
        Divide a target's score by the pixel's own level of noise, as its other measurements
        show it, which gives fewer false alarms. False is the textbook filter. By default it is
        on for measurements and lossy streams, and off for cubes and lossless or bounded streams.
    model : SceneModel or path, optional
        The background, from `fit`. By default it is the source's own mean and covariance, which
        takes many more pixels than bands.
    salvage : bool
        Score what is intact of a damaged stream.
    stream : int, optional
        Which one to take, counting from 0, from a file that holds several streams.
    jobs : int, optional
        Threads to use; by default one a core.
    progress : callable, optional
        Called with what is being done, how much of it is done, and how much there is.

    Returns
    -------
    float32 array of shape (rows, cols), or (samples,)
        With a target, standard deviations of the background, positive towards the target. With
        none, the squared Mahalanobis distance, whose mean is about the number of measurements.
        NaN for no-data, borders of fill and lost pixels.

    Examples
    --------
    >>> import numpy as np
    >>> import cppca
    >>> cube = np.array(cppca.synthetic_scene(40, 50, 30))
    >>> dip = np.zeros(30, np.int16)
    >>> dip[24] = -300
    >>> cube[10, 20] += dip
    >>> scores = cppca.detect(cppca.project(cube, subrate=0.5), target=dip)
    >>> divmod(int(scores.argmax()), 50)
    (10, 20)
    """
    opened = open_input(source, salvage=salvage, verify=True, stream=stream)
    scores = DetectionMap(opened, target, subtract_mean, pixel_noise, model)
    with start_workers(jobs, None, progress) as workers:
        image = scores.image(workers)[..., 0]
    scores.summarise()
    return image


def detect_file(
    source: Any,
    path: PathLike,
    target: Any = None,
    *,
    subtract_mean: bool = False,
    pixel_noise: bool | None = None,
    model: ModelLike | None = None,
    salvage: bool = False,
    stream: int | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Detected:
    """Like `detect`, but in constant memory, to a map with the source's georeferencing.

    Parameters
    ----------
    source, target, subtract_mean, pixel_noise, model, salvage, stream, jobs, progress
        As for `detect`.
    path : str or path
        Its name chooses the format. It gets one float32 band, with NaN as no-data.
    overwrite : bool
        Replace a file that exists.

    Returns
    -------
    Detected

    Examples
    --------
    >>> import cppca
    >>> found = cppca.detect_file(cppca.synthetic_scene(30, 40, 10), "anomalies.hdr")
    >>> found.n_scored, cppca.read("anomalies.hdr").metadata.band_names
    (1200, ('RX',))
    """
    opened = open_input(source, salvage=salvage, verify=True, stream=stream)
    scores = DetectionMap(opened, target, subtract_mean, pixel_noise, model)
    cube, name = scores.cube, "RX" if target is None else "Matched filter"
    output = create(
        path,
        shape=scores.shape,
        dtype=scores.dtype,
        metadata=replace(cube.metadata.spatial_only(), band_names=(name,), nodata=np.nan),
        flat=cube.flat,
        row_chunk=scores.row_chunk,
        overwrite=overwrite,
        protect=cube.files,
    )
    with output as writer, start_workers(jobs, None, progress) as workers:
        scores.to_sink(Window.of(scores.shape), workers, writer)
        return Detected(cube.shape[:2], *scores.summarise())
