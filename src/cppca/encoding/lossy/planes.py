"""Quantise and code a stack of images, one after another, as `unpack_planes` reads them."""

from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.encoding.lossy import choices, trellis
from cppca.stream.jit import kernel
from cppca.stream.v2.entropy.frequencies import N_TABLES, SYMBOL_BITS
from cppca.stream.v2.entropy.rans import RansEncoder, put_run
from cppca.stream.v2.entropy.series import varint
from cppca.stream.v2.lossy import contexts, lapped
from cppca.stream.v2.lossy import planes as spec
from cppca.stream.v2.lossy.contexts import FULL_TRUST, FrequencyGroups, PlaneContext
from cppca.stream.v2.lossy.planes import KIND, LEVELS, PLAIN, SHAPE, TRANSFORMED, TRUST, ZERO
from cppca.stream.v2.lossy.shapes import SHAPES, shape_tables

# A plane whose variance is under this many squared steps would quantise to zeros, unless a value
# reaches this many steps.
_FAINT, _SPIKE = 0.03, 4
# The most steps that a value may span, in double and in single precision.
_DOUBLE_RANGE, _SINGLE_RANGE = 2.0**44, 2.0**17
# The squared error that a plane must remove to be worth its settings, for each level and pixel.
_LEVEL_PRICE, _PIXEL_PRICE = 4.0, 0.01
# A larger change of trust moves the levels enough to be worth fitting them again.
_TRUST_SLACK = 3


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
    peaks = np.maximum(flat.max(axis=1), -flat.min(axis=1))
    peak = float(peaks.max(initial=0))
    step = min(max(step, peak / _DOUBLE_RANGE, spec.LEAST_STEP), spec.MOST_STEP)
    single = peak < _SINGLE_RANGE * step and spec.SINGLE_STEPS[0] < step < spec.SINGLE_STEPS[1]
    flat = flat.astype(np.float32 if single else np.float64, copy=False)
    errors = np.vecdot(flat, flat).astype(np.float64)
    wanted = (errors > _FAINT * step**2 * height * width) | (peaks > np.float64(_SPIKE * step))
    # The first plane is tried however faint, since a smooth image packs into a few coefficients.
    wanted[:1] = peaks[:1] > 0
    numbers, unit = np.flatnonzero(wanted), spec.LATTICE * step
    planes = lapped.split(flat.reshape(n_planes, height, width), numbers, 1 / unit)
    energies = errors[numbers] / unit**2
    codes, settings, data = _quantise(planes, energies, width)
    errors[numbers] = energies * unit**2

    if not (coded := settings[:, KIND] != ZERO).all():
        planes, settings, numbers = planes[coded], settings[coded], numbers[coded]
    kinds = np.zeros(numbers.max(initial=-1) + 1, np.int64)
    kinds[numbers] = settings[:, KIND]
    payload = spec.STEP_FIELD.pack(step) + varint(2 * len(kinds) + (not single))
    if len(kinds):
        payload += spec.pack_settings(codes, kinds, settings) + data
    decoded = spec.to_images(planes, settings, numbers, width, unit)
    return CodedPlanes(payload, decoded, errors, step)


def _quantise(planes: Array, errors: Array, width: int) -> tuple[Array, Array, bytes]:
    """Move split planes to lattice points, and their energies to errors.

    Gives the codes of the patches, the planes' settings, and the coded data.
    """
    n_pixels = planes.shape[1]
    groups, plain = contexts.groups_of(n_pixels // width, width), planes.copy()
    lapped.transform(planes, np.ones(len(planes), bool), width)
    better = choices.rough_costs(plain) <= choices.rough_costs(planes)
    planes[better] = plain[better]
    settings = np.zeros((len(planes), LEVELS + groups.n_groups), np.int64)
    settings[:, KIND] = np.where(better, PLAIN, TRANSFORMED)
    codes, sizes = choices.first_activity(planes, groups)
    encoder = RansEncoder.start(shape_tables(), planes.size)
    _put_planes(
        tuple(encoder._replace(tables=tables) for tables in spec.tables_by_shape()),
        planes,
        settings,
        PlaneContext.start(codes, n_pixels // width, width),
        groups,
        sizes,
        trellis.cost_table().reshape(len(SHAPES), -1),
        np.empty(n_pixels, f"i{planes.itemsize}"),
        spec.count_lanes(n_pixels),
        errors,
        _LEVEL_PRICE * settings.shape[1] + _PIXEL_PRICE * n_pixels,
    )
    return codes, settings, encoder.finish()


@kernel
def _put_planes(
    encoders: tuple[RansEncoder, ...],
    planes: Array,
    settings: Array,
    context: PlaneContext,
    groups: FrequencyGroups,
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
            choices.fit_levels(values, context.logs, groups, sizes, trust, levels, plain)
            contexts.spread_levels(levels, groups, context.scales)
            before, (trust, shape) = trust, choices.fit_blend(values, context, trust)
            if abs(trust - before) <= _TRUST_SLACK:
                break
        contexts.classify(context, trust)
        trellis.search(values, context.classes, costs[shape], n_lanes, residues)
        error = trellis.round_to(values, residues, indices)
        if errors[index] - error < least_gain:
            chosen[KIND] = ZERO
            continue
        errors[index], chosen[TRUST], chosen[SHAPE] = error, trust, shape
        for i in range(n_pixels):
            numbers[i] = contexts.table_of(context.classes[i], np.int32(residues[i] & 1))
        encoder = encoders[shape]
        places = encoder.places[encoder.counts[0] :]
        put_run(encoder, indices, numbers)
        for i in range(n_pixels):
            places[i] += shape * N_TABLES << SYMBOL_BITS
        contexts.update_activity(context, values, trust, n_coded)
        n_coded += 1
