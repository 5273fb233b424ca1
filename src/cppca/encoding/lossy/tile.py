"""Rows, or their measurements, to the payload of a lossy tile."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array, convert
from cppca.encoding.acquisition import Acquisition, precision_for
from cppca.encoding.lossy.basis import WATER_LEVEL
from cppca.encoding.lossy.shortlist import MARGIN, Shortlist
from cppca.encoding.scoring import ErrorSums, SignalSums, find_misses
from cppca.screening.aside import SetAside
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.strips import Strip
from cppca.stream.v2.aside import pack_aside
from cppca.stream.v2.error_map import error_blocks, pack_errors
from cppca.stream.v2.lossy.planes import CodedPlanes, pack_planes
from cppca.stream.v2.lossy.spectra import to_planes, to_spectra
from cppca.stream.v2.lossy.tile import pack_flagged, pack_tile, widened
from cppca.stream.v2.setup import LossySetup

# Saturated samples may take as many bytes as a tile's planes, and this many more.
_SATURATED_BYTES = 16
# Odd pixels that a shortlist's planes miss may take this share of those planes' bytes.
_ODD_SHARE = 0.15


class StripCost(NamedTuple):
    step: float
    size: int
    n_sensed: int
    #: The squared error that coding adds to the ordinary samples.
    error: float
    #: None without the original, and the misses also if they depend on a decoder's fit.
    survey: SignalSums | None = None
    misses: ErrorSums | None = None
    #: Whether it needed more planes than its shortlist, and so says little of its neighbours.
    unusual: bool = False


class _Original(NamedTuple):
    """A tile's samples, and what screening them found."""

    first_row: int
    block: Array
    spectra: Array
    aside: SetAside
    survey: SignalSums
    #: (2, bands): the least and the greatest sample of each band that is measured.
    ranges: Array
    precision: type[np.floating[Any]]


class _Coded(NamedTuple):
    #: As a reader gets it.
    strip: Strip
    #: The bytes of its planes and flagged bands, and the step in them.
    planes: bytes
    step: float
    #: The squared error in each block of the error map.
    errors: Array
    misses: ErrorSums | None = None
    unusual: bool = False


@dataclass(frozen=True, eq=False)
class StripEncoder:
    """All that a worker needs."""

    setup: LossySetup
    #: How spectra are measured; None if the input is measurements already.
    acquisition: Acquisition | None
    #: The largest magnitude in the sample, and its largest value, at which a sensor may saturate.
    peak: float
    ceiling: float
    #: (measurements,): squared error in a spectrum per unit of squared error in each plane.
    gains: Array
    flagged_step: float
    #: None if every plane is computed.
    shortlist: Shortlist | None

    def code(
        self, rows: range, columns: range, data: Array | Strip, step: float
    ) -> tuple[bytes, StripCost]:
        """`data` is the tile's samples, or its measurements."""
        setup, usual, survey = self.setup, self.setup.pattern(rows, columns), None
        if isinstance(data, Strip):
            precision = np.dtype(precision_for(self.peak, step))
            coded = self._code_measurements(data.expressed_in(setup.projection, precision), step)
        else:
            assert self.acquisition
            original = self._examine(rows.start, np.ascontiguousarray(data), step)
            first_row, _, spectra, aside, survey, _, working = original
            if setup.sensor.invertible:
                coded = self._code_spectra(original, usual.copy(), step)
            else:
                strip = self.acquisition.measure(first_row, spectra, aside, usual.copy(), working)
                coded = self._code_measurements(strip, step, original)
        strip, errors = coded.strip, coded.errors
        error_map = pack_errors(errors, strip.assignment != UNSENSED)
        payload = pack_tile(strip, usual, setup.layout, coded.step, error_map, coded.planes)
        figures = strip.n_sensed, float(errors.sum()), survey, coded.misses, coded.unusual
        return payload, StripCost(step, len(payload), *figures)

    def _examine(self, first_row: int, block: Array, step: float) -> _Original:
        assert self.acquisition
        validity = self.acquisition.validity
        marked = validity.invalid_mask(first_row, block)
        spectra, aside = self.acquisition.screen(block, marked)
        survey = SignalSums.of(block, marked, aside)
        measured = survey.ordinary.counts > 0
        measured[aside.flagged_bands] = measured[aside.constant_bands] = False
        ranges = np.array([survey.ordinary.lows[measured], survey.ordinary.highs[measured]])
        # A strip may lie far beyond the sample.
        precision = precision_for(max(self.peak, np.abs(ranges).max(initial=0) / 16), step)
        return _Original(first_row, block, spectra, aside, survey, ranges, precision)

    def _code_measurements(
        self, strip: Strip, step: float, original: _Original | None = None
    ) -> _Coded:
        """The errors are estimated from those of the planes, since spectra need a decoder's fit."""
        planes = pack_planes(strip.values, step)
        sensed, blocks = strip.assignment != UNSENSED, error_blocks(*strip.assignment.shape)
        gaps = strip.values[sensed]
        gaps[:, : planes.decoded.shape[2]] -= planes.decoded[sensed]
        squares = np.square(gaps, dtype=np.float64)
        errors = np.bincount(blocks[sensed], squares @ self.gains, blocks[-1, -1] + 1)
        strip = replace(strip, distortion=squares.sum(axis=0) / max(1, len(squares)))
        return _Coded(*self._as_read(strip, planes, original), planes.step, errors)

    def _code_spectra(self, original: _Original, assignment: Array, step: float) -> _Coded:
        """With every band. A shortlist's planes are tried first, and all if those fail."""
        assert self.acquisition
        sensor, projection, validity = (
            self.setup.sensor,
            self.setup.projection,
            self.acquisition.validity,
        )
        first_row, block, spectra, aside, _, _, precision = original
        fill, shortlist = np.flatnonzero(aside.labels), self.shortlist
        assignment.ravel()[fill] = UNSENSED
        everything, variances = np.arange(sensor.n_bands), np.zeros(sensor.n_bands)
        numbers, faint, unusual = everything, 0.0, False
        if shortlist:
            glance = spectra[shortlist.glance(assignment != UNSENSED)]
            seen = to_planes(glance, sensor, projection, everything, precision)
            (numbers, variances), faint = shortlist.choose(seen), shortlist.weakest / MARGIN
        while True:
            values = to_planes(spectra, sensor, projection, numbers, precision)
            values[:, fill] = 0
            images = values.T.reshape(*assignment.shape, -1)
            planes = pack_planes(images, step, faint=faint, numbers=numbers)
            variances[numbers] = planes.errors / max(1, assignment.size - len(fill))
            strip = Strip(first_row, images, assignment, projection, variances, aside)
            strip, data = self._as_read(strip, planes, original)
            to_spectra(
                strip, sensor, validity.nodata, decoded := np.empty(spectra.shape, block.dtype)
            )
            misses, errors = find_misses(block, decoded.reshape(block.shape), validity)
            coded = _Coded(strip, data, planes.step, errors, misses)
            if not shortlist or len(numbers) == len(everything):
                return coded._replace(unusual=unusual)
            if self._worst_error(coded) <= (limit := shortlist.limit(WATER_LEVEL * step**2)):
                return coded
            coded = self._with_odd_pixels(coded, block, decoded, limit)
            if self._worst_error(coded) <= limit:
                return coded
            numbers, unusual = everything, True

    def _with_odd_pixels(self, coded: _Coded, block: Array, decoded: Array, limit: float) -> _Coded:
        """Set aside the pixels with an error over `limit`, if there are few enough to afford."""
        assert self.acquisition
        pixels, validity, aside = (
            block.reshape(decoded.shape),
            self.acquisition.validity,
            coded.strip.aside,
        )
        blocks, most = error_blocks(*block.shape[:2]).ravel(), limit * self.gains.sum()
        # In blocks that are near the limit too, since a feature may straddle them.
        suspects = np.flatnonzero((coded.errors / np.bincount(blocks) > most / 4)[blocks])
        with np.errstate(invalid="ignore"):
            gaps = np.delete(
                pixels[suspects] - decoded[suspects].astype(float), validity.bad_bands, axis=1
            )
        odd = suspects[np.nansum(np.square(gaps), axis=1) > most]
        if pixels[odd].nbytes > _ODD_SHARE * len(coded.planes):
            return coded
        listed = np.add.outer(odd * block.shape[2], np.arange(block.shape[2]))
        positions, decoded[odd] = np.union1d(aside.positions, listed), pixels[odd]
        aside = replace(aside, positions=positions, samples=pixels.take(positions))
        misses, errors = find_misses(block, decoded.reshape(block.shape), validity)
        return coded._replace(strip=replace(coded.strip, aside=aside), errors=errors, misses=misses)

    def _worst_error(self, coded: _Coded) -> float:
        """The greatest mean squared error of a band or of a block, in weighted units."""
        assert coded.misses and self.acquisition
        bands = coded.misses.bands / self.setup.sensor.importance / max(1, coded.strip.n_sensed)
        sizes = np.bincount(error_blocks(*coded.strip.assignment.shape).ravel())
        worst_band = np.delete(bands, self.acquisition.validity.bad_bands).max()
        return float(max(worst_band, (coded.errors / sizes).max() / self.gains.sum()))

    def _as_read(
        self, strip: Strip, planes: CodedPlanes, original: _Original | None
    ) -> tuple[Strip, bytes]:
        """The strip that a reader gets, and the bytes of its planes and flagged bands."""
        grid, dtype = strip.assignment.shape, self.setup.layout.dtype
        flagged, aside = pack_flagged(strip.aside, grid, dtype, self.flagged_step)
        if original and original.ranges.size:
            aside = _limited(original, aside, self.ceiling, len(planes.payload))
        values = widened(planes.decoded, planes.step, strip.projection)
        return replace(strip, values=values, aside=aside), planes.payload + flagged


def _limited(original: _Original, aside: SetAside, ceiling: float, n_bytes: int) -> SetAside:
    """Keep decoded samples within the tile's range, and saturated ones at its top."""
    block, ranges = original.block, original.ranges
    low, high = convert(np.array([ranges.min(), ranges.max()]), block.dtype)
    aside = replace(aside, limits=(low.item(), high.item()))
    if high < ceiling:
        return aside
    saturated = np.flatnonzero(block == high)
    if high > ceiling and len(saturated) == 1:  # The sample just missed the brightest one.
        return aside
    positions = np.union1d(aside.positions, saturated)
    kept = replace(aside, positions=positions, samples=block.ravel()[positions])
    sizes = block[..., 0].size, block.shape[2], block.dtype
    extra = len(pack_aside(kept, *sizes)) - len(pack_aside(aside, *sizes))
    return kept if extra <= n_bytes + _SATURATED_BYTES else aside
