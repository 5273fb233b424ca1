"""Whole pixels that hold no scene: borders, gaps and other repeated or flat spectra."""

import numpy as np

from cppca.arrays import Array, as_bits

# Fill is this many copies of a spectrum, since resampled scenes repeat each a few times. They
# touch a side of the strip, or are this share of it: the second, if few bands repeat by chance.
_FEWEST_COPIES, _INNER_SHARE, _SHARE_WITH_FEW_BANDS = 8, 0.02, 0.05
# For speed, candidates are the commonest few of some pixels, compared by a hash of some bands.
_MOST_CANDIDATES, _SAMPLED_PIXELS, _HASHED_BANDS = 8, 256, 8
_HASH = np.uint64(0x9E3779B97F4A7C15) ** np.arange(_HASHED_BANDS, dtype=np.uint64)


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
