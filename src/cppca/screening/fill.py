"""Whole pixels that hold no scene: borders, gaps and other repeated or level spectra."""

import numpy as np

from cppca.arrays import Array, as_bits

_MOST_SUSPECTS = 8
_FEWEST_REPEATS = 8
_PROBE_BANDS = 8
_GLIMPSE = 256
_HASH = np.uint64(0x9E3779B97F4A7C15) ** np.arange(_PROBE_BANDS, dtype=np.uint64)


class Fills:
    """The fill spectra of (pixels, bands), and a label for each pixel, as `SetAside` has them.

    There are never more than `most`.
    """

    def __init__(self, pixels: Array, n_columns: int, most: int) -> None:
        self._room = most - 1  # One label is kept for void pixels that are all unlike.
        self._pixels, bits = pixels, as_bits(pixels)
        n_pixels, n_bands = pixels.shape
        self.spectra: list[Array] = []
        self.labels = np.zeros(n_pixels, np.uint8)
        #: The pixels that differ from their fill, whose samples must be listed.
        self.strays = np.zeros(0, np.int64)
        # Resampled scenes repeat every spectrum a few times, and few bands repeat by chance.
        many_bands = n_bands >= _PROBE_BANDS
        fewest = max(_FEWEST_REPEATS, 0 if many_bands else n_pixels // 20)
        for suspect in _suspects(bits, n_columns, many_bands):
            if self.labels[suspect] or len(self.spectra) == self._room:
                continue
            spectrum = bits[suspect]
            alike = (bits[:, n_bands // 2] == spectrum[n_bands // 2]) & (self.labels == 0)
            members = self._copies(suspect, np.flatnonzero(alike))
            at_edge = ((members + 1) % n_columns <= 1).any()
            repeated = len(members) >= fewest and (at_edge or len(members) >= n_pixels // 50)
            if repeated or (many_bands and (spectrum == spectrum[0]).all()):
                self._add(pixels[suspect], members)

    def include(self, void: Array) -> None:
        """Label the pixels numbered in `void`, which have no valid sample."""
        while void.size and len(self.spectra) < self._room:
            members = self._copies(void[len(void) // 2], void)
            self._add(self._pixels[members[0]], members)
            void = void[self.labels[void] == 0]
        if void.size:
            self._add(np.zeros_like(self._pixels[0]), void)
            self.strays = void

    def _copies(self, pixel: int, among: Array) -> Array:
        bits = as_bits(self._pixels)
        copies: Array = among[(bits[among] == bits[pixel]).all(axis=1)]
        return copies

    def _add(self, spectrum: Array, members: Array) -> None:
        self.spectra.append(spectrum)
        self.labels[members] = len(self.spectra)


def _suspects(bits: Array, n_columns: int, many_bands: bool) -> list[int]:
    """Pixels that may hold fill: those that recur in a glimpse of the strip, and level ones."""
    n_pixels, n_bands = bits.shape
    probes = np.arange(_PROBE_BANDS) * (n_bands - 1) // (_PROBE_BANDS - 1)
    seen = np.zeros(n_pixels, bool)
    seen[:: n_pixels // _GLIMPSE | 1] = True
    if n_columns > 1:
        seen[::n_columns] = seen[n_columns - 1 :: n_columns] = True
    glimpse = np.flatnonzero(seen)
    keys = bits.take(glimpse[:, None] * n_bands + probes) @ _HASH
    suspects: list[int] = []
    ordered = np.sort(keys)
    if (ordered[3:] == ordered[:-3]).any():
        _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
        usual = len(glimpse) / len(counts) if len(counts) > _MOST_SUSPECTS else 0
        common = np.argsort(-counts, kind="stable")[:_MOST_SUSPECTS]
        suspects += glimpse[firsts[common[counts[common] >= 4 * max(1, usual)]]].tolist()
    if many_bands and (level := np.flatnonzero(bits[:, 0] == bits[:, -1])).size:
        for probe in probes[1:-1]:
            level = level[bits[level, probe] == bits[level, 0]]
        firsts = np.unique(bits[level, 0], return_index=True)[1]
        suspects += level[firsts[:_MOST_SUSPECTS]].tolist()
    return suspects
