"""Checks of the numbers that users pass as options."""

import math
from numbers import Integral, Real

from cppca.errors import InputError


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """Return `value` if it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} is {value!r}; give a whole number from {low:,} to {high:,}.")
    return int(value)


def positive_number(name: str, value: object, high: float = math.inf) -> float:
    """Return `value` if it is a finite number above 0 and at most `high`."""
    real = isinstance(value, Real) and not isinstance(value, bool)
    number = float(value) if real else math.nan  # type: ignore[arg-type]
    if not (0 < number <= high and math.isfinite(number)):
        bound = f" and at most {high:g}" if math.isfinite(high) else ""
        raise InputError(f"{name} is {value!r}; give a number above 0{bound}.")
    return number
