"""Finding that samples are integers times a constant, so that they cost what the integers do."""

import numpy as np

from cppca.arrays import Array, trailing_zeros
from cppca.screening.outliers import distinct
from cppca.stream.v2.exact.levels import ON_LATTICE, Lattice

# Enough to show the smallest gap between values.
_SEARCHED_VALUES = 1 << 16
# A few values lie on some lattice by chance.
_FEWEST_VALUES = 8
# A formula may miss by this many of the largest value's last places.
_MOST_PLACES = 4
# A listed sample takes up to 30 bits, and a lattice saves at least one on every other.
_MOST_STRAYS = 1 / 32


def find_lattice(samples: Array) -> Lattice | None:
    """A lattice that some valid samples lie on, unless it is just that of their type."""
    values = distinct(samples[:: len(samples) // _SEARCHED_VALUES | 1])
    if len(values) < _FEWEST_VALUES:
        return None
    if samples.dtype.kind != "f":
        # The ends may have been clipped off the lattice.
        spacing = int(np.gcd.reduce(np.diff(values[1:-1]).astype(f"u{values.itemsize}")))
        usable = 1 < spacing < 1 << 53 and int(values[-1]) < 1 << 63
        return Lattice(float(int(values[1]) % spacing), float(spacing), 1.0) if usable else None

    place, exact = float(last_place(values, np.abs(values).max())), values.astype(np.float64)
    if not 2.0**-400 < place < 2.0**400:
        return None
    fitted = _fitted(values, place)
    if (exact / place % 1 == 0).all():
        spacing = int(np.gcd.reduce(np.diff(exact[1:-1] / place).astype(np.int64)))
        if not fitted or fitted.spacing < 1.5 * spacing * place:
            return Lattice(float(exact[1] % (spacing * place)), spacing * place, 1.0)
    return fitted


def find_strays(lattice: Lattice | None, samples: Array, valid: Array) -> Array | None:
    """Where valid samples lie off the lattice, if there are some, but few enough to list."""
    if not lattice:
        return None
    nearest = lattice.values(lattice.levels(samples), samples.dtype)
    if samples.dtype.kind == "f":
        off = valid & (np.abs(nearest - samples) > lattice.spacing * ON_LATTICE)
    else:
        off = valid & (nearest != samples)
    return off if 0 < np.count_nonzero(off) <= _MOST_STRAYS * off.size else None


def last_place(floats: Array, magnitude: Array) -> Array:
    """The value of the last bit that these floats use, in a float of some magnitude."""
    kind = np.finfo(floats.dtype)
    unused = min(trailing_zeros(floats.view(f"i{floats.itemsize}")), kind.nmant)
    spacing = np.spacing(np.minimum(magnitude, kind.max / 2).astype(floats.dtype))
    return np.asarray(spacing, np.float64) * 2.0**unused


def _fitted(values: Array, place: float) -> Lattice | None:
    """For distinct floats in order, whose spacing is no binary fraction."""
    exact = values.astype(np.float64)
    gaps = np.diff(exact)
    spacing = gaps.min()
    if spacing < 2 * _MOST_PLACES * place:
        return None
    # Short gaps are counted first, and give the spacing well enough to count longer ones.
    for longest in (1.5, 32, 2048, np.inf):
        short = gaps[gaps < longest * spacing]
        spacing = short.sum() / np.rint(short / spacing).sum()
    counts = np.rint((exact - exact[0]) / spacing)
    if np.abs(exact[0] + counts * spacing - exact).max() > min(_MOST_PLACES * place, spacing / 8):
        return None

    # The cube's own formula is likely to hold a short decimal, as a factor or as a divisor.
    first, largest = exact[0] / spacing, exact[np.argmax(np.abs(exact))]
    origin = exact[0]
    if abs(first - np.rint(first)) < 0.01:
        origin, spacing = 0.0, largest / np.rint(largest / spacing)
    short_factor, short_divisor = float(f"{spacing:.6g}"), float(f"{1 / spacing:.6g}")
    factors = (short_factor, float(np.float32(short_factor)), float(spacing))
    options = [Lattice(float(origin), factor, 1.0) for factor in factors if 0 < factor < np.inf]
    options.append(Lattice(float(origin), 1.0, short_divisor))

    options += [option._replace(single=True) for option in options]

    def misses(lattice: Lattice) -> float:
        errors = np.abs(lattice.values(lattice.levels(values), values.dtype) - exact)
        return float(np.log2(1 + errors / np.spacing(np.abs(values))).sum())

    return min(options, key=misses)
