"""A map of where a target or an anomaly is, from the measurements themselves.

With Cⱼ = PⱼᵀΣPⱼ + noise, r = y − Pⱼᵀμ and s = Pⱼᵀt, the matched filter is sᵀCⱼ⁻¹r / √(sᵀCⱼ⁻¹s) and
RX is rᵀCⱼ⁻¹r. Both are inner products of r and s once those are whitened.

Real backgrounds are noisier in some pixels than in others. What RX finds across the target says
by how much, whatever the target's strength, so a score can be put in its own pixel's deviations.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array, convert
from cppca.checks import real_array
from cppca.cube.validity import is_invalid
from cppca.decoding.decode import DecodedCube, create_output
from cppca.decoding.delivery import Window
from cppca.decoding.fitting import DecoderOptions, FilterJob, FittedDecoder, Segment
from cppca.decoding.models import ModelLike
from cppca.decoding.renderers import FittedRenderer
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.formats.spectra import per_band
from cppca.inputs.open import Input, open_input
from cppca.parallel import Progress, start_workers
from cppca.recovery.gaussian import Gaussian
from cppca.screening.aside import SetAside
from cppca.sensing.strips import UNSENSED, Projection, Strip, multiply
from cppca.stream.container.reader import StreamReader

# With fewer pixels than this for each band, a matched filter loses over half of its power.
_PIXELS_PER_BAND = 2
# A variance under this share of the total is the floor that a fit adds, not the scene.
_NO_VARIANCE = 2e-12
# An unknown sample gets this many times its band's variance, so that it cannot affect a score.
_UNKNOWN_VARIANCE = 1e3
# Tuned: a pixel's variance shrinks to the background's as if that were this many measurements.
_PRIOR_MEASUREMENTS = 5
# A cap on it, since a strong target that its signature describes badly looks like noise.
_MOST_VARIANCE = 4.0
# A limit on memory.
_BATCH_VALUES = 1 << 20


@dataclass(frozen=True)
class Detected:
    """What `detect_file` wrote.

    Attributes:
        shape ((rows, cols))
        n_scored: How many pixels have a score; the others are NaN.
        highest: The highest score.
        highest_pixel ((row, col)): Where it is, counting from 0.

    Examples:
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

    Args:
        source (Measurements, stream, cube or path): A stream of any mode, or a plain (rows, cols,
            bands) or (samples, bands) cube.
        target (array of shape (bands,), optional): What the target *adds* to a pixel's spectrum, in
            the cube's units: for a gas, the (negative) change in radiance. Its scale does not
            matter. Constant bands and those flagged bad are ignored. With no target, the score is
            RX.
        subtract_mean: Take `target` for the spectrum of a material that fills a pixel, as from a
            library, and subtract the background's mean from it. Its scale then matters.
        pixel_noise: Divide a target's score by the pixel's own level of noise, as its other
            measurements show it, which gives fewer false alarms. False is the textbook filter. By
            default it is on for measurements and lossy streams, and off for cubes and lossless or
            bounded streams.
        model (SceneModel or path, optional): The background, from `fit`. By default it is the
            source's own mean and covariance, which takes many more pixels than bands.
        salvage: Score what is intact of a damaged stream.
        stream, jobs, progress: As for `decode`.

    Returns:
        float32 array of shape (rows, cols), or (samples,): With a target, standard deviations of
        the background, positive towards the target. With none, the squared Mahalanobis distance,
        whose mean is about the number of measurements. NaN for no-data, borders of fill and lost
        pixels.

    Examples:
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
    scores = _DetectionMap(opened, target, subtract_mean, pixel_noise, model)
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

    Args:
        source, target, subtract_mean, pixel_noise, model, salvage, stream, jobs, progress: As for
            `detect`.
        path (str or path): Its name chooses the format. It gets one float32 band; no-data is NaN.
        overwrite: Replace a file that exists.

    Examples:
        >>> import cppca
        >>> found = cppca.detect_file(cppca.synthetic_scene(30, 40, 10), "anomalies.hdr")
        >>> found.n_scored, cppca.read("anomalies.hdr").metadata.band_names
        (1200, ('RX',))
    """
    opened = open_input(source, salvage=salvage, verify=True, stream=stream)
    scores = _DetectionMap(opened, target, subtract_mean, pixel_noise, model)
    cube, name = scores.cube, "RX" if target is None else "Matched filter"
    output = create_output(path, cube, overwrite, [name], companions={}, row_chunk=scores.row_chunk)
    with output as writer, start_workers(jobs, None, progress) as workers:
        scores.to_sink(Window.of(scores.shape), workers, writer)
        return Detected(cube.shape[:2], *scores.summarise())


class Unmeasured(NamedTuple):
    """Pixels with samples that the measurements do not hold: those were guessed, or left out."""

    #: (pixels,): their numbers in the strip.
    pixels: Array
    #: (pixels, bands): the true samples where they were kept aside, and otherwise NaN.
    samples: Array
    #: (pixels, bands): whether each sample has no true value.
    missing: Array


class Detector:
    """Scores the pixels of one projection against a background. With no target it is RX."""

    def __init__(self, background: Gaussian, projection: Projection, target: Array | None) -> None:
        self._background, self._matrices = background, projection.matrices
        variances, axes = np.linalg.eigh(background.measured_covariance(projection))
        floor = _NO_VARIANCE * np.trace(background.covariance)
        self._whiteners = axes / np.sqrt(np.maximum(variances, floor))[:, None]
        idle = ~self._matrices.any(axis=1)
        self._ranks = np.count_nonzero(variances > floor, axis=1) - idle.sum(axis=1)
        self._anomalies, self._signatures = target is None, np.zeros_like(variances)
        if target is not None:
            # Where nothing varies, as between copies of a band, no target can be either.
            whitened = ((target @ self._matrices)[:, None] @ self._whiteners)[:, 0]
            self._signatures = np.where(variances > floor, whitened, 0)

    def score(
        self, strip: Strip, unmeasured: Unmeasured | None = None, *, pixel_noise: bool = False
    ) -> Array:
        """Each pixel's score, or NaN where it has neither measurements nor true samples."""
        partitions = strip.assignment.ravel()
        residuals = self._background.transform_residuals(strip, self._whiteners)
        products = self._products(residuals, partitions)
        products[partitions == UNSENSED] = np.nan
        ranks = self._ranks[partitions]
        if unmeasured is not None:
            # A pixel that was kept aside whole can be seen through any matrix.
            pixels, own = unmeasured.pixels, np.maximum(partitions[unmeasured.pixels], 0)
            completed = self._with_samples(residuals[pixels], own, unmeasured.samples)
            unknown = self._unknown_part(completed, own, unmeasured.missing)
            products[pixels] = self._products(completed, own) - unknown
            ranks[pixels] -= unmeasured.missing.sum(axis=1)
        distances, matches, lengths = products.T
        if self._anomalies:
            return np.asarray(np.maximum(distances, 0))
        # A pixel whose matrix cannot see the target gives no evidence either way.
        scores: Array = matches / np.sqrt(np.where(lengths > 0, lengths, np.inf))
        if pixel_noise:
            across = np.maximum(distances - scores**2, 0) + _PRIOR_MEASUREMENTS
            variances = across / (np.maximum(ranks - 1, 0) + _PRIOR_MEASUREMENTS)
            scores /= np.sqrt(np.minimum(variances, _MOST_VARIANCE))
        return scores

    def _products(self, residuals: Array, partitions: Array) -> Array:
        """r·r, r·s and s·s, as (pixels, 3)."""
        matches = multiply(residuals, partitions, self._signatures[..., None])[:, 0]
        lengths = np.vecdot(self._signatures, self._signatures)[partitions]
        return np.stack([np.vecdot(residuals, residuals), matches, lengths], axis=1)

    def _with_samples(self, residuals: Array, partitions: Array, samples: Array) -> Array:
        """What would have been measured with the true samples in place of the sensor's guesses."""
        pulls = multiply(residuals, partitions, self._whiteners.mT)
        pulls = multiply(pulls, partitions, self._matrices.mT)
        guesses = self._background.mean + pulls @ self._background.covariance
        changes = multiply(np.nan_to_num(samples - guesses), partitions, self._matrices)
        return np.asarray(residuals + multiply(changes, partitions, self._whiteners))

    def _unknown_part(self, residuals: Array, partitions: Array, missing: Array) -> Array:
        """The part of `_products` that is due to guesses at missing samples, to be taken off.

        With A those samples' whitened directions, C⁻¹ becomes I − Aᵀ(I + AAᵀ)⁻¹A (Woodbury).
        """
        parts, counts = np.zeros((len(missing), 3)), missing.sum(axis=1)
        spreads = np.sqrt(_UNKNOWN_VARIANCE * np.diagonal(self._background.covariance))
        for count in np.unique(counts[counts > 0]):
            alike = np.flatnonzero(counts == count)
            size = max(1, _BATCH_VALUES // (count * missing.shape[1]))
            for batch in np.split(alike, range(size, len(alike), size)):
                bands, own = np.nonzero(missing[batch])[1], np.repeat(partitions[batch], count)
                rows = self._matrices[own, bands] * spreads[bands, None]
                rows = multiply(rows, own, self._whiteners).reshape(len(batch), count, -1)
                along = rows @ np.dstack([residuals[batch], self._signatures[partitions[batch]]])
                inner = along.mT @ np.linalg.solve(rows @ rows.mT + np.eye(count), along)
                parts[batch] = inner[:, [0, 0, 1], [0, 1, 1]]
        return parts


class _DetectionMap(FittedRenderer):
    """Each pixel's score against the background of its own segment."""

    needs_fit = True

    def __init__(
        self,
        opened: Input,
        target: Any,
        subtract_mean: bool,
        pixel_noise: bool | None,
        model: ModelLike | None,
    ) -> None:
        source, cube = opened.as_strips(), opened.as_cube()
        if isinstance(cube, DecodedCube):
            cube.warn_of_damage()
        if model is None and source.layout.n_pixels < _PIXELS_PER_BAND * cube.shape[2]:
            logging.getLogger("cppca").warning(
                "The source has too few pixels to be its own background, so the scores say little; "
                "give a model from `fit`."
            )
        super().__init__(FittedDecoder(source, DecoderOptions(model=model)), 1, np.float32)
        if target is None and subtract_mean:
            raise InputError("There is no target to subtract the mean from; give one.")
        if pixel_noise is None:  # Only a lossy stream is its own source of strips.
            pixel_noise = isinstance(source, StreamReader) or not self._sensor.invertible
        self.cube, self._subtract_mean, self._pixel_noise = cube, subtract_mean, pixel_noise
        target = per_band(target, "target", cube.shape[2], cube.metadata.nanometres())
        self._target = None if target is None else _check_target(target, cube.shape[2])
        weights = self._sensor.weights
        self._weights = np.ones(cube.shape[2]) if weights is None else weights
        #: By strip: how many pixels have a score, the highest, and its row and column.
        self._summaries: dict[int, tuple[int, float, tuple[int, int]]] = {}

    def summarise(self) -> tuple[int, float, tuple[int, int]]:
        """The count of scores, the highest and its pixel. A map with none is an error."""
        if not self._summaries:
            raise InputError(
                "No pixel can be scored: the source has no valid pixels that differ"
                + ("" if self._target is None else " in any band where the target is not 0")
                + ". Check its no-data value and its list of bad bands."
            )
        strips = [self._summaries[index] for index in sorted(self._summaries)]
        _, highest, pixel = max(strips, key=lambda summary: summary[1])
        return sum(summary[0] for summary in strips), highest, pixel

    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        segment, key = job.segment, (job.segment, strip.projection)
        if (detector := self._tables.get(key, lambda: self._make_detector(*key))) is None:
            out[:] = np.nan
            return
        unmeasured = self._unmeasured(strip, segment.varying)
        scores = detector.score(strip, unmeasured, pixel_noise=self._pixel_noise)
        if unmeasured is not None:
            scores[unmeasured.pixels[(unmeasured.missing == segment.varying).all(axis=1)]] = np.nan
        out[:, 0] = convert(scores, self.dtype)
        if count := int(np.count_nonzero(~np.isnan(out))):
            row, column = divmod(int(np.nanargmax(out)), self.cube.shape[1])
            self._summaries[index] = count, float(np.nanmax(out)), (strip.first_row + row, column)

    def _make_detector(self, segment: Segment, projection: Projection) -> Detector | None:
        """None if there is nothing to score by."""
        background = segment.model
        if self._target is None:
            return Detector(background, projection, None) if segment.varying.any() else None
        if (unknown := np.flatnonzero(np.isnan(self._target) & segment.varying)).size:
            raise InputError(
                f"The target is NaN or infinite in band {unknown[0]}; give a number for each band "
                "that holds data, and 0 where the target adds nothing."
            )
        target = self._target * self._weights - (background.mean if self._subtract_mean else 0)
        target = np.where(segment.varying, target, 0)
        largest = np.abs(target).max()
        return Detector(background, projection, target / largest) if largest else None

    def _unmeasured(self, strip: Strip, varying: Array) -> Unmeasured | None:
        """What was set aside in the bands that count: a strong target may be among it."""
        aside, cube = strip.aside, self.cube
        n_rows, n_columns = strip.assignment.shape
        constant = aside.constant_bands[varying[aside.constant_bands]]
        if not (aside.positions.size or len(aside.fills) or constant.size):
            return None
        held = np.zeros((n_rows * n_columns, len(varying)), bool)
        held[np.ix_(strip.assignment.ravel() != UNSENSED, constant)] = True
        held[np.flatnonzero(aside.labels)] = held.ravel()[aside.positions] = True
        samples = np.zeros(held.shape, cube.dtype)
        replace(aside, tables=None).restore(samples, None)
        held &= varying
        block = samples.reshape(n_rows, n_columns, -1)
        invalid = cube.validity.invalid_mask(strip.first_row, block)
        invalid = aside.tables.with_dead(invalid, block.shape) if aside.tables else invalid
        missing = held & (invalid is not None and invalid.reshape(held.shape))
        known = held & ~missing

        wanted = held.any(axis=1) & (strip.assignment.ravel() != UNSENSED)
        whole = _kept_whole(aside, n_columns, len(varying))
        values = np.where(known[whole], samples[whole], np.nan)
        # A spectrum with one value in every band marks missing data, and gets no score.
        wanted[whole] = np.fmax.reduce(values, axis=1) > np.fmin.reduce(values, axis=1)
        pixels = np.flatnonzero(wanted)
        light = aside.tables.to_light(block).reshape(held.shape) if aside.tables else samples
        true = np.where(known[pixels], light[pixels], np.nan) * self._weights
        return Unmeasured(pixels, true, missing[pixels]) if pixels.size else None


def _kept_whole(aside: SetAside, n_columns: int, n_bands: int) -> Array:
    """The pixels that were set aside whole, less borders.

    One spectrum repeated inside the image may be a pasted target; at its side, it is a border.
    """
    repeated = aside.labels.copy()
    if repeated.size:
        repeated[aside.positions // n_bands] = 0
    sides = repeated.reshape(-1, n_columns)[:, [0, -1]]
    return np.flatnonzero((aside.labels > 0) & ~np.isin(repeated, sides[sides > 0]))


def _check_target(target: Any, n_bands: int) -> Array:
    """The target as floats, with NaN where it has no value."""
    values = real_array("target", target)
    if values.size != n_bands or n_bands not in (*values.shape, 1):
        raise InputError(
            f"The target has {values.size} values and the source {n_bands} bands; give one "
            "spectrum with a value for each band, resampled to the source's wavelengths."
        )
    values = values.astype(np.float64).ravel()
    values[is_invalid(values) | np.ma.getmaskarray(target).ravel()] = np.nan
    if not np.nan_to_num(values).any():
        raise InputError("The target is 0 or NaN in every band; give what it adds to a spectrum.")
    return values
