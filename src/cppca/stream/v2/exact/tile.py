"""The samples of an exact tile."""

import struct
import zlib
from dataclasses import replace

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import is_invalid
from cppca.screening.aside import SetAside, screen
from cppca.stream.fields import Fields, ensure, raw
from cppca.stream.v2.aside import pack_aside, unpack_aside
from cppca.stream.v2.entropy.series import pack_integers, unpack_integers
from cppca.stream.v2.exact.holes import Holes, copy_twins, find_twins, pack_twins, unpack_twins
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.patch import pack_patch, unpack_patch
from cppca.stream.v2.exact.pyramid import patches

# The checksum of the decoded samples, and these bits.
_HEAD = struct.Struct("<IB")
_VERBATIM, _TWINS, _NUDGES, _SATURATED = 1, 2, 4, 8

# Saturated samples are restored if that adds no more than this share, and a few bytes.
_SATURATION_SHARE = 0.05
_FEWEST_SATURATED = 4
# Deflate is slow, so it is first tried on this many samples, where it does less well.
_PROBE_SAMPLES = 2048
_PROBE_MARGIN = 0.8


def pack_samples(
    block: Array, predictor: Predictor, nodata: float | None, marked: Array | None = None
) -> tuple[bytes, Array]:
    """The payload for (rows, cols, bands), and the samples that it decodes to."""
    block = np.ascontiguousarray(block, predictor.grid.dtype)
    with np.errstate(all="ignore"):
        kind, data, decoded = _predicted(block, predictor, nodata, marked)
        failed = decoded is not block and not _keeps_bounds(block, decoded, predictor)
    probe = block.reshape(-1)[: min(_PROBE_SAMPLES, block.size // 32 + 1)]
    forecast = min(len(_verbatim(probe)) / probe.size, block.itemsize) * block.size
    if failed or _PROBE_MARGIN * forecast < len(data):
        verbatim = _verbatim(block)
        if failed or len(verbatim) < len(data):
            kind, data, decoded = _VERBATIM, verbatim, block
    return _HEAD.pack(_checksum(decoded), kind) + data, decoded


def unpack_samples(payload: bytes, predictor: Predictor, out: Array, nodata: float | None) -> None:
    """Fill C-contiguous (rows, cols, bands) from what `pack_samples` made."""
    fields = Fields(payload)
    checksum, kind = fields.unpack(_HEAD)
    ensure(kind == _VERBATIM or kind & ~(2 * _SATURATED - 2) == 0, "it is of an unknown kind")
    if kind == _VERBATIM:
        planes = fields.inflated(out.nbytes).array(out.nbytes, np.uint8).reshape(out.itemsize, -1)
        out.reshape(-1)[:] = planes.T.ravel().view(out.dtype.newbyteorder("<"))
    else:
        with np.errstate(all="ignore"):
            _unpack_predicted(fields, kind, predictor, out, nodata)
    ensure(not fields and _checksum(out) == checksum, "it does not decode to what was coded")


def _predicted(
    block: Array, predictor: Predictor, nodata: float | None, marked: Array | None
) -> tuple[int, bytes, Array]:
    n_rows, n_columns, n_bands = block.shape
    if predictor.grid.lattice:
        strays = predictor.grid.strays(block, ~is_invalid(block, nodata))
        marked = marked if strays is None else strays if marked is None else strays | marked
    spectra, aside = screen(
        block, is_invalid(block, nodata) | (marked is not None and marked), np.zeros(0, np.int64)
    )
    twins = find_twins(spectra, aside, n_columns)
    holes = Holes.of(aside, block.shape, twins)
    kind, parts = 0, [pack_aside(aside, n_rows * n_columns, n_bands, block.dtype)]
    if twins.size:
        kind |= _TWINS
        parts.append(pack_twins(twins))
    limits = _range(spectra, holes) if predictor.bounds.any() else None
    if limits is not None:
        parts.append(raw(limits, block.dtype))

    # Lossless integers cannot go wrong, so they are not rebuilt to be checked.
    rebuilt = np.zeros_like(block) if limits is not None or block.dtype.kind == "f" else None
    for window in patches(block.shape):
        out = None if rebuilt is None else rebuilt[window]
        samples = spectra.reshape(block.shape)[window]
        parts.append(pack_patch(samples, holes.within(window), predictor, limits, out))
    if rebuilt is None:
        return kind, b"".join(parts), block

    decoded, flat = rebuilt.reshape(-1), spectra.reshape(-1)
    copy_twins(rebuilt.reshape(spectra.shape), twins, n_columns)
    if nodata is not None and (clashes := np.flatnonzero(decoded == nodata)).size:
        kind |= _NUDGES
        parts.append(np.packbits(up := flat[clashes] > nodata, bitorder="little").tobytes())
        _nudge(decoded, clashes, up)
    allowance = _SATURATION_SHARE * sum(map(len, parts)) + 16
    if limits is not None and (marks := _saturation(flat, decoded, limits[1], allowance)):
        kind |= _SATURATED
        parts.append(marks)
        _saturate(decoded, Fields(marks), limits[1])
    _restore(rebuilt, aside)
    return kind, b"".join(parts), rebuilt


def _unpack_predicted(
    fields: Fields, kind: int, predictor: Predictor, out: Array, nodata: float | None
) -> None:
    n_rows, n_columns, n_bands = out.shape
    aside = unpack_aside(fields, n_rows * n_columns, n_bands, out.dtype)
    ensure(not aside.flagged_bands.size, "it has flagged bands, which an exact tile cannot")
    twins = unpack_twins(fields, n_rows, n_columns) if kind & _TWINS else np.zeros(0, np.int64)
    limits = fields.array(2, out.dtype) if predictor.bounds.any() else None
    holes = Holes.of(aside, out.shape, twins)
    for window in patches(out.shape):
        if holes.pixels[window].all():
            out[window] = 0
        unpack_patch(fields, holes.within(window), predictor, limits, out[window])

    decoded = out.reshape(-1)
    copy_twins(out.reshape(-1, n_bands), twins, n_columns)
    if kind & _NUDGES:
        clashes = np.flatnonzero(decoded == nodata)
        signs = fields.array((len(clashes) + 7) // 8, np.uint8)
        _nudge(decoded, clashes, np.unpackbits(signs, count=len(clashes), bitorder="little") > 0)
    if kind & _SATURATED and limits is not None:
        _saturate(decoded, fields, limits[1])
    _restore(out, aside)


def _restore(block: Array, aside: SetAside) -> None:
    replace(aside, limits=None).restore(block.reshape(-1, block.shape[2]), None)


def _range(spectra: Array, holes: Holes) -> Array:
    """The least and the greatest of the samples that are predicted."""
    if holes:
        live = holes.live(spectra.shape[1])
        first = spectra.flat[np.argmax(live)] if live.any() else spectra.dtype.type(0)
        spectra = np.where(live, spectra, first)
    return np.array([spectra.min(), spectra.max()])


def _nudge(decoded: Array, clashes: Array, up: Array) -> None:
    """Move samples that landed on the no-data value to the next value towards their own."""
    values = decoded[clashes]
    if decoded.dtype.kind == "f":
        decoded[clashes] = np.nextafter(values, np.where(up, np.inf, -np.inf).astype(values.dtype))
    else:
        decoded[clashes] = np.where(up, values + 1, values - 1)


def _saturation(samples: Array, decoded: Array, top: np.generic, allowance: float) -> bytes:
    """The least value that a saturated sample decoded to, and which from there up are such."""
    saturated = np.flatnonzero(samples == top)
    if len(saturated) < _FEWEST_SATURATED or (least := decoded[saturated].min()) == top:
        return b""
    flags = samples[np.flatnonzero((decoded >= least) & (decoded < top))] == top
    marks = raw(least, samples.dtype) + pack_integers(-np.diff(flags, prepend=False).view(np.int8))
    return marks if len(marks) <= allowance else b""


def _saturate(decoded: Array, fields: Fields, top: np.generic) -> None:
    near = np.flatnonzero((decoded >= fields.array(1, decoded.dtype)) & (decoded < top))
    decoded[near[np.cumsum(unpack_integers(fields, len(near))) & 1 > 0]] = top


def _keeps_bounds(block: Array, decoded: Array, predictor: Predictor) -> bool:
    """Floats and 64-bit integers can be too far from what the predictor expects to be coded."""
    if block.dtype.kind != "f" and block.itemsize < 8:
        return True
    bounds, unsigned = predictor.bounds, f"u{block.itemsize}"
    for row, found in zip(block, decoded, strict=True):
        if block.dtype.kind == "f":
            near = (np.abs(found.astype(np.float64) - row) <= bounds) & (bounds > 0)
        else:
            gaps = (np.maximum(row, found) - np.minimum(row, found)).view(unsigned)
            near = gaps <= np.minimum(bounds, 2.0**63).astype(unsigned)
        if not (near | (row.view(unsigned) == found.view(unsigned))).all():
            return False
    return True


def _verbatim(samples: Array) -> bytes:
    """Every sample's lowest byte, then every next one, deflated."""
    stored = np.frombuffer(raw(samples, samples.dtype), np.uint8)
    planes, options = stored.reshape(-1, samples.itemsize).T.copy(), []
    # Looking for repeats makes noisy bytes larger, so try without as well.
    for strategy in (zlib.Z_RLE, zlib.Z_DEFAULT_STRATEGY):
        packer = zlib.compressobj(strategy=strategy)
        options.append(packer.compress(planes.data) + packer.flush())
    packed = min(options, key=len)
    return raw(np.array(len(packed)), np.uint32) + packed


def _checksum(block: Array) -> int:
    return zlib.crc32(block.astype(block.dtype.newbyteorder("<"), copy=False).data)
