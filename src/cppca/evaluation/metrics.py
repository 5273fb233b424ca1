"""How far a decoded cube is from its original, in its valid samples and its description."""

import math
import operator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array, slices, spans
from cppca.cube.companions import geolocation
from cppca.cube.cube import Cube
from cppca.cube.metadata.position import corners, crs_name, rasterio_crs
from cppca.cube.metadata.text import parse_floats
from cppca.cube.picture import View
from cppca.errors import CPPCAError, InputError
from cppca.inputs.open import open_input
from cppca.parallel import Progress, Workers, start_workers
from cppca.quality import ComparisonSums, band_decibels, compare_pixels, decibels, worst_bands

# The doubles of this many samples stay in the processor's cache.
_CHUNK_SAMPLES = 1 << 18
# About the pixels of a picture in the report.
_PREVIEW_PIXELS = 768**2
# Descriptions agree to within this share, since formats round them to single precision.
_RELATIVE = 1e-6
_TERMS = ("_OFF", "_SCALE", "_COEFF")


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

    Attributes:
        exact: Whether every sample is equal, no-data and NaN included, and the cubes do not
            contradict each other on any of the `differences`.
        differences (dict): Where their position, wavelengths, scale or no-data differ, or only one
            cube states them: each subject, with the difference in words. A bare array has none.
        snr: 10 log₁₀ of the original's summed squares about its mean spectrum over the summed
            squared error.
        pixel_snr: The paper's measure: the mean of each pixel's own SNR, where it has an error.
        psnr: The original's range of values, squared, over the mean squared error.
        rmse, max_error: The root-mean-square error, and the largest of any sample, in stored units.
        spectral_angle: The mean angle between original and decoded spectra, in degrees.
        n_valid, n_lost, n_invented: Samples valid in both; valid only in the original; valid only
            in the decoded cube.
        worst_bands (list of (band, snr, wavelength_nm)): The five bands with the lowest SNR, worst
            first, counted from 0.
        band_snr, band_rmse (array of shape (bands,)): NaN for a band with no valid sample. A
            constant band has no SNR either.
        preview (Preview): Small images of both cubes and of the error.

    Examples:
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
    differences: dict[str, str]
    band_snr: Array = field(repr=False)
    band_rmse: Array = field(repr=False)
    preview: Preview = field(repr=False)

    def figures(self) -> dict[str, Any]:
        """The figures as plain values."""
        plain = {name: v for name, v in vars(self).items() if isinstance(v, int | float | dict)}
        return plain | {"worst_bands": [band._asdict() for band in self.worst_bands]}


def compare(
    original: Any, decoded: Any, *, jobs: int | None = None, progress: Progress | None = None
) -> Comparison:
    """Measure what a decoded cube lost, a strip at a time.

    No-data, NaN, infinite and masked samples are left out, as each cube declares them.

    Args:
        original, decoded (array, Cube, path, stream or Measurements): Of one shape: (rows, cols,
            bands) or (samples, bands). A stream is bytes, a path or a seekable binary file;
            `wiener` decodes it, and measurements too.
        jobs, progress: As for `encode`.

    Examples:
        >>> import cppca
        >>> cube = cppca.synthetic_scene(40, 50, 30)
        >>> cppca.compare(cube, cppca.project(cube, subrate=0.3)).snr > 25
        True
        >>> cppca.compare(cube, cube).exact
        True
    """
    first, second = open_input(original).as_cube(), open_input(decoded).as_cube()
    with start_workers(jobs, None, progress) as workers:
        return Reference(first, workers).compare(second, workers)


class Reference:
    """An original cube with its mean spectrum, ready to be compared with."""

    def __init__(self, cube: Cube, workers: Workers) -> None:
        self._cube = cube
        counts, sums = reduce(np.add, workers.map(self._sum, spans(len(cube), cube.read_height)))
        if not counts.any():
            raise InputError("The original has no valid sample, so there is nothing to compare.")
        self._mean = sums / np.maximum(counts, 1)
        self._view = View(cube, _PREVIEW_PIXELS)

    def compare(self, decoded: Cube, workers: Workers) -> Comparison:
        cube, view = self._cube, self._view
        if decoded.shape != cube.shape:
            raise InputError(
                f"The original has shape {cube.shape} and the decoded cube {decoded.shape}; "
                "compare cubes of one shape."
            )
        rows = spans(len(cube), (decoded if decoded.row_chunk > 1 else cube).read_height)
        strips = []
        compared = workers.map(partial(self._strip, decoded), rows)
        for span, strip in zip(rows, compared, strict=True):
            strips.append(strip)
            workers.report("Comparing", span.stop, len(cube))
        sums, worst, pictures = zip(*strips, strict=True)
        total: ComparisonSums = reduce(operator.add, sums)
        bands, errors = total.bands, total.errors
        if not (n_valid := int(bands.counts.sum())):
            raise InputError("No sample is valid in both cubes, so there is nothing to compare.")
        # Squares of the smallest errors underflow, yet they are errors.
        error = max(float(errors.bands.sum()), math.ulp(0)) if errors.largest else 0.0
        snr, band_snr = decibels(bands.signal.sum(), error), band_decibels(bands, errors)
        levels = self._mean - self._mean.max()
        peak = (bands.highs + levels).max() - (bands.lows + levels).min()
        nanometres = cube.metadata.nanometres() or [None] * len(band_snr)
        original, other, misses = np.split(np.concatenate(pictures), [3, 6], axis=2)
        pixel = divmod(max(worst)[1], cube.shape[1])
        weakest = worst_bands(band_snr)[:5]
        differences, conflict = _find_differences(cube, decoded)
        return Comparison(
            exact=not (total.n_unequal or conflict),
            differences=differences,
            snr=snr,
            pixel_snr=total.decibels / total.n_inexact if total.n_inexact else snr,
            psnr=decibels(peak**2 * n_valid, error),
            rmse=math.sqrt(error / n_valid),
            max_error=errors.largest,
            spectral_angle=math.degrees(total.angles / max(1, total.n_angles)),
            n_valid=n_valid,
            n_lost=total.n_lost,
            n_invented=total.n_invented,
            worst_bands=[BandError(b, float(band_snr[b]), nanometres[b]) for b in weakest],
            band_snr=band_snr,
            band_rmse=np.sqrt(errors.bands / np.where(bands.counts > 0, bands.counts, np.nan)),
            preview=Preview(view.stride, view.bands, original, other, misses[..., 0], pixel),
        )

    def _sum(self, span: range) -> Array:
        block = self._cube.read_rows(span.start, span.stop)
        invalid = self._cube.validity.invalid_mask(span.start, block)
        valid: Any = True if invalid is None else ~invalid
        counts = block[..., 0].size if invalid is None else valid.sum(axis=(0, 1))
        return np.array(np.broadcast_arrays(counts, block.sum((0, 1), np.float64, where=valid)))

    def _strip(self, decoded: Cube, span: range) -> tuple[ComparisonSums, tuple[float, int], Array]:
        """Its sums, the error and the number of its worst pixel, and its rows of the preview."""
        n_columns, n_bands = self._cube.shape[1:]
        cubes, invalid = (self._cube, decoded), None
        blocks = [np.ascontiguousarray(cube.read_rows(span.start, span.stop)) for cube in cubes]
        masks = [c.validity.invalid_mask(span.start, b) for c, b in zip(cubes, blocks, strict=True)]
        first, second = (block.reshape(-1, n_bands) for block in blocks)
        if any(mask is not None for mask in masks):
            masks = [np.zeros(blocks[0].shape, bool) if mask is None else mask for mask in masks]
            invalid = np.array(masks).reshape(2, -1, n_bands)
        chunks = []
        for part in slices(len(first), _CHUNK_SAMPLES // n_bands):
            masks_here = None if invalid is None else invalid[:, part]
            chunks.append(compare_pixels(first[part], second[part], masks_here, self._mean))
        sums = reduce(operator.add, (sums for sums, _ in chunks))
        errors = np.concatenate([errors for _, errors in chunks])
        pixel = int(np.argmax(np.nan_to_num(errors)))
        worst = float(np.nan_to_num(errors[pixel])), span.start * n_columns + pixel
        shown = np.s_[-span.start % self._view.stride :: self._view.stride, :: self._view.stride]
        images = [self._view.take(span.start, block) for block in blocks]
        return sums, worst, np.dstack([*images, errors.reshape(len(span), -1)[shown]])


def _find_differences(original: Cube, decoded: Cube) -> tuple[dict[str, str], bool]:
    """Each subject that differs, in words; and whether both cubes state any of those."""
    cubes, differences, conflict = (original, decoded), {}, False
    if not all(cube.files or cube.metadata.present() or cube.companions for cube in cubes):
        return {}, False  # A bare array says nothing.
    others = _statements(decoded)
    for subject, first in _statements(original).items():
        second = others[subject]
        if first is None or second is None:
            if first is not second:
                differences[subject] = f"only in the {'second' if first is None else 'first'} cube"
        elif text := _difference(subject, first, second):
            differences[subject], conflict = text, True
    return differences, conflict


def _statements(cube: Cube) -> dict[str, Any]:
    """None stands for what goes without saying too, such as a scale of 1."""
    data = cube.metadata
    marks = {v for v in (data.nodata, *(data.missing_values or ())) if v is not None and v == v}
    words = " ".join(v for key, v in sorted(data.rpcs.items()) if key.endswith(_TERMS)).split()
    terms = [term for word in words for term in parse_floats([word]) or ()]
    return {
        "coordinate system": data.crs,
        "position": corners(data.transform, cube.shape),
        "position by control points": data.gcps and np.array(data.gcps)[:, :4],
        "position by polynomials": terms or None,
        "position of each pixel": geolocation(cube.companions),
        "wavelengths": data.nanometres() or data.wavelengths,
        "scales": data.scales if set(data.scales or ()) - {1} else None,
        "offsets": data.offsets if any(data.offsets or ()) else None,
        "reflectance scale": None if data.reflectance_scale == 1 else data.reflectance_scale,
        "no-data": ", ".join(map(str, sorted(marks))) or None,
        "valid range": data.valid_range and "{} to {}".format(*data.valid_range),
    }


def _difference(subject: str, first: Any, second: Any) -> str | None:
    if subject == "coordinate system" and first != second:
        with suppress(CPPCAError):  # Without rasterio, the spellings decide.
            one, other = rasterio_crs(first), rasterio_crs(second)
            if one == other or (one.to_epsg() or 0) == other.to_epsg():
                return None
        return f"{crs_name(first)} against {crs_name(second)}"
    if isinstance(first, str):
        return None if first == second else f"{first} against {second}"
    first, second = np.array(first, float, ndmin=1), np.array(second, float, ndmin=1)
    if first.shape != second.shape:
        return f"{len(first)} against {len(second)}"
    if subject == "position":
        moved = np.hypot(*(first - second)).max()
        far = moved > _RELATIVE * np.hypot(*np.ptp(first, axis=1))
        return f"a corner has moved by {moved:,.6g} map units" if far else None
    unequal = ~np.isclose(first, second, _RELATIVE, 0, equal_nan=True)
    if not unequal.any():
        return None
    at = np.flatnonzero(unequal)[0]
    place = f"in {unequal.sum():,} of {unequal.size:,} values, first " * (unequal.size > 1)
    return f"{place}{first.flat[at]:.9g} against {second.flat[at]:.9g}"
