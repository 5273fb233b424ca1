"""The decoder's steps in order, on tiles of bounded size, as a correction to the Wiener filter."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive import edges, mixture, spatial, twins
from cppca.recovery.adaptive.device import Tensor, find_device
from cppca.recovery.adaptive.posterior import Component, Tile
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.strips import Strip

#: Pixels farther away than this add next to nothing.
HALO = 4
_TILE_SAMPLES = 1 << 23
_FEWEST_PIXELS = 50
# How far each round moves the prediction. Full steps would echo a pixel's noise back to it.
_PACES = (1.0, 0.7, 0.7)
_REFITS = 2
# How many times over the random directions must span the spectrum. With fewer, neighbours were
# measured much alike, and share the errors that they are meant to reveal.
_LEAST_REDUNDANCY = 3
# With more learned axes than this, a correction is mostly chance.
_MOST_LEARNED_SHARE = 0.85
# A relative squared error that single precision cannot improve on.
_NEGLIGIBLE = 1e-9
# A pixel whose variance is this many times the model's is half left to the Wiener filter.
_OUTLIER = 30


def refine(strip: Strip, model: Gaussian, device: str) -> Array:
    """Spectra as (pixels, bands). Those of unsensed pixels mean nothing."""
    processor = find_device(device)
    spectra = model.filter(strip.projection).apply(strip).reshape(*strip.assignment.shape, -1)
    unknown = model.residual_variances(strip.projection).sum(axis=1).mean()
    n_partitions, n_bands, n_measurements = strip.projection.matrices.shape
    n_learned = strip.projection.n_learned
    redundancy = n_partitions * (n_measurements - n_learned) / max(1, n_bands - n_learned)
    # One column is how samples with no spatial layout are held.
    spatially = spectra.shape[1] > 1 and redundancy >= _LEAST_REDUNDANCY
    probing = redundancy >= 1 and n_learned < _MOST_LEARNED_SHARE * n_measurements
    if probing and unknown > _NEGLIGIBLE * np.trace(model.covariance):
        for (rows, own_rows), (columns, own_columns) in _tiles(*spectra.shape):
            span = rows, columns
            part = replace(strip, values=strip.values[span], assignment=strip.assignment[span])
            if part.n_sensed >= _FEWEST_PIXELS:
                correction = _correction(Tile(part, model, processor), spatially)
                spectra[span][own_rows, own_columns] += correction[own_rows, own_columns]
    return spectra.reshape(strip.assignment.size, -1)


def _tiles(n_rows: int, n_columns: int, n_bands: int) -> Iterator[tuple[tuple[slice, slice], ...]]:
    """For rows and for columns: each tile's span with its halo, and its own part of that."""
    n_pixels = _TILE_SAMPLES // n_bands
    height = min(n_rows, max(int(n_pixels**0.5), n_pixels // n_columns))
    return product(_spans(n_rows, height), _spans(n_columns, n_pixels // height))


def _spans(length: int, most: int) -> Iterator[tuple[slice, slice]]:
    count = -(-length // most)
    for start, stop in pairwise(length * index // count for index in range(count + 1)):
        first = max(0, start - HALO)
        yield slice(first, stop + HALO), slice(start - first, stop - first)


def _correction(tile: Tile, spatially: bool) -> Array:
    """What to add to the Wiener filter's spectra: (rows, cols, bands)."""
    prediction = tile.device.put(np.zeros((1, 1, tile.n_bands)))
    component = Component.standard(tile)
    if spatially:
        prediction, component = _predict(prediction, component)
        estimate = mixture.estimate(edges.lean(prediction, component), component)
        estimate = twins.pool(estimate, prediction, component)
    else:
        estimate = mixture.estimate(prediction, component)

    # The fits here discount an outlier, whereas the Wiener fit gave it a direction of its own.
    oddness = component.scales(component.innovations(tile.residuals(prediction))) / _OUTLIER
    # Learned axes leave little to gain and few probes to learn it from, so meet halfway.
    trust = (1 + tile.random_share) / 2 / (1 + tile.xp.clip(oddness, max=100.0) ** 4)
    change = tile.groups.take(trust * (estimate - tile.values @ tile.rows), tile.groups.slots)
    # Scaled, so that no unit of radiance is too large or too small for single precision.
    scale = np.abs(tile.root).max()
    spectra: Array = scale * tile.device.fetch(change @ tile.device.put(tile.root.T / scale))
    return spectra


def _predict(prediction: Tensor, component: Component) -> tuple[Tensor, Component]:
    """Take turns at predicting pixels from their neighbours and at fitting what that misses."""
    tile = component.tile
    for pace in _PACES:
        prediction = prediction + pace * (spatial.predict(prediction, component) - prediction)
        residuals = tile.residuals(prediction)
        for _ in range(_REFITS):
            component = component.refitted(component.innovations(residuals), tile.groups.weights)
    return prediction, component
