"""How far a decoded cube is from its original, over valid samples, strip by strip."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.lazy import Cube
from cppca.decoding.cubes import open_cube
from cppca.errors import InputError
from cppca.parallel import Progress, Workers, start_workers
from cppca.sensing.screening import invalid, may_be_invalid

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
    """Ratios are in dB, and infinite where there is no error."""

    #: 10 log₁₀ of the original's summed squares about its mean spectrum over the summed error.
    snr: float
    #: The paper's measure: the mean of each pixel's own SNR, over the pixels that have an error.
    pixel_snr: float
    #: The original's range of values, squared, over the mean squared error.
    psnr: float
    rmse: float
    max_error: float
    #: The mean angle between original and decoded spectra, in degrees.
    spectral_angle: float
    #: Samples valid in both; valid only in the original; valid only in the decoded cube.
    n_valid: int
    n_lost: int
    n_invented: int
    #: The five bands with the lowest SNR, worst first.
    worst_bands: list[BandError]
    #: (bands,). NaN for a band that is constant or has no valid sample.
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
    """Compare two cubes of any kind. `decoded` may be a stream, which `wiener` then decodes."""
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
        total, pictures = _Sums(cube.shape[2]), []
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
        band_snr = np.array(
            [_decibels(s, e) if s else np.nan for s, e in zip(signal, total.errors, strict=True)]
        )
        nanometres = cube.metadata.nanometres()
        worst = [int(band) for band in np.argsort(band_snr)[:5] if band_snr[band] < np.inf]
        picture = np.concatenate(pictures)
        row, column = divmod(total.worst[1], cube.shape[1])
        return Comparison(
            snr=_decibels(signal.sum(), error),
            pixel_snr=total.decibels / total.n_inexact
            if total.n_inexact
            else _decibels(signal.sum(), error),
            psnr=_decibels((total.highs.max() - total.lows.min()) ** 2, error / n_valid),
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
        valid = _validity(block, self._cube)
        if valid is None:
            sums = block.sum(axis=(0, 1), dtype=np.float64)
            return np.array([np.full(len(sums), block[..., 0].size), sums])
        return np.array(
            [valid.sum(axis=(0, 1)), block.sum(axis=(0, 1), dtype=np.float64, where=valid)]
        )

    def _strip(self, decoded: Cube, span: range) -> tuple["_Sums", Array]:
        n_columns, n_bands = self._cube.shape[1:]
        first, second = (
            np.ascontiguousarray(cube.read_rows(span.start, span.stop)).reshape(-1, n_bands)
            for cube in (self._cube, decoded)
        )
        sums, valid = _Sums(n_bands), None
        ours, theirs = _validity(first, self._cube), _validity(second, decoded)
        if ours is not None or theirs is not None:
            ours, theirs = (np.ones(first.shape, bool) if v is None else v for v in (ours, theirs))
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


class _Sums:
    """What adds up over pixels."""

    def __init__(self, n_bands: int) -> None:
        self.counts, self.sums, self.squares, self.errors = np.zeros((4, n_bands))
        self.lows, self.highs = np.full(n_bands, np.inf), np.full(n_bands, -np.inf)
        self.decibels = self.angles = self.largest = 0.0
        self.n_inexact = self.n_angles = self.n_lost = self.n_invented = 0
        #: The largest root-mean-square error of a pixel, and its number.
        self.worst = (-1.0, 0)

    def add(self, other: "_Sums") -> None:
        extremes: dict[str, Any] = {
            "lows": np.minimum,
            "highs": np.maximum,
            "largest": max,
            "worst": max,
        }
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            setattr(self, name, extremes[name](ours, theirs) if name in extremes else ours + theirs)

    def gather(self, first: Array, second: Array, valid: Array | None, mean: Array) -> Array:
        """Take in (pixels, bands) of both cubes, and return each pixel's RMS error."""
        n_pixels, n_bands = first.shape
        if valid is None:
            counts = np.full(n_pixels, n_bands)
            self.counts += n_pixels
            lows, highs = first.min(axis=0), first.max(axis=0)
        else:
            counts = np.count_nonzero(valid, axis=1)
            self.counts += np.count_nonzero(valid, axis=0)
            lows, highs = (
                np.where(valid, first, np.inf).min(axis=0),
                np.where(valid, first, -np.inf).max(axis=0),
            )
            first, second = np.where(valid, first, 0), np.where(valid, second, 0)
        self.lows, self.highs = np.minimum(self.lows, lows), np.maximum(self.highs, highs)
        values = first.astype(np.float64)
        misses = second.astype(np.float64)
        misses -= values
        lengths, errors = np.vecdot(values, values), np.vecdot(misses, misses)
        along = np.vecdot(values, misses)
        # From the parts of the error along and across the spectrum, which stays exact when small.
        across = np.sqrt(np.maximum(errors * lengths - along**2, 0))
        self.angles += float(np.arctan2(across, lengths + along)[lengths > 0].sum())
        self.n_angles += int(np.count_nonzero(lengths))
        self.largest = max(self.largest, float(misses.max()), float(-misses.min()))
        values -= mean
        if valid is not None:
            values *= valid
        self.sums += np.ones(n_pixels) @ values
        self.squares += np.einsum("ij,ij->j", values, values)
        self.errors += np.einsum("ij,ij->j", misses, misses)
        spreads = np.vecdot(values, values) - (values @ np.ones(n_bands)) ** 2 / np.maximum(
            counts, 1
        )
        inexact = (errors > 0) & (spreads > 0) & (counts > 1)
        self.decibels += float(10 * np.log10(spreads[inexact] / errors[inexact]).sum())
        self.n_inexact += int(np.count_nonzero(inexact))
        rms: Array = np.sqrt(errors / np.where(counts > 0, counts, np.nan))
        return rms


def _decibels(signal: float, error: float) -> float:
    if not error or not signal:
        return -math.inf if error else math.inf
    return 10 * math.log10(signal / error)


def _validity(values: Array, cube: Cube) -> Array | None:
    nodata = cube.metadata.nodata
    return ~invalid(values, nodata) if may_be_invalid(values, nodata) else None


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
