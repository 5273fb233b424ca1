"""The pixels that a predictor is fitted to, or that noise is measured on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.encoding.exact.tile import find_twins
from cppca.encoding.sample import Patches
from cppca.stream.v2.exact import pyramid
from cppca.stream.v2.exact.pyramid import TOP_TIER, Pyramid

# Smaller pieces would only slow the fit.
_LEAST_PIECE = 64


@dataclass(frozen=True, eq=False)
class TrainingPatches:
    """Patches as the coder would meet them, one after another."""

    #: (pixels, bands) in the stored type. Samples that are not live hold a likely value.
    spectra: Array
    #: (pixels, bands): true for the samples that would be predicted.
    live: Array
    order: Pyramid

    @classmethod
    def of(cls, runs: Sequence[Patches], tile_pixels: int) -> "TrainingPatches":
        """Cut into pieces no larger than a tile, since prediction is poorer near its edges."""
        spectra, live, orders = [], [], []
        for values, mask in _apart(runs):
            for window in pyramid.patches(values.shape, max(tile_pixels, _LEAST_PIECE)):
                n_rows, n_columns, n_bands = values[window].shape
                spectra.append(values[window].reshape(-1, n_bands))
                live.append(kept := mask[window].reshape(-1, n_bands).copy())
                whole = (kept == kept.any(axis=0)).all(axis=1)
                kept[find_twins(spectra[-1], whole, n_columns) >> 1] = False
                orders.append(pyramid.pyramid(n_rows, n_columns))
        all_spectra, all_live = np.concatenate(spectra), np.concatenate(live)
        _fill_gaps(all_spectra, all_live)
        return cls(all_spectra, all_live, _joined(orders))


def _apart(runs: Sequence[Patches]) -> Iterator[tuple[Array, Array]]:
    """Each patch's spectra and live samples. Those that are all fill count only if all are."""
    for run in [run for run in runs if run.sensed.any()] or runs[:1]:
        seams = np.flatnonzero(np.diff(run.columns) > 1) + 1
        yield from zip(np.hsplit(run.spectra, seams), np.hsplit(run.live, seams), strict=True)


def _fill_gaps(spectra: Array, live: Array) -> None:
    """Screening has stand-ins for single samples. Give the rest one of their band's values."""
    if live.all():
        return
    stand_ins = spectra[np.argmax(live, axis=0), np.arange(spectra.shape[1])]
    stand_ins[~live.any(axis=0)] = 0
    filled = np.where(live, spectra, stand_ins)
    likely = (spectra >= filled.min(axis=0)) & (spectra <= filled.max(axis=0))
    np.copyto(spectra, filled, where=~likely)


def _joined(parts: Sequence[Pyramid]) -> Pyramid:
    """One order for several patches, whose pixels are numbered one patch after another."""
    offsets = np.cumsum([0, *(len(part.pixels) for part in parts[:-1])]).tolist()
    passes = [np.repeat(np.arange(TOP_TIER + 1), np.diff(part.starts)) for part in parts]
    order = np.argsort(np.concatenate(passes), kind="stable")
    pixels = np.concatenate([part.pixels + at for part, at in zip(parts, offsets, strict=True)])
    neighbours = np.hstack([part.neighbours + at for part, at in zip(parts, offsets, strict=True)])
    places = np.ascontiguousarray(np.argsort(order)[neighbours[:, order]], np.uint32)
    return Pyramid(pixels[order], np.sum([part.starts for part in parts], axis=0), places)
