"""A prior as a file: one packet."""

import io
import struct

import numpy as np

from cppca.arrays import MAX_BANDS
from cppca.errors import StreamError
from cppca.sensing.prior import AXIS_SCALE, MAX_AXES, Prior
from cppca.stream.fields import Fields, ensure, raw
from cppca.stream.packets import PRIOR, find_packets, packet

MAX_PRIOR_SIZE = 1 << 21
_HEAD = struct.Struct("<HHBQd")


def pack_prior(prior: Prior) -> bytes:
    wavelengths = np.array(prior.wavelengths or ())
    head = _HEAD.pack(
        prior.n_bands, len(prior.axes), wavelengths.size > 0, prior.n_pixels, prior.remainder
    )
    axes = raw(np.rint(prior.axes * AXIS_SCALE), "i2")
    return packet(PRIOR, head + raw(wavelengths, "f8") + raw(prior.variances, "f8") + axes)


def unpack_prior(data: bytes, name: str) -> Prior:
    file = io.BytesIO(data)
    found = next(find_packets(file, verify=True), None)
    try:
        if found is None or (found.kind, found.start, found.stop) != (PRIOR, 0, len(data)):
            raise StreamError("it is damaged, or is another kind of file")
        fields = Fields(found.read(file) or b"")
        n_bands, n_axes, has_wavelengths, n_pixels, remainder = fields.unpack(_HEAD)
        ensure(0 < n_bands <= MAX_BANDS and n_axes == min(n_bands, MAX_AXES), "bad sizes")
        wavelengths = fields.array(n_bands if has_wavelengths else 0, "f8")
        variances = fields.array(n_axes, "f8")
        axes = fields.array(n_axes * n_bands, "i2").reshape(n_axes, n_bands) / AXIS_SCALE
        numbers = np.concatenate([variances, [remainder], np.abs(wavelengths)])
        ensure(not fields and ((numbers >= 0) & (numbers < 1e80)).all(), "bad values")
    except StreamError as error:
        raise StreamError(
            f"{name} is not a valid prior: {error}. Make one with `cppca learn`."
        ) from None
    return Prior(axes, variances, remainder, n_pixels, tuple(wavelengths.tolist()) or None)
