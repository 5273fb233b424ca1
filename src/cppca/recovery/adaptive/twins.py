"""Pool the measurements of adjacent pixels that hold the very same spectrum.

Nearest-neighbour resampling onto a map grid repeats spectra, and each copy is measured along
its own directions.
"""

import numpy as np

from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.groups import SIDES, Offset
from cppca.recovery.adaptive.posterior import Component
from cppca.sensing.partitions import UNSENSED

# The variance of the difference between twins, relative to that of a prediction's error.
_TOLERANCE = 1e-4
# Log odds against a pair: neighbours that are merely alike also beat the model's expectation.
_DOUBT = 8.0
# Twins get back more of their sensor noise than other pixels, so anomaly detectors single them
# out. This share of the correction brings 96% of its gain with 64% of its energy.
_SHARE = 0.8


def pool(estimate: Tensor, prediction: Tensor, component: Component) -> Tensor:
    """Correct `estimate` by what each pixel's twin measured, as far as it has one."""
    xp = component.tile.xp
    innovations = component.innovations(component.tile.residuals(prediction))
    energies = xp.vecdot(innovations, innovations)[..., None] + _TOLERANCE
    total, correction = 1.0, 0.0
    for side in SIDES:
        odds, change = _pair(side, estimate, energies, component)
        total, correction = total + odds, correction + odds * change
    return estimate + _SHARE * correction / total


def _pair(
    side: Offset, estimate: Tensor, energies: Tensor, component: Component
) -> tuple[Tensor, Tensor]:
    """The odds that the neighbour on this side is a twin, and the correction if it is."""
    tile = component.tile
    device, xp, groups = tile.device, tile.xp, tile.groups
    slots, partitions = groups.neighbours(side)
    # In a regular pattern, all of a group's neighbours on one side share a matrix.
    usual = np.arange(len(slots)), (partitions != UNSENSED).argmax(axis=1)
    paired = (partitions == partitions[usual][:, None]) & (partitions != UNSENSED)
    partners = device.put(slots[usual] // slots.shape[1], np.int64)
    whiteners, rows, plain_rows = (
        xp.take(matrices, partners, axis=0)
        for matrices in (component.whiteners, component.rows, tile.rows)
    )
    overlap = rows @ component.rows.mT
    unseen = device.put((1 + _TOLERANCE) * np.eye(tile.n_measurements), np.float64)
    factors = xp.linalg.cholesky(unseen - xp.astype(overlap @ overlap.mT, xp.float64))
    inverses = device.single(xp.linalg.inv(factors))
    misses = groups.take(tile.values, slots) - estimate @ plain_rows.mT
    misses = misses @ (inverses @ whiteners).mT

    # Twins share one unknown scale; other pixels have one each.
    together = (energies + xp.vecdot(misses, misses)[..., None]) / 2
    apart = xp.sqrt(energies * groups.take(energies, slots))
    volume = device.single(xp.sum(xp.log(xp.linalg.diagonal(factors)), axis=1))[:, None, None]
    evidence = tile.n_measurements * xp.log(apart / together) - volume - _DOUBT
    odds = xp.exp(xp.clip(evidence, -30.0, 30.0)) * device.put(paired[..., None])
    gains = inverses @ (rows - overlap @ component.rows) @ device.put(component.root.T)
    return odds, misses @ gains
