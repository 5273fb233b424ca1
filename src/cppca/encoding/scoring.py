"""How far decoded samples are from the original ones, in sums that add up over strips."""

import math

import numpy as np

from cppca.arrays import Array
from cppca.sensing.screening import SetAside


def ordinary_sums(original: Array, decoded: Array, aside: SetAside, origin: Array) -> Array:
    """(4, bands): counts, sums and squares about `origin`, and squared errors.

    What was set aside does not count.
    """
    counted = np.ones(original.shape, bool)
    counted[:, aside.flagged_bands] = counted[:, aside.constant_bands] = False
    counted[np.flatnonzero(aside.labels)] = counted.ravel()[aside.positions] = False
    values, misses = np.zeros(counted.shape), np.zeros(counted.shape)
    np.subtract(original, origin, out=values, where=counted)
    np.subtract(original, decoded, out=misses, where=counted, dtype=np.float64)
    squares = (np.einsum("ij,ij->j", terms, terms) for terms in (values, misses))
    return np.array([np.count_nonzero(counted, axis=0), values.sum(axis=0), *squares])


def decibels(signal: float, error: float) -> float:
    return 10 * math.log10(signal / error) if signal and error else math.inf
