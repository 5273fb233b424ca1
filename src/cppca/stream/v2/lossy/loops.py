"""Code and decode a tile's planes one after another, each with what the earlier ones taught."""

import numpy as np

from cppca.arrays import Array
from cppca.stream.jit import kernel
from cppca.stream.v2.entropy.frequencies import N_TABLES, SYMBOL_BITS
from cppca.stream.v2.entropy.rans import RansDecoder, RansEncoder, put_run, take_run
from cppca.stream.v2.lossy.choices import fit_blend, fit_levels
from cppca.stream.v2.lossy.contexts import (
    FULL_TRUST,
    Groups,
    Scratch,
    classify,
    learn,
    spread,
    table_of,
)
from cppca.stream.v2.lossy.trellis import following, round_to, search

#: A plane's kind, trust and shape are the first columns of its row of settings. Levels follow.
KIND, TRUST, SHAPE, LEVELS = range(4)
ZERO, PLAIN, TRANSFORMED = range(3)
# A larger change of trust moves the levels enough to be worth fitting them again.
_TRUST_SLACK = 3


@kernel
def put_planes(
    encoders: tuple[RansEncoder, ...],
    planes: Array,
    settings: Array,
    scratch: Scratch,
    groups: Groups,
    sizes: Array,
    costs: Array,
    indices: Array,
    n_lanes: int,
    errors: Array,
    least_gain: float,
) -> None:
    """Move `planes` to lattice points, complete their `settings`, and update their `errors`.

    There is an encoder for each shape. A plane that gains too little becomes of kind ZERO.
    """
    n_pixels = planes.shape[1]
    residues, numbers = np.empty(n_pixels, np.int32), np.empty(n_pixels, np.uint16)
    trust, shape, n_coded = np.int64(FULL_TRUST), np.int64(0), np.int64(0)
    for index in range(len(planes)):
        values, chosen = planes[index], settings[index]
        plain, levels = chosen[KIND] == PLAIN, chosen[LEVELS:]
        for _ in range(2):
            fit_levels(values, scratch.logs, groups, sizes, trust, levels, plain)
            spread(levels, groups, scratch.scales)
            before, (trust, shape) = trust, fit_blend(values, scratch, trust)
            if abs(trust - before) <= _TRUST_SLACK:
                break
        classify(scratch, trust)
        search(values, scratch.classes, costs[shape], n_lanes, residues)
        error = round_to(values, residues, indices)
        if errors[index] - error < least_gain:
            chosen[KIND] = ZERO
            continue
        errors[index], chosen[TRUST], chosen[SHAPE] = error, trust, shape
        for i in range(n_pixels):
            numbers[i] = table_of(scratch.classes[i], np.int32(residues[i] & 1))
        encoder = encoders[shape]
        places = encoder.places[encoder.counts[0] :]
        put_run(encoder, indices, numbers)
        for i in range(n_pixels):
            places[i] += shape * N_TABLES << SYMBOL_BITS
        learn(scratch, values, trust, n_coded)
        n_coded += 1


@kernel
def take_planes(
    decoders: tuple[RansDecoder, ...],
    planes: Array,
    settings: Array,
    scratch: Scratch,
    groups: Groups,
    indices: Array,
) -> None:
    """Fill `planes` with lattice points. `indices` is scratch with an entry for each lane."""
    n_lanes, number = len(indices), planes.dtype.type
    states, numbers = np.empty(n_lanes, np.int32), np.empty(n_lanes, np.uint16)
    for index in range(len(planes)):
        values, chosen = planes[index], settings[index]
        spread(chosen[LEVELS:], groups, scratch.scales)
        classify(scratch, chosen[TRUST])
        decoder = decoders[chosen[SHAPE]]
        for i in range(n_lanes):
            states[i] = 0
        for start in range(0, len(values), n_lanes):
            row, classes = values[start : start + n_lanes], scratch.classes[start:]
            for i in range(len(row)):
                numbers[i] = table_of(classes[i], np.int32(states[i] & 1))
            take_run(decoder, numbers, indices[: len(row)])
            for i in range(len(row)):
                signed = number(indices[i])
                point = max(number(2) * abs(signed) - number(np.int32(states[i] & 1)), number(0))
                row[i] = np.copysign(point, signed)
                states[i] = following(states[i], np.int32(indices[i]))
        learn(scratch, values, chosen[TRUST], np.int64(index))
