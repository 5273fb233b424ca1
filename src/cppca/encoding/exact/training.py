"""The pixels that a predictor is fitted to, or that noise is measured on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import is_invalid
from cppca.screening.aside import screen
from cppca.stream.v2.exact.holes import Holes, find_twins
from cppca.stream.v2.exact.pyramid import Pyramid, joined, patches, pyramid

# Twice this would make files 0.1% to 1% smaller, and the fit twice as slow. Up to twice this are
# used all the same if there are no more, since a fit to a whole cube suits its very pixels.
_USUAL_PIXELS = 6000
_MOST_SAMPLES = 1 << 21
_FEWEST_PIXELS = 1024


@dataclass(frozen=True, eq=False)
class TrainingPatches:
    #: (pixels, bands) in the stored type. Samples that are not live hold a likely value.
    spectra: Array
    #: (pixels, bands): true for the samples that would be predicted.
    live: Array
    order: Pyramid

    @classmethod
    def of(
        cls,
        blocks: Sequence[Array],
        nodata: float | None,
        marks: Sequence[Array | None] | None = None,
        tile_pixels: int = _USUAL_PIXELS,
    ) -> "TrainingPatches":
        """Patches from all over some (rows, cols, bands) blocks, no larger than a tile."""
        n_bands = blocks[0].shape[2]
        given = sum(block[..., 0].size for block in blocks)
        wanted = _USUAL_PIXELS * (2 if given <= 2 * _USUAL_PIXELS else 1)
        wanted = min(wanted, max(_FEWEST_PIXELS, _MOST_SAMPLES // n_bands))
        most = min(tile_pixels, wanted // 8)
        windows = [
            (number, window)
            for number, block in enumerate(blocks)
            for window in patches(block.shape, max(most, 64))
        ]
        spectra, live, orders, found = [], [], [], 0
        # The golden ratio spreads the first few evenly, however many turn out to be needed.
        for index in np.argsort(np.arange(len(windows)) * 0.6180339887 % 1):
            number, window = windows[index]
            patch, marked = blocks[number][window], marks[number] if marks else None
            if marked is not None:
                marked = np.broadcast_to(marked, blocks[number].shape)[window]
            patch = patch.astype(patch.dtype.newbyteorder("="), copy=False)
            pixels, aside = screen(
                patch,
                is_invalid(patch, nodata) | (marked is not None and marked),
                np.zeros(0, np.int64),
            )
            holes = Holes.of(aside, patch.shape, find_twins(pixels, aside, patch.shape[1]))
            if holes.pixels.all() and index:
                continue
            spectra.append(pixels)
            live.append(holes.live(n_bands))
            orders.append(pyramid(*patch.shape[:2]))
            found += int(np.count_nonzero(~holes.pixels))
            if found >= wanted or sum(map(len, live)) >= 4 * wanted:
                break
        all_spectra, all_live = np.concatenate(spectra), np.concatenate(live)
        _fill_gaps(all_spectra, all_live)
        return cls(all_spectra, all_live, joined(orders))


def _fill_gaps(spectra: Array, live: Array) -> None:
    """Screening has guessed single missing samples. Give the rest one of their band's values."""
    if live.all():
        return
    stand_ins = spectra[np.argmax(live, axis=0), np.arange(spectra.shape[1])]
    stand_ins[~live.any(axis=0)] = 0
    filled = np.where(live, spectra, stand_ins)
    likely = (spectra >= filled.min(axis=0)) & (spectra <= filled.max(axis=0))
    np.copyto(spectra, filled, where=~likely)
