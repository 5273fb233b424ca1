"""Quantise and code a stack of images, one after another, as `unpack_planes` reads them.

Each plane is transformed or left plain. A *level* is a group of frequencies' mean magnitude, the
*trust* is how closely it follows the activity of earlier planes, and the *shape* its distribution.
Trellis-coded quantisation loses a third as much as rounding: the format's state machine lets each
value use only half of the lattice, and a search steers it so that the half on offer suits.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array, as_bits
from cppca.stream.jit import kernel, kernel_of_sums, larger, smaller
from cppca.stream.v2.entropy import rans
from cppca.stream.v2.entropy.rans import RansEncoder
from cppca.stream.v2.entropy.series import varint
from cppca.stream.v2.lossy import lapped
from cppca.stream.v2.lossy import planes as spec
from cppca.stream.v2.lossy.lapped import Transform
from cppca.stream.v2.lossy.planes import KIND, LEVELS, MOST_LANES, ZERO

# A plane whose variance is under this many squared steps would quantise to zeros, unless a value
# reaches this many steps. A smooth plane packs into few coefficients, so the covariance of
# neighbours counts too, this many times.
_FAINT, _SPIKE, _SMOOTH = 0.08, 2, 8
# The most steps that a value may span, in double and in single precision.
_DOUBLE_RANGE, _SINGLE_RANGE = 2.0**44, 2.0**17
# The squared error that a plane must remove to be worth its settings, for each level and pixel.
_LEVEL_PRICE, _PIXEL_PRICE = 4.0, 0.01
# A larger change of trust moves the levels enough to be worth fitting them again.
_TRUST_SLACK = 3
# A plane is judged by this many values, taken in runs of this length.
_ENOUGH, _RUN = 4000, 128
# What keeps a small tile's trust from following its noise.
_INERTIA = 8
# A mean square over a squared mean: π / 2 if normal. Past each of these, the next shape suits.
_SPIKY, _SPIKIER = 1.68, 1.9
# Takes the activity's logarithm to a natural one.
_NATS = np.log(2) / 2**20
# The planes that set the first activity, and the code at or under which a patch holds nothing.
_GUIDING_PLANES, _EMPTY = 4, -10
# The squared error, in units of the lattice, that one bit is worth.
_BIT_PRICE = 0.36
_N_STATES = 8
# Costs are tabulated for magnitudes up to 16, in 16ths, and repeat every 4 from there.
_CELLS, _CELLS_IN_UNIT, _PERIOD = 256, 16, 64
_COST_UNIT = 1 / 32


class CodedPlanes(NamedTuple):
    payload: bytes
    #: (rows, cols, A): what the payload decodes to. The planes from A on are zero.
    decoded: Array
    #: The summed squared error of each plane.
    errors: Array
    #: The step that was used: the one asked for, unless the values cannot resolve it.
    step: float


def pack_planes(values: Array, step: float) -> CodedPlanes:
    """Code finite (rows, cols, planes) floats, which leaves an RMS error of 0.3 step or less.

    It is quickest if each plane is contiguous in memory, as those of the result are.
    """
    height, width, n_planes = values.shape
    flat = np.ascontiguousarray(values.transpose(2, 0, 1)).reshape(n_planes, height * width)
    peaks = (found := _survey(flat, as_bits(flat), width))[2].astype(np.float64)
    peak = float(peaks.max(initial=0))
    step = min(max(step, peak / _DOUBLE_RANGE, spec.LEAST_STEP), spec.MOST_STEP)
    single = peak < _SINGLE_RANGE * step and spec.SINGLE_STEPS[0] < step < spec.SINGLE_STEPS[1]
    if flat.dtype != (precision := np.float32 if single else np.float64):
        flat = flat.astype(precision)
        found = _survey(flat, as_bits(flat), width)
    errors, shared, _ = found.astype(np.float64)
    wanted = (errors + _SMOOTH * shared > _FAINT * step**2 * flat.shape[1]) | (
        peaks > _SPIKE * step
    )
    # The first plane is tried however faint, since a smooth image packs into a few coefficients.
    wanted[:1] = peaks[:1] > 0
    numbers, unit = np.flatnonzero(wanted), spec.LATTICE * step
    groups, n_pixels = spec.groups_of(height, width), height * width
    planes = np.empty((numbers.max(initial=-1) + 1, n_pixels), flat.dtype)
    settings = np.zeros((len(planes), LEVELS + groups.n_groups), np.int64)
    forward = Transform.of(height, width, flat.dtype, inverse=False)
    _to_coefficients(flat, numbers, forward, flat.dtype.type(1 / unit), planes, settings)
    codes, sizes = _first_activity(planes[numbers[:_GUIDING_PLANES]], groups)
    encoder, errors = (
        RansEncoder.start(spec.shape_tables(), len(numbers) * n_pixels),
        errors / unit**2,
    )
    _put_planes(
        encoder,
        planes,
        settings,
        spec.PlaneContext.start(codes, height, width),
        groups,
        sizes,
        _cost_table().reshape(len(spec.SHAPES), -1),
        np.empty(n_pixels, f"i{planes.itemsize}"),
        spec.count_lanes(n_pixels),
        errors,
        _LEVEL_PRICE * settings.shape[1] + _PIXEL_PRICE * n_pixels,
    )
    kinds = np.trim_zeros(settings[:, KIND].copy(), "b")
    payload = spec.STEP_FIELD.pack(step) + varint(2 * len(kinds) + (not single))
    if len(kinds):
        payload += spec.pack_settings(codes, kinds, settings[kinds.nonzero()]) + encoder.finish()
    decoded = spec.to_images(planes[: len(kinds)], kinds, width, unit)
    return CodedPlanes(payload, decoded, errors * unit**2, step)


@kernel_of_sums
def _survey(images: Array, bits: Array, width: int) -> Array:
    """(3, images): summed squares, summed products of neighbours across or down, and peaks.

    Peaks are found among the floats' `bits`, as only integers' maxima use vector instructions.
    """
    found = np.empty((3, len(images)), images.dtype)
    peaks = found[2].view(bits.dtype)
    for index in range(len(images)):
        x, right, below = images[index], images[index][1:], images[index][width:]
        squares = across = down = images.dtype.type(0)
        peak = bits.dtype.type(0)
        for i in range(len(x)):
            squares += x[i] * x[i]
            peak = max(peak, bits.dtype.type(bits[index, i] + bits[index, i]))  # Without its sign.
        for i in range(len(right)):
            across += x[i] * right[i]
        for i in range(len(below)):
            down += x[i] * below[i]
        found[0, index], found[1, index] = squares, max(across, down, 0)
        peaks[index] = peak >> np.uint8(1)
    return found


@kernel
def _to_coefficients(
    images: Array, numbers: Array, forward: Transform, scale: float, planes: Array, settings: Array
) -> None:
    """Split the images of these numbers into their planes, and transform those that gain by it."""
    for number in numbers:
        image, plane = images[number], planes[number]
        lapped.polyphase(image, plane, forward.width, scale, False)
        plain_cost = _rough_cost(plane)
        lapped.mix(plane, forward)
        settings[number, KIND] = spec.TRANSFORMED
        if plain_cost <= _rough_cost(plane):
            lapped.polyphase(image, plane, forward.width, scale, False)
            settings[number, KIND] = spec.PLAIN


@kernel
def _put_planes(
    encoder: RansEncoder,
    planes: Array,
    settings: Array,
    context: spec.PlaneContext,
    groups: spec.FrequencyGroups,
    sizes: Array,
    costs: Array,
    indices: Array,
    n_lanes: int,
    errors: Array,
    least_gain: float,
) -> None:
    """Move `planes` to lattice points, complete their `settings`, and update their `errors`.

    A plane that gains too little becomes of kind ZERO.
    """
    n_pixels = planes.shape[1]
    residues, numbers = np.empty(n_pixels, np.int32), np.empty(n_pixels, np.uint16)
    trust, shape, n_coded = np.int64(spec.FULL_TRUST), np.int64(0), np.int64(0)
    for index in range(len(planes)):
        values, chosen = planes[index], settings[index]
        if chosen[KIND] == ZERO:
            continue
        plain, levels = chosen[KIND] == spec.PLAIN, chosen[LEVELS:]
        for _ in range(2):
            _fit_levels(values, context.logs, groups, sizes, trust, levels, plain)
            spec.spread_levels(levels, groups, context.scales)
            before, (trust, shape) = trust, _fit_blend(values, context, trust)
            if abs(trust - before) <= _TRUST_SLACK:
                break
        spec.classify(context, trust)
        _search(values, context.classes, costs[shape], n_lanes, residues)
        error = _round_to(values, residues, indices)
        if errors[index] - error < least_gain:
            chosen[KIND] = ZERO
            continue
        errors[index], chosen[spec.TRUST], chosen[spec.SHAPE] = error, trust, shape
        for i in range(n_pixels):
            numbers[i] = spec.table_of(shape, context.classes[i], np.int32(residues[i] & 1))
        rans.put_run(encoder, indices, numbers)
        spec.update_activity(context, values, trust, n_coded)
        n_coded += 1


@kernel
def _rough_cost(plane: Array) -> int:
    """What a plane would cost, up to a constant: Σ log₂(1 + x²), read off the floats' bits."""
    total = np.int64(0)
    for i in range(len(plane)):
        value = np.float32(plane[i])
        total += np.float32(np.float32(1) + value * value).view(np.int32)
    return total >> 23  # type: ignore[return-value]


def _first_activity(planes: Array, groups: spec.FrequencyGroups) -> tuple[Array, Array]:
    """The code of each patch, and how many coefficients each group has outside empty patches."""
    members = groups.columns[groups.rows].ravel()
    places = spec.activity_patches(len(groups.rows), groups.columns.shape[1])
    magnitudes = np.abs(planes)
    mixed = (1 / (magnitudes.mean(axis=1) + 1)) @ magnitudes
    means = np.bincount(members, mixed) / np.bincount(members)
    activity = np.bincount(places, mixed / (means[members] + 1e-9)) / np.bincount(places)
    codes = np.rint(2 * np.log2(activity + 1e-9)).astype(int)
    codes = codes.clip(-spec.PATCH_REACH, spec.PATCH_REACH)
    sizes = np.bincount(members, (codes > _EMPTY)[places])
    return codes, np.maximum(sizes, 1)


@kernel
def _fit_levels(
    values: Array,
    logs: Array,
    groups: spec.FrequencyGroups,
    sizes: Array,
    trust: np.int64,
    levels: Array,
    plain: bool,
) -> None:
    """Fill `levels` from each group's mean magnitude. In a `plain` plane they are all the same."""
    width = groups.columns.shape[1]
    sums = np.zeros(spec.N_FREQUENCIES * width + len(levels), np.float32)
    for row in range(len(groups.rows)):
        line, line_logs = values[row * width :], logs[row * width :]
        total = sums[groups.rows[row] * width :]
        for i in range(width):
            total[i] += np.float32(abs(line[i])) / spec.boost(line_logs[i], trust)
    totals = sums[spec.N_FREQUENCIES * width :]
    for i in range(width):
        for frequency in range(spec.N_FREQUENCIES):
            totals[groups.columns[frequency, i]] += sums[frequency * width + i]
    whole = size = 0.0
    for group in range(len(levels)):
        whole, size = whole + totals[group], size + sizes[group]
    for group in range(len(levels)):
        mean = whole / size if plain else totals[group] / sizes[group]
        levels[group] = spec.class_of(np.float32(mean), spec.N_LEVELS - 1)


@kernel_of_sums
def _fit_blend(
    values: Array, context: spec.PlaneContext, trust: np.int64
) -> tuple[np.int64, np.int64]:
    """A better trust than this one, by one step of Newton's method, and the plane's shape."""
    logs, scales = context.logs, context.scales
    count = ratios = squares = levers = curvature = slope = np.float32(1e-3)
    for start in range(0, len(values), _RUN * (1 + len(values) // _ENOUGH)):
        run, run_logs, run_scales = values[start : start + _RUN], logs[start:], scales[start:]
        for i in range(len(run)):
            expected = run_scales[i] * spec.boost(run_logs[i], trust)
            ratio = smaller(np.float32(abs(run[i])) / expected, np.float32(6))
            lever = larger(np.float32(run_logs[i]) * np.float32(_NATS), np.float32(-2))
            weight = smaller(expected * expected, np.float32(1))
            count += weight
            ratios += weight * ratio
            squares += weight * ratio * ratio
            levers += weight * lever
            curvature += weight * lever * lever
            slope += weight * lever * ratio
    change = (slope - levers * ratios / count) / (curvature - levers * levers / count + _INERTIA)
    wanted = float(trust) + spec.FULL_TRUST * float(change) + 0.5
    better = np.int64(min(max(wanted, 0.0), float(spec.FULL_TRUST)))
    spikiness = squares * count / (ratios * ratios)
    return better, np.int64(spikiness > _SPIKY) + np.int64(spikiness > _SPIKIER)


@cache
def _cost_table() -> Array:
    """For each shape, class and magnitude, four bytes: the cost of a point of each residue."""
    magnitudes = (np.arange(_CELLS)[:, None] + 0.5) / _CELLS_IN_UNIT
    residues = np.arange(4)
    points = residues + 4 * np.maximum((magnitudes + 1.5 - residues) // 4, 0).astype(int)
    points[:, 3] *= magnitudes[:, 0] >= 1.5
    counts = np.array([spec.slots(shape)[: 2 * spec.N_PAIRED] for shape in range(len(spec.SHAPES))])
    symbols = rans.MIDDLE + (points + 1) // 2
    counts = counts.reshape(-1, 2, counts.shape[2])[:, residues % 2, symbols]
    bits = rans.PRECISION - np.log2(np.maximum(counts, 0.25))
    costs = ((magnitudes - points) ** 2 + _BIT_PRICE * bits) / _COST_UNIT
    costs = np.minimum(np.rint(costs - costs.min(axis=2, keepdims=True)), 255)
    return np.ascontiguousarray(costs, np.uint8).view("<i4").astype(np.int32).ravel()


@kernel
def _search(values: Array, classes: Array, costs: Array, n_lanes: int, paths: Array) -> None:
    """Viterbi's search. Fills the int32 `paths` with the residue, modulo 4, of each value's point.

    `costs` is the part of `_cost_table` for the plane's shape.
    """
    number = values.dtype.type
    for i in range(len(values)):
        cell = abs(values[i]) * number(_CELLS_IN_UNIT)
        wrapped = cell - number(_PERIOD) * np.floor(cell * number(1 / _PERIOD))
        cell = cell if cell < number(_CELLS) else wrapped + number(_CELLS - _PERIOD)
        paired = min(classes[i], np.int32(spec.N_PAIRED - 1))
        paths[i] = paired * _CELLS + (np.int32(cell) & _CELLS - 1)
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

    states = np.zeros(n_lanes, np.int32)
    for state in range(1, _N_STATES):
        for i in range(n_lanes):
            total = totals[i + state * MOST_LANES]
            states[i] = state if total < totals[i] else states[i]
            totals[i] = smaller(total, totals[i])
    for start in range((len(values) - 1) // n_lanes * n_lanes, -1, -n_lanes):
        row = paths[start : start + n_lanes]
        for i in range(len(row)):
            now = np.int32(states[i] & 7)
            upper, odd = np.int32(np.uint8(row[i]) >> now & 1), np.int32(now >> 2)
            row[i] = odd | ((now >> 1 ^ upper ^ odd) & 1) << 1
            states[i] = upper << 2 | ((now ^ odd) & 1) << 1 | odd


@kernel
def _better(
    lower: np.float32, upper: np.float32, ways: np.float32
) -> tuple[np.float32, np.float32]:
    """The cheaper of the two ways into a state, and `ways` with one more bit to say which."""
    above = upper < lower
    return upper if above else lower, ways + ways + (np.float32(1) if above else np.float32(0))


@kernel_of_sums
def _round_to(values: Array, residues: Array, indices: Array) -> np.float32:
    """Move each value to its point of that residue. Gives the indices, and the squared error."""
    number, error = values.dtype.type, np.float32(0)
    for i in range(len(values)):
        magnitude, residue = abs(values[i]), number(residues[i])
        fours = np.floor((magnitude + number(1.5) - residue) * number(0.25))
        lowest = residue if residue < number(3) else number(0)
        point = lowest if fours < number(0) else residue + number(4) * fours
        error += np.float32((magnitude - point) * (magnitude - point))
        index = np.floor((point + number(1)) * number(0.5))
        indices[i] = indices.dtype.type(np.copysign(index, values[i]))
        values[i] = np.copysign(point, values[i])
    return error
