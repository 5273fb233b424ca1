"""Choose the integers that stand for coefficients. A decoder only multiplies them by the step."""

from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.v1.distributions import class_profile
from cppca.stream.v1.entropy import BLOCK, size_classes

#: A plane whose variance is under this many squared steps is not worth transforming.
FAINT = 0.14
# Squared steps of error that one bit is worth.
_BIT_PRICE = 0.115
# Rounding towards zero saves more in bits than it costs in error, except in strong planes.
_WEAK_ROUNDING, _STRONG_ROUNDING = 0.38, 0.48


class Quantised(NamedTuple):
    #: (planes, blocks, 64)
    values: Array
    #: (planes, blocks)
    classes: Array
    #: (planes,): the summed squared error, in steps.
    errors: Array


def quantise(coefficients: Array, *, thrifty: bool = True) -> Quantised:
    """Round (planes, blocks, 64) coefficients that are in units of the step.

    If `thrifty`, a block that would cost more bits than its accuracy is worth becomes zeros.
    """
    energies = np.vecdot(coefficients, coefficients)
    typical = np.sqrt(np.sort(energies, axis=1)[:, energies.shape[1] // 2] / BLOCK)
    rounding = np.interp(typical, (1.5, 6), (_WEAK_ROUNDING, _STRONG_ROUNDING))
    magnitudes = np.abs(coefficients)
    values = magnitudes + rounding.astype(coefficients.dtype)[:, None, None]
    np.floor(values, out=values)
    magnitudes -= values
    errors = np.vecdot(magnitudes, magnitudes)
    means = values @ np.full(BLOCK, 1 / BLOCK, values.dtype)
    classes = size_classes(means)
    np.copysign(values, coefficients, out=values)
    if thrifty:
        wasteful = energies - errors < _BIT_PRICE * BLOCK * np.interp(means, *class_profile())
        classes[wasteful], values[wasteful] = 0, 0
        errors = np.where(wasteful, energies, errors)
    return Quantised(values, classes, errors.sum(axis=1, dtype=np.float64))
