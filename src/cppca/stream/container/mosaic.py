"""Decoded tiles as the one strip that a decoder expects."""

from collections.abc import Sequence

import numpy as np

from cppca.arrays import Array
from cppca.screening.aside import SetAside
from cppca.sensing.layout import Layout
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.strips import Strip


def join_tiles(
    tiles: Sequence[Strip], places: Sequence[range], layout: Layout, nodata: float | None
) -> Strip:
    """Tiles of the same rows, at these columns. The pixels of any others are no-data."""
    if len(places[0]) == layout.n_columns:
        return tiles[0]
    first, grid = tiles[0], (len(tiles[0].values), layout.n_columns)
    n_planes = max(tile.values.shape[2] for tile in tiles)
    values = np.zeros((*grid, n_planes), np.result_type(*(tile.values for tile in tiles)))
    assignment, errors = np.full(grid, UNSENSED, first.assignment.dtype), np.zeros(grid)
    numbers = np.arange(grid[0] * grid[1]).reshape(grid)
    for tile, place in zip(tiles, places, strict=True):
        columns = slice(place.start, place.stop)
        values[:, columns, : tile.values.shape[2]] = tile.values
        assignment[:, columns], errors[:, columns] = tile.assignment, tile.coding_errors
    weights = [tile.n_sensed + 1e-9 for tile in tiles]  # Never all 0.
    distortion = np.average([np.asarray(tile.distortion) for tile in tiles], 0, weights)
    pixels = [numbers[:, place.start : place.stop].ravel() for place in places]
    aside = _join_asides([tile.aside for tile in tiles], pixels, numbers.size, layout, nodata)
    return Strip(first.first_row, values, assignment, first.projection, distortion, aside, errors)


def _join_asides(
    asides: list[SetAside], pixels: list[Array], n_pixels: int, layout: Layout, nodata: float | None
) -> SetAside:
    """`pixels` are the numbers that each tile's pixels have in the strip."""
    n_bands, dtype = layout.n_bands, layout.dtype
    fills = {np.full(n_bands, nodata or 0, dtype).tobytes(): 1}
    labels = np.ones(n_pixels, np.int32)
    flagged_bands = np.unique(np.concatenate([aside.flagged_bands for aside in asides]))
    flagged = np.zeros((n_pixels, len(flagged_bands)))
    # A band is constant only if it has one value in every tile that has a sensed pixel.
    constants = [
        set(zip(a.constant_bands, map(np.generic.tobytes, a.constants.astype(dtype)), strict=True))
        for a in asides
        if not (a.labels.size and a.labels.all())
    ]
    common = sorted(set.intersection(*constants)) if constants else []
    constant_bands = np.array([band for band, _ in common], np.int64)
    positions, samples = [], []
    for aside, own in zip(asides, pixels, strict=True):
        numbers = [fills.setdefault(f.tobytes(), len(fills) + 1) for f in aside.fills.astype(dtype)]
        labels[own] = np.array([0, *numbers])[aside.labels] if numbers else 0
        columns = np.searchsorted(flagged_bands, aside.flagged_bands)
        flagged[np.ix_(own, columns)] = aside.flagged.reshape(len(own), -1)
        local, sensed = ~np.isin(aside.constant_bands, constant_bands), own[labels[own] == 0]
        positions.append(np.add.outer(sensed * n_bands, aside.constant_bands[local]).ravel())
        samples.append(np.tile(aside.constants[local], len(sensed)).astype(dtype))
        pixel, band = np.divmod(aside.positions, n_bands)
        positions.append(own[pixel] * n_bands + band)
        samples.append(aside.samples.astype(dtype))
    limits = [aside.limits for aside in asides if aside.limits]
    return SetAside(
        np.frombuffer(b"".join(fills), dtype).reshape(-1, n_bands),
        labels,
        constant_bands,
        np.frombuffer(b"".join(value for _, value in common), dtype),
        np.concatenate(positions),
        np.concatenate(samples),
        flagged_bands,
        flagged,
        limits=(min(low for low, _ in limits), max(high for _, high in limits)) if limits else None,
        tables=asides[0].tables,
    )
