"""Find what is not scene: fill, by its copies; markers, by a gap in the values; and spikes.

A marker such as −9999 may fill most of a strip, and then no neighbour can be trusted. So markers
are found first, among the distinct values, where each counts once.

Spikes are found by a Hampel filter on residuals. A few bands of a pixel are predicted from the
pixel on either side and from the median spectrum, and the least residual counts. One sample that
stands out is a spike; a jump that lasts is a garbled pixel. Fires, absorption lines and noisy
bands pass, because a neighbour shares them or they are no sharper than what surrounds them.
"""

import numpy as np

from cppca.arrays import Array, as_bits, spread_out

# NumPy reduces rows of this many samples three times as fast as single spectra.
_WIDE_ROW = 4096
# The gap before markers, in spans of the ordinary values: before a few of them, as −9999 is from
# reflectances, and before any number. Bright objects taper off, and leave no such gap.
_FEW_MARKERS, _GAP_TO_FEW, _GAP_TO_MANY = 3, 0.5, 100
# Fewer distinct values than this are classes or low counts, among which gaps are natural.
_FEWEST_LEVELS = 12
# An odd step between bands is this many central spreads from the usual one: 7.5 σ of normal
# noise. A smaller share of a band's range, or of the level, does less harm than its bytes would.
_SPREADS, _OF_RANGE, _OF_LEVEL = 4.5, 0.08, 1 / 3
# Tuned to pass clean scenes: how far a spike exceeds the roughness around it, and a jump the
# steps beside it and the least that is odd. The window's median survives three faults.
_OVER_ROUGHNESS, _OVER_BESIDE, _OVER_LEAST, _WINDOW = 4, 3, 2, 7
# With fewer bands, real spectra jump too. More garbled pixels than this share are the scene's own.
_FEWEST_BANDS_TO_GARBLE, _MOST_GARBLED = 16, 0.002
# A value that this many spikes share is a fault's own, and may add this many times their number.
_FEWEST_REPEATS, _MOST_GROWTH = 6, 4
# These bound the time that a clean strip takes: the samples that show a gap, the pixels that show
# what is usual, and the extremes that are probed. The last bounds the memory of a search.
_GAP_SAMPLES, _USUAL_PIXELS, _PROBED_EXTREMES, _SAMPLES_AT_ONCE = 1024, 32, 3, 1 << 17
# Fill is this many copies of a spectrum, since resampled scenes repeat each a few times. They
# touch a side of the strip, or are this share of it: the second, if few bands repeat by chance.
_FEWEST_COPIES, _INNER_SHARE, _SHARE_WITH_FEW_BANDS = 8, 0.02, 0.05
# For speed, candidates are the commonest few of some pixels, compared by a hash of some bands.
_MOST_CANDIDATES, _SAMPLED_PIXELS, _HASHED_BANDS = 8, 256, 8
_HASH = np.uint64(0x9E3779B97F4A7C15) ** np.arange(_HASHED_BANDS, dtype=np.uint64)


def band_extremes(pixels: Array) -> Array:
    """(2, bands): the least and greatest of contiguous (pixels, bands), NaN in a band with one."""
    n_pixels, n_bands = pixels.shape
    together = min(n_pixels, max(1, _WIDE_ROW // n_bands))
    wide = pixels[: n_pixels - n_pixels % together].reshape(-1, together * n_bands)
    last = pixels[-together:].ravel()
    low, high = np.minimum(wide.min(axis=0), last), np.maximum(wide.max(axis=0), last)
    return np.array([low.reshape(-1, n_bands).min(axis=0), high.reshape(-1, n_bands).max(axis=0)])


def distinct(values: Array) -> Array:
    """In order. With counts, NumPy sorts, which is several times as fast as its hash table."""
    return np.unique(values, return_counts=True)[0]


def find_markers(pixels: Array, bands: Array, extremes: Array) -> Array | None:
    """A mask of the markers in some `bands` of (pixels, bands), or None if there are none."""
    few = pixels[:: len(pixels) * len(bands) // _GAP_SAMPLES | 1]
    levels = np.unique(np.concatenate([few, extremes], dtype=np.float64).take(bands, axis=1))
    gaps = levels[1:] - levels[:-1]
    # A marker may have hidden nearly all other values from so few samples.
    hidden = 1 < len(gaps) < _FEWEST_LEVELS and gaps.max() > _FEWEST_LEVELS * gaps.min()
    if not bands.size or (not hidden and len(_ordinary(levels)) == len(levels)):
        return None
    ordinary = _ordinary(distinct(pixels.take(bands, axis=1)))
    far: Array = (pixels < ordinary[0]) | (pixels > ordinary[-1])
    counts, chosen = np.count_nonzero(far, axis=0), np.isin(np.arange(far.shape[1]), bands)
    # A band that is often out there, with values of its own, is merely in other units.
    for band in np.flatnonzero(chosen & (counts > len(pixels) / 4)):
        n_levels = len(np.unique(pixels[far[:, band], band]))
        chosen[band] = counts[band] < len(pixels) and n_levels <= _FEW_MARKERS
    return far & chosen if counts[chosen].any() else None


def far_constants(constants: Array, others: Array, *, surely: bool) -> Array:
    """Which constant bands hold a marker, given the extremes of the `others`."""
    low, high, values = float(others.min()), float(others.max()), constants.astype(np.float64)
    gap = (_GAP_TO_MANY if surely else _GAP_TO_FEW) * (high - low)
    return np.asarray(np.maximum(low - values, values - high) > gap)


def _ordinary(levels: Array) -> Array:
    """Those of some sorted distinct values that no wide gap cuts off from their middle."""
    count, middle, kept = len(levels), len(levels) // 2, []
    needed = np.full(count - middle - 1, float(_GAP_TO_MANY))
    needed[-_FEW_MARKERS:] = _GAP_TO_FEW if count >= _FEWEST_LEVELS else _GAP_TO_MANY
    for values in (-levels[::-1].astype(np.float64), levels.astype(np.float64)):
        # The span starts past any markers at the other end.
        spans = values[middle:-1] - values[max(count // 10, min(_FEW_MARKERS, middle // 2))]
        wide = np.flatnonzero(values[middle + 1 :] - values[middle:-1] > needed * spans)
        kept.append(middle + wide[0] + 1 if wide.size else count)
    return levels[count - kept[0] : kept[1]]


def find_spikes(pixels: Array, bands: Array, extremes: Array, probe: Array) -> Array | None:
    """A mask of the spikes and garbled pixels in some `bands` of (pixels, bands), or None.

    For speed, there is no search unless the pixels in `probe` or at odd extremes hold one.
    """
    if len(pixels) < _USUAL_PIXELS // 4 or len(bands) < 3:
        return None
    search = _SpikeSearch(pixels, bands)
    if not any(map(len, search.among(np.append(probe, search.odd_extremes(extremes))))):
        return None
    parts = np.array_split(np.arange(len(pixels)), pixels.size // _SAMPLES_AT_ONCE + 1)
    spikes, garbled = map(np.concatenate, zip(*map(search.among, parts), strict=True))
    mask = np.zeros(pixels.shape, bool)
    mask.put(spikes, True)
    # Stuck values, one for dead and one for hot, count too in the bands where they are rarest.
    values, counts = np.unique(pixels[mask], return_counts=True)
    for index in np.argsort(-counts, kind="stable")[: min(2, (counts >= _FEWEST_REPEATS).sum())]:
        same = pixels == values[index]
        sizes = np.count_nonzero(same, axis=0)
        order = bands[np.argsort(sizes[bands], kind="stable")]
        rare = order[np.cumsum(sizes[order]) <= _MOST_GROWTH * counts[index]]
        mask[:, rare] |= same[:, rare]
    mask[garbled] |= len(garbled) <= 2 + _MOST_GARBLED * len(pixels)  # One slip garbles two.
    return mask


class _SpikeSearch:
    """What is usual in some bands of a strip, and the residuals of its pixels."""

    def __init__(self, pixels: Array, bands: Array) -> None:
        self._pixels, self._bands = pixels, bands
        count = min(_USUAL_PIXELS, len(pixels))
        usual = self._spectra(spread_out(count, len(pixels))).T.copy()
        least, most = np.sort(usual[1:] - usual[:-1]).T[[count // 5, -1 - count // 5]]
        self._low, self._median, self._high = np.sort(usual).T[[1, count // 2, -2]]
        ranges = np.sort(self._high - self._low).astype(np.float64)
        #: The root mean square of the bands' ranges, which the strong ones set.
        self._range = float(ranges @ ranges / len(ranges)) ** 0.5
        leeway = _SPREADS * (most - least) + _OF_RANGE * float(ranges[len(ranges) // 2])
        leeway = np.maximum(leeway, np.minimum(_OF_LEVEL * self._low[1:], self._range))
        leeway += _SPREADS * (pixels.dtype.kind != "f")  # Counts differ by a few anyway.
        #: The usual step from each band to the next, if any, and how far one may differ from it.
        self._step, self._leeway = np.full((2, len(bands)), np.inf, usual.dtype)
        self._step[:-1], self._step[-1], self._leeway[:-1] = (least + most) / 2, 0, leeway

    def odd_extremes(self, extremes: Array) -> Array:
        """The pixels whose extremes stand out most from those of the next band."""
        steps = np.diff(extremes.take(self._bands, axis=1).astype(np.float64)) - self._step[:-1]
        excess = (np.abs(steps) - self._leeway[:-1] / 2).ravel()  # Extremes vary less than pixels.
        places = np.argsort(-excess)[: min(_PROBED_EXTREMES, np.count_nonzero(excess > 0))]
        side, band = np.divmod(places, steps.shape[1])
        # The odd one is the lower of two least values, or the higher of two greatest.
        band = self._bands[band + ((steps.take(places) > 0) == side)]
        return np.asarray((self._pixels.T[band] == extremes[side, band, None]).argmax(axis=1))

    def among(self, numbers: Array) -> tuple[Array, Array]:
        """Among these pixels, the positions of spikes and the numbers of garbled pixels."""
        spectra, n_bands = self._spectra(numbers), len(self._bands)
        # For speed, residuals are worked out only around odd steps, from `band` to the next.
        odd = spectra.copy()
        odd.ravel()[:-1] -= spectra.ravel()[1:]
        odd += self._step
        row, band = np.divmod(np.flatnonzero(np.abs(odd, out=odd) > self._leeway), n_bands)
        if not row.size or not self._range:
            return row[:0], row[:0]
        ends = spectra[row, [band, band + 1]]
        least = np.minimum(_OF_LEVEL * ends.max(axis=0), self._range)
        if not (large := odd[row, band] > least).any():
            return row[:0], row[:0]
        row, band, ends = row[large], band[large], ends[:, large]
        least, pixel = np.maximum(least[large], self._leeway[band]), numbers[row]
        width, each = min(_WINDOW, n_bands), np.arange(len(row))
        start = np.clip(band - width // 2, 0, n_bands - width)
        at = band - start
        residuals = self._residuals(pixel, start[:, None] + np.arange(width), at)

        # Roughness is the largest residual or odd step but for a few, which spikes may have made.
        sizes, nearby = np.abs(residuals).min(axis=0), np.sort(np.abs(residuals))[..., width - 3]
        rows, inverse = np.unique(row, return_inverse=True)
        overall = np.sort(odd[rows, :-1])[inverse, max(0, n_bands - 2 - max(2, n_bands // _WINDOW))]
        rough = _OVER_ROUGHNESS * np.maximum(overall, nearby.min(axis=0))
        peak = at + (sizes[each, at + 1] > sizes[each, at])
        spike = sizes[each, peak] > np.maximum(least, rough)
        positions = pixel * self._pixels.shape[1] + self._bands[start + peak]

        # A garbled pixel jumps abruptly, by half the range, to a level well outside it.
        steps = np.pad(np.abs(np.diff(residuals)).min(axis=0), ((0, 0), (1, 1)))
        before, jump, after = steps[each, [at, at + 1, at + 2]]
        beyond = np.maximum(self._low[[band, band + 1]] - ends, ends - self._high[[band, band + 1]])
        garbled = jump > np.maximum(_OVER_LEAST * least, _OVER_BESIDE * np.maximum(before, after))
        garbled &= (jump > self._range / 2) & (beyond.max(axis=0) > self._range / 4) & ~spike
        return positions[spike], np.unique(pixel[garbled & (n_bands >= _FEWEST_BANDS_TO_GARBLE)])

    def _residuals(self, pixel: Array, window: Array, at: Array) -> Array:
        """(6, pixels, window), about their medians: from three guides, as they are and scaled."""
        beside = np.clip(pixel + np.array([[0], [-1], [1]]), 0, len(self._pixels) - 1)
        guides = self._pixels[beside[..., None], self._bands[window]].astype(np.float64)
        own, guides[0] = guides[0].copy(), self._median[window]
        # A neighbour with the very same value `at` the step is stuck too, and no guide.
        stuck = (guides == own)[:, np.arange(len(at)), [at, at + 1]].any(axis=1)
        guides = np.where(stuck[..., None], guides[0], guides)
        level, levels = _median(own), _median(guides)
        alike = (level * levels > 0) & (np.abs(level) < 1e6 * np.abs(levels))  # Or it overflows.
        gains = np.divide(level, levels, out=np.zeros(levels.shape), where=alike)
        residuals = own - np.concatenate([guides, gains * guides])
        return np.asarray(residuals - _median(residuals))

    def _spectra(self, numbers: Array) -> Array:
        spectra = self._pixels.take(numbers, axis=0)
        if len(self._bands) < spectra.shape[1]:
            spectra = spectra.take(self._bands, axis=1)
        return spectra.astype(np.promote_types(spectra.dtype, np.float32), copy=False)


def _median(values: Array) -> Array:
    return np.sort(values)[..., values.shape[-1] // 2, None]


class Fills:
    """At most `most` fill spectra of (pixels, bands), and each pixel's label, as in `SetAside`."""

    def __init__(self, pixels: Array, n_columns: int, most: int) -> None:
        self._room = most - 1  # One label is kept for void pixels that are all unlike.
        self._pixels, bits = pixels, as_bits(pixels)
        n_pixels, n_bands = pixels.shape
        self.spectra: list[Array] = []
        self.labels = np.zeros(n_pixels, np.uint8)
        #: The pixels that differ from their fill, whose samples must be listed.
        self.strays = np.zeros(0, np.int64)
        many_bands = n_bands >= _HASHED_BANDS
        fewest = max(_FEWEST_COPIES, 0 if many_bands else int(n_pixels * _SHARE_WITH_FEW_BANDS))
        for candidate in _candidates(bits, n_columns, many_bands):
            if self.labels[candidate] or len(self.spectra) == self._room:
                continue
            spectrum = bits[candidate]
            alike = (bits[:, n_bands // 2] == spectrum[n_bands // 2]) & (self.labels == 0)
            copies = self._copies(candidate, np.flatnonzero(alike))
            at_side = ((copies + 1) % n_columns <= 1).any()
            repeated = len(copies) >= max(fewest, 0 if at_side else int(n_pixels * _INNER_SHARE))
            if repeated or (many_bands and (spectrum == spectrum[0]).all()):
                self._add(pixels[candidate], copies)

    def include(self, void: Array) -> None:
        """Label the pixels numbered in `void`, which have no valid sample."""
        while void.size and len(self.spectra) < self._room:
            copies = self._copies(void[len(void) // 2], void)
            self._add(self._pixels[copies[0]], copies)
            void = void[self.labels[void] == 0]
        if void.size:
            self._add(np.zeros_like(self._pixels[0]), void)
            self.strays = void

    def _copies(self, pixel: int, among: Array) -> Array:
        bits = as_bits(self._pixels)
        return np.compress((bits[among] == bits[pixel]).all(axis=1), among)

    def _add(self, spectrum: Array, members: Array) -> None:
        self.spectra.append(spectrum)
        self.labels[members] = len(self.spectra)


def _candidates(bits: Array, n_columns: int, many_bands: bool) -> list[int]:
    """Pixels that may be fill: flat ones, and those four times as common as others in a sample."""
    n_pixels, n_bands = bits.shape
    hashed = np.arange(_HASHED_BANDS) * (n_bands - 1) // (_HASHED_BANDS - 1)
    seen = np.zeros(n_pixels, bool)
    seen[:: n_pixels // _SAMPLED_PIXELS | 1] = True
    if n_columns > 1:
        seen[::n_columns] = seen[n_columns - 1 :: n_columns] = True
    sample = np.flatnonzero(seen)
    keys = bits.take(sample[:, None] * n_bands + hashed) @ _HASH
    found, ordered = [], np.sort(keys)
    if (ordered[3:] == ordered[:-3]).any():
        _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
        usual = len(sample) / len(counts) if len(counts) > _MOST_CANDIDATES else 1
        common = np.argsort(-counts, kind="stable")[:_MOST_CANDIDATES]
        found += sample[firsts[common[counts[common] >= 4 * usual]]].tolist()
    if many_bands and (flat := np.flatnonzero(bits[:, 0] == bits[:, -1])).size:
        for band in hashed[1:-1]:
            flat = flat[bits[flat, band] == bits[flat, 0]]
        found += flat[np.unique(bits[flat, 0], return_index=True)[1][:_MOST_CANDIDATES]].tolist()
    return found
