"""The lesser and the greater of two floats in one instruction, where `min` and `max` take three.

If either is NaN, the result is the second.
"""

from typing import TypeVar

import numpy as np

from cppca.stream.jit import loop

Real = TypeVar("Real", float, np.float32)


@loop
def smaller(a: Real, b: Real) -> Real:
    return a if a < b else b


@loop
def larger(a: Real, b: Real) -> Real:
    return a if a > b else b
