"""A prior as a file: one packet."""

import io
import struct
from pathlib import Path

import numpy as np

from cppca.checks import MAX_BANDS
from cppca.errors import StreamError
from cppca.files import PathLike, atomic_output, reading
from cppca.sensing.prior import AXIS_SCALE, MAX_PRIOR_AXES, Prior
from cppca.stream.container.packets import PRIOR, Packet, find_packets
from cppca.stream.fields import Fields, ensure, raw

# Over the size of the largest valid prior, so that another kind of file is not read whole.
_MOST_BYTES = 1 << 21
_HEAD = struct.Struct("<HHBQd")


def load_prior(path: PathLike) -> Prior:
    """Read the `Prior` that `cppca learn` or `save_prior` wrote to `path`.

    Examples:
        >>> import cppca
        >>> cppca.save_prior(cppca.learn_prior(cppca.synthetic_scene(20, 20, 12)), "site.prior")
        >>> cppca.load_prior("site.prior").axes.shape
        (12, 12)
    """
    with reading(path), Path(path).open("rb") as file:
        return unpack_prior(file.read(_MOST_BYTES), str(path))


def save_prior(prior: Prior, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a prior to a file.

    Args:
        prior: The result of `learn_prior`.
        path: The file to write, such as "site.prior".
        overwrite: Whether a file of that name may be replaced.

    Examples:
        >>> import cppca
        >>> cppca.save_prior(cppca.learn_prior(cppca.synthetic_scene(20, 20, 12)), "site.prior")
        >>> cppca.info("site.prior")["pixels"]
        400
    """
    with atomic_output(path, overwrite=overwrite) as temporary:
        temporary.write_bytes(pack_prior(prior))


def pack_prior(prior: Prior) -> bytes:
    wavelengths = np.array(prior.wavelengths or ())
    n_axes, has_wavelengths = len(prior.axes), wavelengths.size > 0
    head = _HEAD.pack(prior.n_bands, n_axes, has_wavelengths, prior.n_pixels, prior.remainder)
    axes = raw(np.rint(prior.axes * AXIS_SCALE), "i2")
    payload = head + raw(wavelengths, "f8") + raw(prior.variances, "f8") + axes
    return Packet(PRIOR).sealed(payload).header + payload


def unpack_prior(data: bytes, name: str) -> Prior:
    file = io.BytesIO(data)
    found = next(find_packets(file, verify=True), None)
    try:
        if found is None or (found.kind, found.start, found.stop) != (PRIOR, 0, len(data)):
            raise StreamError("it is damaged, or is another kind of file")
        fields = Fields(found.read(file) or b"")
        n_bands, n_axes, has_wavelengths, n_pixels, remainder = fields.unpack(_HEAD)
        ensure(0 < n_bands <= MAX_BANDS and n_axes == min(n_bands, MAX_PRIOR_AXES), "bad sizes")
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
