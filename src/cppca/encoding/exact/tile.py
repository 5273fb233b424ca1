"""Samples to the payload of an exact tile, in which each is within its band's bound."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from cppca.arrays import Array, as_bits
from cppca.cube.validity import Validity, is_marker, moved_off
from cppca.encoding.exact.lattice import find_strays
from cppca.encoding.scoring import TileCost, sum_errors, sum_signal
from cppca.modes import Mode
from cppca.screening.aside import SetAside, screen
from cppca.screening.outliers import band_extremes
from cppca.sensing.strips import Strip
from cppca.stream.fields import Fields, checksum_of, raw
from cppca.stream.v2.aside import pack_aside
from cppca.stream.v2.entropy.rans import BELL, RansEncoder, family
from cppca.stream.v2.entropy.series import pack_changes, pack_integers, varint
from cppca.stream.v2.error_map import pack_errors
from cppca.stream.v2.exact import tile as spec
from cppca.stream.v2.exact.levels import CodeSplit, LevelGrid
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.prediction import CENTRE, MAX_CODE
from cppca.stream.v2.exact.pyramid import Holes, copy_twins, pack_twins, patches
from cppca.stream.v2.exact.tile import Patch, Tables
from cppca.stream.v2.setup import ExactSetup

# This many samples at a tile's maximum are taken for saturated. They are restored if that adds no
# more than this share of the tile, and this many bytes.
_FEWEST_SATURATED, _SATURATION_SHARE, _SATURATION_BYTES = 4, 0.05, 16
# Deflate is slow, so it is first tried on this many samples, where it does a fifth less well.
_PROBE_SAMPLES, _PROBE_MARGIN = 2048, 0.8
# Looking for repeats makes noisy bytes larger, so the probe tries without as well.
_STRATEGIES = zlib_ng.Z_RLE, zlib_ng.Z_DEFAULT_STRATEGY
# With fewer bands, pixels are alike by chance, and cost less to predict than to point out.
_FEWEST_TWIN_BANDS = 8


class CodedSamples(NamedTuple):
    payload: bytes
    decoded: Array
    aside: SetAside


def code_samples(
    block: Array, predictor: Predictor, validity: Validity, invalid: Any, tables: Tables = None
) -> CodedSamples:
    """For (rows, cols, bands) with this invalid mask or None, and the tables of its columns."""
    block = np.ascontiguousarray(block, predictor.grid.dtype)
    invalid = tables.with_dead(invalid, block.shape) if tables else invalid
    with np.errstate(all="ignore"):
        kind, (data, decoded, aside) = _predicted(block, predictor, validity, invalid, tables)
        if decoded is not block and (misses := _misses(block, decoded, predictor.grid)).size:
            corrections = SetAside(positions=misses, samples=block.take(misses))
            kind |= spec.CORRECTED
            data += pack_aside(corrections, block.shape, block.dtype)
            spec.restore(decoded, corrections)
    probe = block.reshape(-1)[: min(_PROBE_SAMPLES, block.size // 32 + 1)]
    size, strategy = min((len(_verbatim(probe, option)), option) for option in _STRATEGIES)
    hopeful = _PROBE_MARGIN * min(size / probe.size, block.itemsize) * block.size < len(data)
    if hopeful and len(verbatim := _verbatim(block, strategy)) < len(data):
        kind, data, decoded = spec.VERBATIM, verbatim, block
    return CodedSamples(spec.HEAD.pack(checksum_of([decoded]), kind) + data, decoded, aside)


def find_twins(spectra: Array, whole: Array, n_columns: int) -> Array:
    """The `whole` pixels of (pixels, bands) that repeat a neighbour, as `copy_twins` takes them."""
    n_pixels, n_bands = spectra.shape
    if n_bands < _FEWEST_TWIN_BANDS:
        return np.zeros(0, np.int64)
    bits, kinds = as_bits(spectra), np.zeros(n_pixels, np.int64)
    probes = np.ascontiguousarray(bits[:, n_bands // 8 :: n_bands // 3].T)
    for kind, back in ((2, n_columns), (1, 1)):
        alike = (probes[:, back:] == probes[:, :-back]).all(axis=0) & whole[back:] & whole[:-back]
        earlier = np.flatnonzero(alike)
        kinds[earlier[(bits[earlier] == bits[earlier + back]).all(axis=1)] + back] = kind
    pixels = np.flatnonzero(kinds)
    return 2 * pixels + kinds[pixels] - 1


def _predicted(
    block: Array, predictor: Predictor, validity: Validity, invalid: Array | None, tables: Tables
) -> tuple[int, CodedSamples]:
    """The flags of a predicted tile, and the bytes that follow them."""
    _, n_columns, n_bands = block.shape
    valid = np.True_ if invalid is None else ~invalid
    if (strays := find_strays(predictor.grid.lattice, block, np.asarray(valid))) is not None:
        invalid = strays | ~valid
    spectra, aside = screen(block, invalid)
    whole = aside.sensed(len(spectra))
    whole[aside.positions // n_bands] = False
    twins = find_twins(spectra, whole, n_columns)
    holes = Holes.of(aside, block.shape, twins)
    kind, parts = 0, [pack_aside(aside, block.shape, block.dtype)]
    if twins.size:
        kind |= spec.TWINS
        parts.append(pack_twins(twins))
    limits = _range(spectra, aside) if not predictor.grid.lossless else None
    if limits is not None:
        parts.append(raw(limits, block.dtype))

    # Lossless integers cannot go wrong, so they are not rebuilt to be checked.
    rebuilt = np.zeros_like(block) if limits is not None or block.dtype.kind == "f" else None
    for window in patches(block.shape):
        if not holes.pixels[window].all():
            out = None if rebuilt is None else rebuilt[window]
            patch = Patch(predictor, tables, holes, window, limits)
            parts.append(_pack_patch(spectra.reshape(block.shape)[window], patch, out))
    if rebuilt is None:
        return kind, CodedSamples(b"".join(parts), block, aside)

    decoded, flat = rebuilt.reshape(-1), spectra.reshape(-1)
    copy_twins(rebuilt.reshape(spectra.shape), twins, n_columns)
    markers = validity.markers(block.dtype)
    if markers.size and (clashes := np.flatnonzero(is_marker(decoded, markers))).size:
        kind |= spec.NUDGES
        if validity.metadata.missing_values:
            kind |= spec.MARKERS
            parts.append(varint(len(markers)) + raw(markers, block.dtype))
        up = flat[clashes] > decoded[clashes]
        parts.append(np.packbits(up, bitorder="little").tobytes())
        decoded[clashes] = moved_off(decoded[clashes], markers, up)
    allowance = _SATURATION_SHARE * sum(map(len, parts)) + _SATURATION_BYTES
    if limits is not None and (marks := _saturate(flat, decoded, limits[1], allowance)):
        kind |= spec.SATURATED
        parts.append(marks)
    spec.restore(rebuilt, aside)
    return kind, CodedSamples(b"".join(parts), rebuilt, aside)


def _range(spectra: Array, aside: SetAside) -> Array:
    """The least and the greatest sample that is neither fill nor in a constant band."""
    spectra = spectra[aside.labels == 0] if aside.labels.size else spectra
    if not len(spectra) or len(aside.constant_bands) == spectra.shape[1]:
        return np.zeros(2, spectra.dtype)
    extremes = np.delete(band_extremes(spectra), aside.constant_bands, axis=1)
    return np.array([extremes.min(), extremes.max()])


def _saturate(samples: Array, decoded: Array, top: np.generic, allowance: float) -> bytes:
    """Put saturated samples back at the `top`, and give their marks, if those fit the allowance.

    The marks are the least value that one decoded to, and which samples from there up are such.
    """
    saturated = np.flatnonzero(samples == top)
    if len(saturated) < _FEWEST_SATURATED or (least := decoded[saturated].min()) == top:
        return b""
    flags = samples[near := np.flatnonzero((decoded >= least) & (decoded < top))] == top
    marks = raw(least, samples.dtype) + pack_integers(-np.diff(flags, prepend=False).view(np.int8))
    if len(marks) > allowance:
        return b""
    decoded[near[flags]] = top
    return marks


def _misses(block: Array, decoded: Array, grid: LevelGrid) -> Array:
    """The positions of samples beyond their bounds.

    On a curve, a predicted level may be too high. Floats and 64-bit integers can be too far from
    what the predictor expects.
    """
    if block.dtype.kind != "f" and block.itemsize < 8 and not grid.curve:
        return np.zeros(0, np.int64)
    near = as_bits(block) == as_bits(decoded)
    for row, found, kept in zip(block, decoded, near, strict=True):
        bounds = grid.curve.promised(row) if grid.curve else grid.bounds
        if block.dtype.kind == "f":
            kept |= (np.abs(found.astype(np.float64) - row) <= bounds) & (bounds > 0)
        else:
            gaps = as_bits(np.maximum(row, found) - np.minimum(row, found))
            kept |= gaps <= np.minimum(bounds, 2.0**63).astype(np.uint64)
    return np.flatnonzero(~near)


def _verbatim(samples: Array, strategy: int) -> bytes:
    """Byte-shuffled and deflated: every sample's lowest byte, and then every next one."""
    stored = np.frombuffer(raw(samples, samples.dtype), np.uint8).reshape(-1, samples.itemsize)
    packer = zlib_ng.compressobj(strategy=strategy)
    packed = packer.compress(stored.T.tobytes()) + packer.flush()
    return raw(np.array(len(packed)), np.uint32) + packed


@dataclass(frozen=True, eq=False)
class ExactEncoder:
    """All that a worker needs."""

    setup: ExactSetup
    validity: Validity

    def code(
        self, rows: range, columns: range, data: Array | Strip, step: float
    ) -> tuple[bytes, TileCost]:
        """`data` is the tile's samples. The bounds take the place of a step."""
        assert not isinstance(data, Strip)
        validity, n_pixels = self.validity, len(rows) * len(columns)
        invalid = validity.invalid_mask(rows.start, data)
        predictor, tables = self.setup.predictor, self.setup.tables_at(columns)
        payload, decoded, aside = code_samples(data, predictor, validity, invalid, tables)
        if self.setup.mode is Mode.LOSSLESS:
            return payload, TileCost(step, len(payload), n_pixels, 0.0)
        data = np.ascontiguousarray(data)
        errors, error_map = sum_errors(data, decoded, validity.bad_bands)
        payload = pack_errors(error_map, np.ones(data.shape[:2], bool)) + payload
        signal = sum_signal(data, invalid, aside)
        return payload, TileCost(step, len(payload), n_pixels, error_map.sum(), signal, errors)


def _pack_patch(samples: Array, patch: Patch, out: Array | None) -> bytes:
    """Code (rows, cols, bands), and put what they decode to in any `out`."""
    predictor, n_guides, codes = patch.predictor, patch.predictor.n_guides, samples
    head, tail = b"\0", b""
    if not patch.plain:
        head, codes, tail = _to_codes(samples, patch)
    guides, bands = patch.work.codes[:n_guides], patch.work.codes[n_guides:]
    guides[:], bands[:] = 0, codes[patch.places].T
    if predictor.analysis is not None and n_guides:
        centres = patch.model.planes[n_guides:, CENTRE]
        bands[patch.holes.bands] = centres[patch.holes.bands, None]
        if patch.model.tables.size:
            gains, darks = patch.model.tables.take(patch.places[1], axis=2)
            bands = (bands - darks) / gains
        analysis = predictor.analysis / predictor.gains(patch.grid, patch.split)
        make_guides(analysis, centres, bands, guides)
    patch.run(encoder := RansEncoder.start(family(BELL), patch.work.codes.size))
    if out is not None:
        patch.to_samples(Fields(tail), out)
    return head + encoder.finish() + tail


def _to_codes(samples: Array, patch: Patch) -> tuple[bytes, Array, bytes]:
    """Choose the patch's grid and split. Returns its first bytes, its codes and its last bytes."""
    predictor, holes = patch.predictor, patch.holes
    live, spectra = holes.live(samples.shape[2]), samples.reshape(-1, samples.shape[2])
    if holes.bands.size or holes.pixels.any():  # Fills and constant bands may be anything.
        spectra = spectra.copy()
        spectra[holes.pixels.ravel()] = spectra[np.argmin(holes.pixels)]
        spectra[:, holes.bands] = 0
    for grid in predictor.grids:
        if found := grid.to_levels(spectra, live):
            break
    assert found
    levels, reaches, rest = found
    origins = predictor.origins(grid)
    levels -= origins
    levels[:, holes.bands] = 0
    split = CodeSplit.fitting(levels, origins, reaches)
    head = bytes([spec.OFF_LATTICE * (grid is not predictor.grid)])
    if split.shifts.any() or (reaches != grid.reaches()).any():
        head = bytes([head[0] | spec.ADJUSTED])
        head += pack_changes(split.shifts) + pack_changes(grid.reaches() - reaches)
    if head != b"\0":
        patch.use(grid, split)
    codes, low = split.to_codes(levels, live)
    return head, codes.reshape(samples.shape), low + rest


def make_guides(analysis: Array, centres: Array, bands: Array, guides: Array) -> None:
    """Fill (guides, pixels) from (bands, pixels). Any codes are safe, so BLAS may round freely."""
    weights = analysis.astype(np.float32)
    scores = weights @ bands - (weights @ centres.astype(np.float32))[:, None]
    np.fmin(np.fmax(scores, -MAX_CODE), MAX_CODE, out=guides)  # Unlike `clip`, they drop NaN.
