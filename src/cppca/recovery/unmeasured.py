"""Sums over what a strip set aside, which no fit uses but means and SNRs count."""

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import is_invalid
from cppca.screening.aside import SetAside
from cppca.sensing.moments import NOTHING, Moments


def scenery(aside: SetAside, n_bands: int) -> Moments:
    """The pixels whose fill is no marker: it has a shape, or is in the range of the other samples.

    Invalid samples count as 0.
    """
    total = NOTHING
    for label, fill in enumerate(aside.fills, start=1):
        valid = ~is_invalid(fill)
        ordinary = aside.limits is not None and aside.limits[0] <= fill[0] <= aside.limits[1]
        if ordinary or np.unique(fill[valid]).size > 1:
            count = int(np.count_nonzero(aside.labels == label))
            total += Moments(count, np.where(valid, fill, 0).astype(float), np.zeros(n_bands))
    return total


def band_sums(aside: SetAside, sensed: Array, n_bands: int) -> Array:
    """(3, bands): the count, sum and summed square of the values of constant and flagged bands."""
    sums, count = np.zeros((3, n_bands)), np.count_nonzero(sensed)
    valid = ~is_invalid(aside.constants)
    constants = aside.constants[valid].astype(np.float64)
    sums[:, aside.constant_bands[valid]] = count * constants ** np.arange(3)[:, None]
    if aside.flagged_bands.size:
        values = aside.flagged[sensed].astype(np.float64)
        sums[:, aside.flagged_bands] = [(values**power).sum(axis=0) for power in range(3)]
    return sums
