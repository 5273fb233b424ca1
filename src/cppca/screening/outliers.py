"""Samples that leap out of their spectrum: hot samples, dead detector elements, garbled pixels.

A sample is suspect if the step to it from the next band is far outside the usual ones. It is
cleared if a witness shows the same feature, at any brightness: the pixel on either side, or the
median spectrum. Real features pass that way, and so do pixels that are rough all over.
"""

import math
from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array

_GLIMPSE = 32
_FEWEST_PIXELS, _FEWEST_BANDS = 8, 3
# One pixel in about this many is looked at before the whole strip is.
_PROBE_STRIDE = 16
# Bands whose extreme pixel joins that probe.
_MOST_EXTREMES = 3
# Usual steps are those of the middle three fifths of the pixels, and this many times that width
# to either side: 7.5 σ of normal noise.
_WIDTHS = 4
# A spike under this share of a usual band's range does less harm than its bytes would.
_LEAST_SPIKE = 0.08
# A spike is also this share of the level around it, or else as large as the strong bands' range.
# Instruments' lesser faults, such as a converter's missing codes, are too common to list.
_LEAST_SHARE = 1 / 3
# How many times larger a spike is than the other steps in its pixel, and in the bands around it.
_OVER_PIXEL, _OVER_WINDOW, _WINDOW = 4, 3, 7
# A garbled pixel has one step that is this many times the leeway, and the steps on either side.
# With few bands, real spectra have such steps too.
_OVER_LEEWAY, _OVER_BESIDE, _FEWEST_GARBLED_BANDS = 2, 3, 16
# More of them than two, and one pixel in this many, are a feature of the scene.
_RARITY = 500
# Faults' own values: how many, how often spikes must show one, and how far that may spread.
_MOST_FAULTS, _FEWEST_REPEATS, _MOST_GROWTH = 2, 6, 4
_MOST_GAIN = 1e6
_SAMPLES_AT_ONCE = 1 << 17
_BESIDE = np.array([[0], [-1], [1]])


def find_spikes(pixels: Array, bands: Array, low: Array, high: Array, probe: Array) -> Array | None:
    """A mask of the spikes in some `bands` of (pixels, bands), or None if there are none.

    Garbled pixels are masked whole. A strip is cleared if there are none among the pixels
    numbered in `probe`, or in those that stand out in the bands' extremes, `low` and `high`.
    """
    if len(pixels) < _FEWEST_PIXELS or len(bands) < _FEWEST_BANDS:
        return None
    usual = _Usual.of(pixels, bands)
    if not usual.finds_any(np.append(probe, usual.extremes(low, high, alone=True))):
        return None
    # Spikes that the probe missed are few, and matter only where they widen a band's range.
    many = usual.finds_any(probe)
    numbers = np.arange(len(pixels)) if many else usual.extremes(low, high, alone=False)
    mask, garbled = np.zeros(pixels.shape, bool), []
    size = max(1, _SAMPLES_AT_ONCE // len(bands))
    for start in range(0, len(numbers), size):
        positions, whole = usual.judge(numbers[start : start + size])
        mask.put(positions, True)
        garbled += whole.tolist()
    _add_repeats(pixels, bands, mask)
    if len(garbled) <= 2 + len(pixels) // _RARITY:
        mask[garbled] = True
    return mask if mask.any() else None


def _add_repeats(pixels: Array, bands: Array, mask: Array) -> None:
    """Mask the other samples that hold a value which many spikes share, such as 0 or 4095.

    Bands in which it is common are left alone, since there it is part of the scene.
    """
    values, counts = np.unique(pixels[mask], return_counts=True)
    for index in np.argsort(-counts, kind="stable")[:_MOST_FAULTS]:
        if counts[index] >= _FEWEST_REPEATS:
            places = np.flatnonzero(pixels == values[index])
            band = places % pixels.shape[1]
            sizes = np.bincount(band, minlength=pixels.shape[1])
            order = bands[np.argsort(sizes[bands], kind="stable")]
            rare = order[np.cumsum(sizes[order]) <= _MOST_GROWTH * counts[index]]
            mask.put(places[np.isin(band, rare)], True)


def probe_pixels(n_rows: int, n_columns: int) -> Array:
    """Pixels spread over a strip, with one in every column, where a bad element must show."""
    strides = range(min(n_rows, _PROBE_STRIDE), 0, -1)
    return np.arange(0, n_rows * n_columns, next(s for s in strides if math.gcd(s, n_columns) == 1))


@dataclass(frozen=True, eq=False)
class _Usual:
    """What most pixels of a strip are like, in the bands that are examined."""

    pixels: Array
    bands: Array
    #: (2, bands): the range of all pixels but a few.
    limits: Array
    median: Array
    #: The root mean square of the bands' ranges, which the strong ones set.
    reach: float
    #: The usual step from each band to the next, if any, and how far one may differ from it.
    step: Array
    leeway: Array

    @classmethod
    def of(cls, pixels: Array, bands: Array) -> "_Usual":
        count = min(_GLIMPSE, len(pixels))
        # Golden-ratio offsets, so that no column is seen more than its share.
        places = np.arange(count) + np.arange(count) * 0.618034 % 1
        glimpse = _spectra(pixels, (places * (len(pixels) / count)).astype(int), bands).T.copy()
        steps = glimpse[1:] - glimpse[:-1]
        steps.sort()
        glimpse.sort()
        lows, highs = glimpse[:, 1], glimpse[:, -2]
        ranges = np.sort(highs - lows).astype(np.float64)
        reach = math.sqrt(ranges @ ranges / len(ranges))
        least, most = steps[:, count // 5], steps[:, -1 - count // 5]
        leeway = (_WIDTHS + 0.5) * (most - least) + _LEAST_SPIKE * float(ranges[len(ranges) // 2])
        level = _LEAST_SHARE * np.minimum(lows[1:], lows[:-1])
        leeway = np.maximum(leeway, np.minimum(level, reach))
        if pixels.dtype.kind != "f":
            leeway += _WIDTHS  # Counts that hardly vary still differ by one or two.
        step, leeway = (
            np.append((least + most) / 2, lows.dtype.type(0)),
            np.append(leeway, lows.dtype.type(np.inf)),
        )
        return cls(
            pixels, bands, glimpse[:, [1, -2]].T, glimpse[:, count // 2], reach, step, leeway
        )

    def extremes(self, low: Array, high: Array, *, alone: bool) -> Array:
        """The pixels near any band's abrupt extreme, or `alone` those at the most abrupt few."""
        edges = np.array([low[self.bands], high[self.bands]], self.step.dtype)
        steps = (edges[:, 1:] - edges[:, :-1] - self.step[:-1]) * [[-1], [1]]
        outward = np.zeros(edges.shape)
        outward[:, 1:] = np.maximum(steps - self.leeway[:-1], 0)
        outward[:, :-1] += np.maximum(-steps - self.leeway[:-1], 0)
        found = np.zeros(len(self.pixels), bool)
        order = np.argsort(-outward.ravel())[: np.count_nonzero(outward)]
        for place in order[: _MOST_EXTREMES if alone else None].tolist():
            side, band = divmod(place, len(self.bands))
            column = np.ascontiguousarray(self.pixels[:, self.bands[band]])
            if alone:
                found[column.argmax() if side else column.argmin()] = True
            else:
                halfway = (edges[side, band] + self.median[band]) / 2
                found |= column >= halfway if side else column <= halfway
        return np.flatnonzero(found)

    def finds_any(self, numbers: Array) -> bool:
        return any(part.size for part in self.judge(numbers))

    def judge(self, numbers: Array) -> tuple[Array, Array]:
        """Among these pixels, the positions of spikes and the numbers of garbled pixels."""
        if not self.reach:
            return numbers[:0], numbers[:0]
        spectra = _spectra(self.pixels, numbers, self.bands)
        # One run over all the samples is quicker than one for each pixel.
        odd, samples = np.empty_like(spectra), spectra.ravel()
        odd[-1, -1] = 0
        np.subtract(samples[1:], samples[:-1], out=odd.ravel()[:-1])
        odd -= self.step
        np.abs(odd, out=odd)
        places = np.flatnonzero(odd > self.leeway)
        size, level = odd.take(places), np.minimum(samples[places], samples[places + 1])
        places = places[size > np.minimum(_LEAST_SHARE * level, self.reach)]
        if places.size:
            places = places[self._unshared(numbers, places)]
        if not places.size:
            return places, places
        row, first = np.divmod(places, len(self.bands))
        rows, inverse = np.unique(row, return_inverse=True)
        # The roughest steps but a few, which spikes may have made.
        rank = max(0, len(self.bands) - 2 - max(2, len(self.bands) // 7))
        roughness = np.sort(odd[rows, :-1])[inverse, rank]
        size, pixel = odd[row, first], numbers[row]
        ends, spiked = first[:, None] + [0, 1], np.zeros((len(row), 2), bool)
        if (sharp := np.flatnonzero(size > _OVER_PIXEL * roughness)).size:
            least = np.maximum(self.leeway[first], _OVER_PIXEL * roughness)[sharp].repeat(2)
            found = self._stick_out(pixel[sharp].repeat(2), ends[sharp].ravel(), least)
            spiked[sharp] = found.reshape(-1, 2)
        huge = size > np.maximum(self.reach / 2, _OVER_LEEWAY * self.leeway[first])
        leaps = np.flatnonzero(
            huge & ~spiked.any(axis=1) & (len(self.bands) >= _FEWEST_GARBLED_BANDS)
        )
        if leaps.size:
            leaps = leaps[self._leap(pixel[leaps], first[leaps])]
        positions = pixel[:, None] * self.pixels.shape[1] + self.bands[ends]
        return positions[spiked], np.unique(pixel[leaps])

    def _unshared(self, numbers: Array, places: Array) -> Array:
        """Whether neither neighbour has half of each odd step, which clears most real ones."""
        row, first = np.divmod(places, len(self.bands))
        beside = np.clip(numbers[row] + _BESIDE, 0, len(self.pixels) - 1)
        beside *= self.pixels.shape[1]
        before, after = (self.pixels.take(beside + self.bands[first + end]) for end in (0, 1))
        odd = after.astype(self.step.dtype) - before - self.step[first]
        stuck = (before[1:] == before[0]) | (after[1:] == after[0])
        unshared: Array = (stuck | (odd[1:] / odd[0] < 0.5)).all(axis=0)
        return unshared

    def _witnessed(self, pixel: Array, window: Array) -> tuple[Array, Array]:
        """Some bands of each pixel, and the same of its witnesses: (3, pixels, bands)."""
        beside = np.clip(pixel + _BESIDE, 0, len(self.pixels) - 1)
        values = self.pixels.take(beside[..., None] * self.pixels.shape[1] + self.bands[window])
        values = values.astype(np.float64)
        own, values[0] = values[0].copy(), self.median[window]
        return own, values

    def _stick_out(self, pixel: Array, band: Array, least: Array) -> Array:
        """Whether each sample stands off from the bands around it, unlike any witness's."""
        width = min(_WINDOW, len(self.bands))
        start = np.clip(band - width // 2, 0, len(self.bands) - width)
        own, witnesses = self._witnessed(pixel, start[:, None] + np.arange(width))
        sample = ..., np.arange(len(band)), band - start
        # A neighbour with the very same value is stuck in the same way.
        witnesses = np.where((witnesses[sample] == own[sample])[..., None], witnesses[0], witnesses)
        gains = _gain(_middle(own), _middle(witnesses))
        differences = own - np.concatenate([witnesses, gains * witnesses])
        excess = np.abs(differences - _middle(differences))
        around = np.sort(excess)[..., max(0, width - 3)].min(axis=0)
        level = np.minimum(_LEAST_SHARE * np.abs(_middle(own)[:, 0]), self.reach)
        least = np.maximum(np.maximum(least, level), _OVER_WINDOW * around)
        found: Array = excess[sample].min(axis=0) > least
        return found

    def _leap(self, pixel: Array, first: Array) -> Array:
        """Whether each step is huge, abrupt, to an odd level, and unlike any witness's."""
        window = np.clip(first[:, None] + [-1, 0, 1, 2], 0, len(self.bands) - 1)
        own, witnesses = self._witnessed(pixel, window)
        low, high = self.limits[:, window]
        outside = np.maximum(low - own, own - high).max(axis=1) > self.reach / 4
        witnesses = np.where((witnesses == own).all(axis=2, keepdims=True), witnesses[0], witnesses)
        gains = _gain(own.sum(axis=1, keepdims=True), witnesses.sum(axis=2, keepdims=True))
        differences = own - np.concatenate([witnesses, gains * witnesses])
        before, across, after = np.abs(np.diff(differences)).min(axis=0).T
        least = np.maximum(self.reach / 2, _LEAST_SHARE * np.abs(own).max(axis=1))
        found: Array = outside & (
            across > np.maximum(least, _OVER_BESIDE * np.maximum(before, after))
        )
        return found


def _spectra(pixels: Array, numbers: Array, bands: Array) -> Array:
    spectra = pixels.take(numbers, axis=0)
    spectra = spectra if len(bands) == pixels.shape[1] else spectra.take(bands, axis=1)
    return spectra.astype(np.promote_types(pixels.dtype, np.float32), copy=False)


def _middle(values: Array) -> Array:
    return np.sort(values)[..., values.shape[-1] // 2, None]


def _gain(level: Array, witness: Array) -> Array:
    """How much brighter a pixel is than its witness, or 0 if that has no meaning."""
    alike = (level * witness > 0) & (np.abs(level) < _MOST_GAIN * np.abs(witness))
    gains: Array = np.divide(level, witness, out=np.zeros(witness.shape), where=alike)
    return gains
