"""Rows, or their measurements, to the payload of a lossy tile."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.encoding.acquisition import Acquisition, precision_for
from cppca.encoding.scoring import Misses, Spread, Survey, find_misses
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Filter, Readout
from cppca.sensing.partitions import UNSENSED, convert
from cppca.sensing.screening import SetAside
from cppca.sensing.strips import Strip
from cppca.stream.v2.aside import pack_aside
from cppca.stream.v2.error_map import error_blocks, pack_errors
from cppca.stream.v2.planes import pack_planes
from cppca.stream.v2.setup import LossySetup
from cppca.stream.v2.tiles import pack_flagged, pack_tile, widened

# Saturated samples may take as many bytes as a tile's planes, and this many more.
_SATURATED_BYTES = 16


class StripCost(NamedTuple):
    step: float
    size: int
    n_sensed: int
    #: The squared error that coding adds to the ordinary samples.
    error: float
    #: None without the original, and the misses also if they depend on a decoder's fit.
    survey: Survey | None = None
    misses: Misses | None = None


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

    def code(
        self, rows: range, columns: range, data: Array | Strip, step: float
    ) -> tuple[bytes, StripCost]:
        """`data` is the tile's samples, or its measurements."""
        layout, usual = self.setup.layout, self.setup.pattern(rows, columns)
        precision = precision_for(self.peak, step)
        survey = misses = None
        if isinstance(data, Strip):
            strip = data.expressed_in(self.setup.projection, np.dtype(precision))
        else:
            assert self.acquisition
            data, rules = np.ascontiguousarray(data), self.acquisition.rules
            marked = rules.marked(rows.start, data)
            spectra, aside = self.acquisition.screen(data, marked)
            survey = Survey.of(data, rules.nodata, marked, aside)
            ranges = self._ranges(survey.ordinary, aside)
            # A strip may lie far beyond the sample.
            precision = precision_for(max(self.peak, np.abs(ranges).max(initial=0) / 16), step)
            strip = self.acquisition.measure(rows.start, spectra, aside, usual.copy(), precision)
        sensed = strip.assignment != UNSENSED
        planes = pack_planes(strip.values, step)
        flagged, aside = pack_flagged(strip.aside, usual.shape, layout.dtype, self.flagged_step)
        if not isinstance(data, Strip) and ranges.size:
            aside = self._limited(data, aside, ranges, len(planes.payload))
        distortion = planes.errors / max(1, strip.n_sensed)
        values = widened(planes.decoded, planes.step, strip.projection)
        coded = replace(strip, values=values, distortion=distortion, aside=aside)
        if not isinstance(data, Strip) and self.setup.sensor.invertible:
            decoded = self._inverse.apply(coded, np.empty(spectra.shape, layout.dtype))
            aside.restore(decoded, rules.nodata)
            misses, errors = find_misses(data, decoded.reshape(data.shape), rules)
        else:
            squares = strip.values[sensed]
            squares[:, : planes.decoded.shape[2]] -= planes.decoded[sensed]
            squares = np.square(squares, dtype=np.float64)
            coded = replace(coded, distortion=squares.sum(axis=0) / max(1, len(squares)))
            blocks = error_blocks(*usual.shape)
            errors = np.bincount(blocks[sensed], squares @ self.gains, blocks[-1, -1] + 1)
        payload = pack_tile(
            coded, usual, layout, planes.step, pack_errors(errors, sensed), planes.payload + flagged
        )
        cost = StripCost(step, len(payload), strip.n_sensed, float(errors.sum()), survey, misses)
        return payload, cost

    @staticmethod
    def _ranges(spread: Spread, aside: SetAside) -> Array:
        """(2, bands): the least and the greatest sample of each band that is measured."""
        measured = spread.counts > 0
        measured[aside.flagged_bands] = measured[aside.constant_bands] = False
        return np.array([spread.lows[measured], spread.highs[measured]])

    def _limited(self, block: Array, aside: SetAside, ranges: Array, n_bytes: int) -> SetAside:
        """Keep decoded samples within the tile's range, and saturated ones at its top."""
        low, high = convert(np.array([ranges.min(), ranges.max()]), block.dtype)
        aside = replace(aside, limits=(low.item(), high.item()))
        if high < self.ceiling:
            return aside
        saturated = np.flatnonzero(block == high)
        positions = np.union1d(aside.positions, saturated)
        kept = replace(aside, positions=positions, samples=block.ravel()[positions])
        sizes = block[..., 0].size, block.shape[2], block.dtype
        extra = len(pack_aside(kept, *sizes)) - len(pack_aside(aside, *sizes))
        return kept if extra <= n_bytes + _SATURATED_BYTES else aside

    @cached_property
    def _inverse(self) -> Filter:
        """What a decoder does when every band was measured."""
        readout = Readout.unweighted(self.setup.sensor.weights)
        return Gaussian.standard(self.setup.layout.n_bands).filter(self.setup.projection, readout)
