"""The Viterbi search of trellis-coded quantisation, which loses a third as much as rounding.

The format's state machine, `next_state`, lets each value use only half of the lattice. By looking
ahead, the search steers the machine so that the half on offer suits the values.
"""

from functools import cache

import numpy as np

from cppca.arrays import Array
from cppca.stream.jit import kernel
from cppca.stream.v2.entropy.frequencies import MIDDLE, PRECISION
from cppca.stream.v2.lossy.contexts import N_PAIRED, SHAPES, slots
from cppca.stream.v2.lossy.planes import MOST_LANES

#: The squared error, in units of the lattice, that one bit is worth.
BIT_PRICE = 0.36
_N_STATES = 8
# Costs are tabulated for magnitudes up to 16, in 16ths, and repeat every 4 from there.
_CELLS, _CELLS_IN_UNIT, _PERIOD = 256, 16, 64
_COST_UNIT = 1 / 32


@cache
def cost_table() -> Array:
    """For each shape, class and magnitude, four bytes: the cost of a point of each residue."""
    magnitudes = (np.arange(_CELLS)[:, None] + 0.5) / _CELLS_IN_UNIT
    residues = np.arange(4)
    points = residues + 4 * np.maximum((magnitudes + 1.5 - residues) // 4, 0).astype(int)
    points[:, 3] *= magnitudes[:, 0] >= 1.5
    counts = np.array([slots(shape)[: 2 * N_PAIRED] for shape in range(len(SHAPES))])
    counts = counts.reshape(-1, 2, counts.shape[2])[:, residues % 2, MIDDLE + (points + 1) // 2]
    bits = PRECISION - np.log2(np.maximum(counts, 0.25))
    costs = ((magnitudes - points) ** 2 + BIT_PRICE * bits) / _COST_UNIT
    costs = np.minimum(np.rint(costs - costs.min(axis=2, keepdims=True)), 255)
    return np.ascontiguousarray(costs, np.uint8).view("<i4").astype(np.int32).ravel()


@kernel
def search(values: Array, classes: Array, costs: Array, n_lanes: int, paths: Array) -> None:
    """Viterbi's search. Fills the int32 `paths` with the residue, modulo 4, of each value's point.

    `costs` is the part of `cost_table` for the plane's shape.
    """
    number = values.dtype.type
    for i in range(len(values)):
        cell = abs(values[i]) * number(_CELLS_IN_UNIT)
        wrapped = cell - number(_PERIOD) * np.floor(cell * number(1 / _PERIOD))
        cell = cell if cell < number(_CELLS) else wrapped + number(_CELLS - _PERIOD)
        paths[i] = min(classes[i], np.int32(N_PAIRED - 1)) * _CELLS + (np.int32(cell) & _CELLS - 1)
    for i in range(len(values)):
        paths[i] = costs[np.uint32(paths[i])]

    # Floats, since Numba would widen integers to 64 bits and halve the speed.
    totals = np.empty(_N_STATES * MOST_LANES, np.float32)
    for i in range(len(totals)):
        totals[i] = 0 if i < MOST_LANES else 1 << 16
    for start in range(0, len(values), n_lanes):
        row = paths[start : start + n_lanes]
        for i in range(min(len(row), MOST_LANES)):
            c0, c1 = np.float32(np.uint8(row[i])), np.float32(np.uint8(row[i] >> 8))
            c2, c3 = np.float32(np.uint8(row[i] >> 16)), np.float32(np.uint8(row[i] >> 24))
            s0, s1 = totals[i], totals[i + MOST_LANES]
            s2, s3 = totals[i + 2 * MOST_LANES], totals[i + 3 * MOST_LANES]
            s4, s5 = totals[i + 4 * MOST_LANES], totals[i + 5 * MOST_LANES]
            s6, s7 = totals[i + 6 * MOST_LANES], totals[i + 7 * MOST_LANES]
            totals[i + 7 * MOST_LANES], ways = _better(s1 + c1, s5 + c3, np.float32(0))
            totals[i + 6 * MOST_LANES], ways = _better(s3 + c1, s7 + c3, ways)
            totals[i + 5 * MOST_LANES], ways = _better(s1 + c3, s5 + c1, ways)
            totals[i + 4 * MOST_LANES], ways = _better(s3 + c3, s7 + c1, ways)
            totals[i + 3 * MOST_LANES], ways = _better(s2 + c2, s6 + c0, ways)
            totals[i + 2 * MOST_LANES], ways = _better(s0 + c2, s4 + c0, ways)
            totals[i + MOST_LANES], ways = _better(s2 + c0, s6 + c2, ways)
            totals[i], ways = _better(s0 + c0, s4 + c2, ways)
            row[i] = np.int32(ways)

    states = np.empty(n_lanes, np.int32)
    for i in range(n_lanes):
        best = 0
        for state in range(1, _N_STATES):
            best = state if totals[i + state * MOST_LANES] < totals[i + best * MOST_LANES] else best
        states[i] = best
    for start in range((len(values) - 1) // n_lanes * n_lanes, -1, -n_lanes):
        row = paths[start : start + n_lanes]
        for i in range(len(row)):
            state = states[i] & 7
            upper, odd = row[i] >> state & 1, state >> 2
            row[i] = odd | ((state >> 1 ^ upper ^ odd) & 1) << 1
            states[i] = upper << 2 | ((state ^ odd) & 1) << 1 | odd


@kernel
def _better(
    lower: np.float32, upper: np.float32, ways: np.float32
) -> tuple[np.float32, np.float32]:
    """The cheaper of the two ways into a state, and `ways` with one more bit to say which."""
    above = upper < lower
    return upper if above else lower, ways + ways + (np.float32(1) if above else np.float32(0))


@kernel
def round_to(values: Array, residues: Array, indices: Array) -> float:
    """Move each value to its point of that residue. Gives the indices, and the squared error."""
    number = values.dtype.type
    errors = np.zeros(MOST_LANES, np.float32)
    for start in range(0, len(values), MOST_LANES):
        row, chosen, found = values[start : start + MOST_LANES], residues[start:], indices[start:]
        for i in range(len(row)):
            magnitude, residue = abs(row[i]), number(chosen[i])
            fours = np.floor((magnitude + number(1.5) - residue) * number(0.25))
            lowest = residue if residue < number(3) else number(0)
            point = lowest if fours < number(0) else residue + number(4) * fours
            errors[i] += np.float32((magnitude - point) * (magnitude - point))
            index = np.floor((point + number(1)) * number(0.5))
            found[i] = indices.dtype.type(np.copysign(index, row[i]))
            row[i] = np.copysign(point, row[i])
    error = 0.0
    for i in range(MOST_LANES):
        error += errors[i]
    return error
