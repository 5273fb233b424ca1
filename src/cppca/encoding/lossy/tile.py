"""Rows, or their measurements, to the payload of a lossy tile."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cppca.arrays import Array, convert, precision_for
from cppca.cube.validity import Validity
from cppca.encoding.lossy.planes import pack_planes
from cppca.encoding.scoring import TileCost, sum_errors, sum_signal
from cppca.screening.aside import SetAside, screen, screen_light
from cppca.sensing.strips import UNSENSED, Strip, measure_strip
from cppca.stream.fields import Fields, raw
from cppca.stream.v2.aside import pack_aside
from cppca.stream.v2.entropy.series import pack_changes
from cppca.stream.v2.error_map import error_blocks, pack_errors
from cppca.stream.v2.lossy.basis import to_planes, to_spectra
from cppca.stream.v2.lossy.tile import CENTRE_PARTS, UNIT_CODES, pack_tile, unpack_flagged, widened
from cppca.stream.v2.setup import LossySetup

# Saturated samples may take as many bytes as a tile's planes, and this many more.
_SATURATED_BYTES = 16


@dataclass(frozen=True, eq=False)
class LossyEncoder:
    """All that a worker needs."""

    setup: LossySetup
    #: None if the input is measurements already.
    validity: Validity | None
    #: What stands in for a band that has no valid sample in a tile.
    typical: Array
    #: The largest magnitude in the sample, and its largest value, at which a sensor may saturate.
    peak: float
    ceiling: float
    #: (measurements,): squared error in a spectrum per unit of squared error in each plane.
    gains: Array
    flagged_step: float

    def code(
        self, rows: range, columns: range, data: Array | Strip, step: float
    ) -> tuple[bytes, TileCost]:
        """`data` is the tile's samples, or its measurements."""
        setup, validity, usual = self.setup, self.validity, self.setup.pattern(rows, columns)
        block, signal, errors, extremes = None, None, None, np.zeros(0)
        if isinstance(data, Strip):
            strip = data.expressed_in(setup.projection, np.dtype(precision_for(self.peak, step)))
        else:
            assert validity
            block = np.ascontiguousarray(data)
            invalid = validity.invalid_mask(rows.start, block)
            spectra, aside = self.screen(block, invalid, columns)
            signal = sum_signal(block, invalid, aside)
            if len(spectra) == len(aside.constants) // block.shape[2] == 1:
                # All of a lone pixel is set aside. As fill it needs no planes, so it fits a packet.
                aside = SetAside(aside.constants[None], np.ones(1, np.uint8))
            measured = signal.ordinary.counts > 0
            measured[aside.flagged_bands] = measured[aside.constant_bands] = False
            extremes = np.append(signal.ordinary.lows[measured], signal.ordinary.highs[measured])
            # A tile may lie far beyond the sample.
            precision = precision_for(max(self.peak, np.abs(extremes).max(initial=0) / 16), step)
            strip = self._measure(rows.start, spectra, aside, usual.copy(), precision)

        planes, sensed = pack_planes(strip.values, step), strip.assignment != UNSENSED
        flagged, aside = self._pack_flagged(strip.aside, usual.shape)
        if block is not None and extremes.size:
            aside = self._limited(aside, block, extremes, len(planes.payload))
        values = widened(planes.decoded, planes.step, strip.projection)
        distortion = planes.errors / max(1, strip.n_sensed)
        decoded = replace(strip, values=values, aside=aside, distortion=distortion)

        blocks = error_blocks(*sensed.shape)
        if block is not None and validity and setup.sensor.invertible:
            out = np.empty_like(block)
            to_spectra(decoded, setup.sensor, validity, out.reshape(-1, block.shape[2]))
            errors, error_map = sum_errors(block, out, validity.bad_bands)
        else:  # Spectra need a decoder's fit, so their errors are estimated from the planes'.
            gaps = np.array(strip.vectors.T, order="C")
            gaps[: values.shape[2]] -= planes.decoded.reshape(sensed.size, -1).T
            squares = np.square(gaps, out=gaps)
            squares *= sensed.ravel()
            error_map = np.bincount(blocks.ravel(), self.gains.astype(gaps.dtype) @ squares)
            distortion = squares.sum(axis=1).astype(np.float64) / max(1, strip.n_sensed)
            decoded = replace(decoded, distortion=distortion)
        error = float(error_map.sum())
        if strip.coding_errors is not None:  # What completing a camera's values left.
            error_map += np.bincount(blocks[sensed], strip.coding_errors[sensed], error_map.size)
        coded = pack_errors(error_map, sensed) + planes.payload + flagged
        payload = pack_tile(decoded, usual, setup.layout, planes.step, coded)
        return payload, TileCost(step, len(payload), strip.n_sensed, error, signal, errors)

    def screen(self, block: Array, invalid: Array | None, columns: range) -> tuple[Array, SetAside]:
        """The spectra that the sensor measures, and what is set aside."""
        assert self.validity
        tables, bad_bands = self.setup.tables_at(columns), self.validity.bad_bands
        invalid = tables.with_dead(invalid, block.shape) if tables else invalid
        spectra, aside = screen(block, invalid, bad_bands, self.typical)
        if not tables:
            return spectra, aside
        light = tables.to_light(spectra.reshape(block.shape)).reshape(spectra.shape)
        if aside.labels.size:  # Fill may be anything, so a sensed pixel stands in.
            light[aside.labels > 0] = light[aside.labels.argmin()]
        unmeasured = np.append(aside.constant_bands, bad_bands)
        light[:, unmeasured] = self.typical[unmeasured]
        missing = np.zeros(light.shape, bool)
        missing.ravel()[aside.positions] = True
        light, found = screen_light(light, missing)
        return light, replace(_with_samples(aside, block, found), tables=tables)

    def _measure(
        self, first_row: int, spectra: Array, aside: SetAside, pattern: Array, precision: type[Any]
    ) -> Strip:
        """Screened spectra, in the setup's basis."""
        sensor, projection = self.setup.sensor, self.setup.projection
        if not sensor.invertible:
            matrices = self._matrices[precision]
            return measure_strip(first_row, spectra, aside, pattern, projection, matrices)
        planes = to_planes(spectra, sensor, projection, precision)
        fill = np.flatnonzero(aside.labels)
        planes[:, fill], pattern.ravel()[fill] = 0, UNSENSED
        images = planes.T.reshape(*pattern.shape, -1)
        return Strip(first_row, images, pattern, projection, None, aside)

    @cached_property
    def _matrices(self) -> dict[Any, Array]:
        double = self.setup.sensor.weighted(self.setup.projection.matrices)
        return {np.float64: double, np.float32: np.ascontiguousarray(double, np.float32)}

    def _pack_flagged(self, aside: SetAside, shape: tuple[int, ...]) -> tuple[bytes, SetAside]:
        """The bytes of bands flagged bad, and `aside` with the values that they decode to."""
        if not aside.flagged_bands.size:
            return b"", aside
        values, finest = aside.flagged, 1 / 8 if self.setup.layout.dtype.kind != "f" else 0
        centres, units = values.mean(axis=0), values.std(axis=0) * max(self.flagged_step, 1e-9)
        # No finer than the cube's type or a double resolves, and never 0.
        units = np.maximum(units, finest + 1e-13 * np.abs(centres)) + 1e-300
        codes = np.rint(UNIT_CODES * np.log2(units))
        units = 2.0 ** (codes / UNIT_CODES)
        parts = np.rint(CENTRE_PARTS * centres / units)
        centres = parts / CENTRE_PARTS * units
        payload = raw(np.array([values.min(), values.max()]), "f8")
        payload += pack_changes(codes) + pack_changes(parts)
        payload += pack_planes(((values - centres) / units).reshape(*shape, -1), 1.0).payload
        decoded = unpack_flagged(Fields(payload), shape, aside.flagged_bands, brief=True)
        return payload, replace(aside, flagged=decoded)

    def _limited(self, aside: SetAside, block: Array, extremes: Array, n_bytes: int) -> SetAside:
        """Keep decoded samples within the tile's range, and saturated ones at its top."""
        low, high = convert(np.array([extremes.min(), extremes.max()]), block.dtype)
        aside = replace(aside, limits=(low.item(), high.item()))
        if high < self.ceiling:
            return aside
        saturated = np.flatnonzero(block == high)
        if high > self.ceiling and len(saturated) == 1:  # The sample just missed the brightest one.
            return aside
        kept = _with_samples(aside, block, saturated)
        more, less = (len(pack_aside(each, block.shape, block.dtype)) for each in (kept, aside))
        return kept if more - less <= n_bytes + _SATURATED_BYTES else aside


def _with_samples(aside: SetAside, block: Array, positions: Array) -> SetAside:
    positions = np.union1d(aside.positions, positions)
    return replace(aside, positions=positions, samples=block.take(positions))
