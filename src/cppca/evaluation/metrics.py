"""How far a decoded cube is from its original, over valid samples, strip by strip."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.errors import InputError
from cppca.evaluation.sums import Sums
from cppca.inputs.open import open_cube
from cppca.parallel import Progress, Workers, start_workers
from cppca.quality import decibels

_CHUNK_SAMPLES = 1 << 18
_PREVIEW_SIDE = 768
_FALSE_COLOUR_NM = (850.0, 660.0, 560.0)


class BandError(NamedTuple):
    #: Counted from 0.
    band: int
    snr: float
    wavelength_nm: float | None


@dataclass(frozen=True, eq=False)
class Preview:
    """Every `stride`-th row and column, for pictures. Invalid samples are NaN."""

    stride: int
    #: The bands shown as red, green and blue, and (rows, cols, 3) images of them.
    bands: list[int]
    original: Array
    decoded: Array
    #: (rows, cols): each pixel's root-mean-square error.
    errors: Array
    #: The row and column of the worst pixel in the whole cube.
    worst_pixel: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Comparison:
    """How far a decoded cube is from its original, over the samples that are valid in both.

    Ratios are in dB, and infinite where those samples have no error.

    Attributes
    ----------
    exact : bool
        Whether every sample is equal, no-data and NaN included.
    snr : float
        10 log₁₀ of the original's summed squares about its mean spectrum over the summed
        squared error.
    pixel_snr : float
        The paper's measure: the mean of each pixel's own SNR, over the pixels that have an error.
    psnr : float
        The original's range of values, squared, over the mean squared error.
    rmse, max_error : float
        The root-mean-square error, and the largest of any sample, in stored units.
    spectral_angle : float
        The mean angle between original and decoded spectra, in degrees.
    n_valid, n_lost, n_invented : int
        Samples valid in both; valid only in the original; valid only in the decoded cube.
    worst_bands : list of (band, snr, wavelength_nm)
        The five bands with the lowest SNR, worst first, counted from 0.
    band_snr, band_rmse : array of shape (bands,)
        NaN for a band with no valid sample. A constant band has no SNR either.
    preview : Preview
        Small images of both cubes and of the error.

    Examples
    --------
    >>> import cppca
    >>> result = cppca.compare([[0, 0], [20, 20]], [[0, 2], [20, 20]])
    >>> result.exact, result.snr, result.rmse, result.worst_bands[0].band
    (False, 20.0, 1.0, 1)
    """

    exact: bool
    snr: float
    pixel_snr: float
    psnr: float
    rmse: float
    max_error: float
    spectral_angle: float
    n_valid: int
    n_lost: int
    n_invented: int
    worst_bands: list[BandError]
    band_snr: Array = field(repr=False)
    band_rmse: Array = field(repr=False)
    preview: Preview = field(repr=False)

    def figures(self) -> dict[str, Any]:
        """The figures as plain values."""
        plain = {
            name: value for name, value in vars(self).items() if isinstance(value, int | float)
        }
        return plain | {"worst_bands": [band._asdict() for band in self.worst_bands]}


def compare(
    original: Any, decoded: Any, *, jobs: int | None = None, progress: Progress | None = None
) -> Comparison:
    """Measure what a decoded cube lost, a strip at a time.

    No-data, NaN, infinite and masked samples are left out, as each cube declares them.

    Parameters
    ----------
    original, decoded : array, Cube, path, stream or Measurements
        Of one shape: (rows, cols, bands) or (samples, bands). A stream is bytes, a path or a
        seekable binary file; `wiener` decodes it, and measurements too.
    jobs : int, optional
        Threads to use; by default one a core.
    progress : callable, optional
        Called with what is being done, how much of it is done, and how much there is.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> import cppca
    >>> cube = cppca.synthetic_scene(40, 50, 30)
    >>> cppca.compare(cube, cppca.project(cube, subrate=0.3)).snr > 25
    True
    >>> cppca.compare(cube, cube).exact
    True
    """
    first, second = open_cube(original), open_cube(decoded)
    with start_workers(jobs, None, progress) as workers:
        return Reference(first, workers).compare(second, workers)


class Reference:
    """An original cube with its mean spectrum, ready to be compared with."""

    def __init__(self, cube: Cube, workers: Workers) -> None:
        self._cube = cube
        counts, sums = np.sum(list(workers.map(self._sum, _spans(cube))), axis=0)
        if not counts.any():
            raise InputError("The original has no valid sample, so there is nothing to compare.")
        self._mean = sums / np.maximum(counts, 1)
        self._stride = -(-max(cube.shape[:2]) // _PREVIEW_SIDE)
        self._colours = _false_colour(cube, np.flatnonzero(counts))

    def compare(self, decoded: Cube, workers: Workers) -> Comparison:
        cube = self._cube
        if decoded.shape != cube.shape:
            raise InputError(
                f"The original has shape {cube.shape} and the decoded cube {decoded.shape}; "
                "compare cubes of one shape."
            )
        spans = _spans(decoded if decoded.row_chunk > 1 else cube)
        total, pictures = Sums(cube.shape[2]), []
        for span, (sums, picture) in zip(
            spans, workers.map(lambda span: self._strip(decoded, span), spans), strict=True
        ):
            total.add(sums)
            pictures.append(picture)
            workers.report("Comparing", span.stop, len(cube))
        n_valid, error = int(total.counts.sum()), float(total.errors.sum())
        if not n_valid:
            raise InputError("No sample is valid in both cubes, so there is nothing to compare.")
        # About the mean of the samples that were compared, which lost rows may have moved.
        signal = np.maximum(total.squares - total.sums**2 / np.maximum(total.counts, 1), 0)
        signal[total.highs <= total.lows] = 0
        # Squares of the smallest errors underflow, yet they are errors.
        error = max(error, math.ulp(0)) if total.largest else 0.0
        levels = self._mean - self._mean.max()
        peak = (total.highs + levels).max() - (total.lows + levels).min()
        band_snr = np.array(
            [decibels(s, e) if s else np.nan for s, e in zip(signal, total.errors, strict=True)]
        )
        nanometres = cube.metadata.nanometres()
        worst = [int(band) for band in np.argsort(band_snr)[:5] if band_snr[band] < np.inf]
        picture = np.concatenate(pictures)
        row, column = divmod(total.worst[1], cube.shape[1])
        return Comparison(
            exact=not total.n_unequal,
            snr=decibels(signal.sum(), error),
            pixel_snr=total.decibels / total.n_inexact
            if total.n_inexact
            else decibels(signal.sum(), error),
            psnr=decibels(peak**2 * n_valid, error),
            rmse=math.sqrt(error / n_valid),
            max_error=total.largest,
            spectral_angle=math.degrees(total.angles / max(1, total.n_angles)),
            n_valid=n_valid,
            n_lost=total.n_lost,
            n_invented=total.n_invented,
            worst_bands=[
                BandError(b, float(band_snr[b]), (nanometres and nanometres[b]) or None)
                for b in worst
            ],
            band_snr=band_snr,
            band_rmse=np.sqrt(total.errors / np.where(total.counts > 0, total.counts, np.nan)),
            preview=Preview(
                self._stride,
                self._colours,
                picture[..., :3],
                picture[..., 3:6],
                picture[..., 6],
                (row, column),
            ),
        )

    def _sum(self, span: range) -> Array:
        block = self._cube.read_rows(span.start, span.stop)
        if (invalid := self._cube.validity.invalid_mask(span.start, block)) is None:
            sums = block.sum(axis=(0, 1), dtype=np.float64)
            return np.array([np.full(len(sums), block[..., 0].size), sums])
        valid = ~invalid
        return np.array(
            [valid.sum(axis=(0, 1)), block.sum(axis=(0, 1), dtype=np.float64, where=valid)]
        )

    def _strip(self, decoded: Cube, span: range) -> tuple[Sums, Array]:
        n_columns, n_bands = self._cube.shape[1:]
        cubes = self._cube, decoded
        blocks = [np.ascontiguousarray(cube.read_rows(span.start, span.stop)) for cube in cubes]
        masks = [
            cube.validity.invalid_mask(span.start, block)
            for cube, block in zip(cubes, blocks, strict=True)
        ]
        first, second = (block.reshape(-1, n_bands) for block in blocks)
        sums, valid = Sums(n_bands), None
        if any(mask is not None for mask in masks):
            ours, theirs = (
                np.ones(first.shape, bool) if mask is None else ~mask.reshape(first.shape)
                for mask in masks
            )
            valid = ours & theirs
            sums.n_lost, sums.n_invented = (
                int(np.count_nonzero(v) - np.count_nonzero(valid)) for v in (ours, theirs)
            )
        size = max(1, _CHUNK_SAMPLES // n_bands)
        chunks = (slice(start, start + size) for start in range(0, len(first), size))
        errors = np.concatenate(
            [
                sums.gather(first[c], second[c], None if valid is None else valid[c], self._mean)
                for c in chunks
            ]
        )
        worst = int(np.argmax(np.nan_to_num(errors)))
        sums.worst = float(np.nan_to_num(errors[worst])), span.start * n_columns + worst
        grid = np.arange(len(first)).reshape(len(span), n_columns)
        shown = grid[-span.start % self._stride :: self._stride, :: self._stride]
        colours = shown[..., None], self._colours
        hidden = False if valid is None else ~valid[colours]
        images = [np.where(hidden, np.nan, values[colours]) for values in (first, second)]
        return sums, np.dstack([*images, errors[shown]])


def _spans(cube: Cube) -> list[range]:
    height = cube.read_height
    return [range(start, min(start + height, len(cube))) for start in range(0, len(cube), height)]


def _false_colour(cube: Cube, usable: Array) -> list[int]:
    """Near infrared, red and green if the cube has them, or else three bands spread out."""
    if (flags := cube.metadata.good_bands) and np.take(flags, usable).any():
        usable = usable[np.take(flags, usable)]
    if nanometres := cube.metadata.nanometres():
        gaps = np.abs(np.take(nanometres, usable)[:, None] - _FALSE_COLOUR_NM)
        if gaps.min(axis=0).max() < 60:
            return [int(band) for band in usable[gaps.argmin(axis=0)]]
    return [int(usable[int(share * len(usable))]) for share in (0.7, 0.3, 0.1)]
