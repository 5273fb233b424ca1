"""The lesser and the greater of two floats in one instruction, where `min` and `max` take three.

If either is NaN, the result is the second.
"""

from typing import TypeVar

import numpy as np

from cppca.stream.v2.compiled import kernel

Real = TypeVar("Real", float, np.float32)


@kernel
def smaller(a: Real, b: Real) -> Real:
    return a if a < b else b


@kernel
def larger(a: Real, b: Real) -> Real:
    return a if a > b else b
