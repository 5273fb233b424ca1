"""Decode an exact tile: patch by patch, the prediction loop gives codes, and those give samples."""

import struct
from typing import Any, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import is_marker, moved_off
from cppca.screening.aside import SetAside
from cppca.screening.detector import DetectorTables
from cppca.stream.fields import Fields, checksum_of, ensure
from cppca.stream.v2.aside import unpack_aside
from cppca.stream.v2.entropy.rans import BELL, RansDecoder, RansEncoder, family
from cppca.stream.v2.entropy.series import take_varint, unpack_changes, unpack_integers
from cppca.stream.v2.exact.levels import BITWISE, MOST_SHIFT, CodeSplit, LevelGrid
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.prediction import PatchModel, PatchWorkspace, run_planes
from cppca.stream.v2.exact.pyramid import Holes, Slices, copy_twins, patches, pyramid, unpack_twins

#: A tile starts with the checksum of its decoded samples, and these flags.
HEAD = struct.Struct("<IB")
VERBATIM, TWINS, NUDGES, SATURATED, MARKERS, CORRECTED = 1, 2, 4, 8, 16, 32
#: The flags in a patch's first byte.
OFF_LATTICE, ADJUSTED = 1, 2

Tables: TypeAlias = DetectorTables | None


def unpack_samples(
    payload: bytes, predictor: Predictor, out: Array, nodata: Any, tables: Tables = None
) -> None:
    """Fill C-contiguous (rows, cols, bands) from a tile's payload, with its columns' tables."""
    fields = Fields(payload)
    checksum, kind = fields.unpack(HEAD)
    ensure(kind == VERBATIM or kind & ~(2 * CORRECTED - 2) == 0, "it is of an unknown kind")
    if kind == VERBATIM:
        planes = fields.inflated(out.nbytes).array(out.nbytes, np.uint8).reshape(out.itemsize, -1)
        out.reshape(-1)[:] = planes.T.ravel().view(out.dtype.newbyteorder("<"))
    else:
        with np.errstate(all="ignore"):  # Levels and their units may overflow, and are clipped.
            _unpack_predicted(fields, kind, predictor, out, nodata, tables)
    ensure(not fields and checksum_of([out]) == checksum, "it does not decode to what was coded")


def _unpack_predicted(
    fields: Fields, kind: int, predictor: Predictor, out: Array, nodata: Any, tables: Tables
) -> None:
    (n_rows, n_columns, n_bands), aside = out.shape, _unpack_aside(fields, out)
    twins = unpack_twins(fields, n_rows, n_columns) if kind & TWINS else np.zeros(0, np.int64)
    limits = None if predictor.grid.lossless else fields.array(2, out.dtype)
    holes = Holes.of(aside, out.shape, twins)
    out[holes.pixels] = 0
    for window in patches(out.shape):
        if not holes.pixels[window].all():
            _unpack_patch(fields, Patch(predictor, tables, holes, window, limits), out[window])

    decoded = out.reshape(-1)
    copy_twins(out.reshape(-1, n_bands), twins, n_columns)
    if kind & NUDGES:
        markers = np.array([] if nodata is None else [nodata], out.dtype)
        if kind & MARKERS:
            markers = fields.array(take_varint(fields), out.dtype)
        clashes = np.flatnonzero(is_marker(decoded, markers))
        signs = fields.array((len(clashes) + 7) // 8, np.uint8)
        up = np.unpackbits(signs, count=len(clashes), bitorder="little") > 0
        decoded[clashes] = moved_off(decoded[clashes], markers, up)
    if kind & SATURATED and limits is not None:
        near = np.flatnonzero((decoded >= fields.array(1, out.dtype)) & (decoded < limits[1]))
        decoded[near[np.cumsum(unpack_integers(fields, len(near))) & 1 > 0]] = limits[1]
    restore(out, aside)
    if kind & CORRECTED:
        restore(out, _unpack_aside(fields, out))


def _unpack_aside(fields: Fields, out: Array) -> SetAside:
    aside = unpack_aside(fields, out.shape, out.dtype)
    ensure(not aside.flagged_bands.size, "it has flagged bands, which an exact tile cannot")
    return aside


def restore(block: Array, aside: SetAside) -> None:
    aside.restore(block.reshape(-1, block.shape[2]), None)


class Patch:
    """The steps that an encoder and a decoder share. Samples are kept within any `limits`."""

    def __init__(
        self, predictor: Predictor, tables: Tables, holes: Holes, window: Slices, limits: Any
    ) -> None:
        self.predictor, self.holes, self._limits = predictor, holes.within(window), limits
        self._tables = tables.at(window[1]) if tables else None
        self.order, n_bands = pyramid(*self.holes.pixels.shape), len(predictor.grid.bounds)
        #: The row and the column of each pixel, in coding order.
        self.places = np.divmod(self.order.pixels, self.holes.pixels.shape[1])
        planes = self.holes.planes(self.order.pixels, predictor.n_guides, n_bands)
        self.work = PatchWorkspace.start(predictor.n_guides + n_bands, planes)
        self.use(predictor.grid, *predictor.usual)
        small = self.grid.dtype.kind != "f" and self.grid.dtype.itemsize <= 2
        #: Whether samples, levels and codes are all the same, as they are for most cubes.
        self.plain = small and not self.grid.lattice and not self.split.origins.any()

    def use(self, grid: LevelGrid, split: CodeSplit, model: PatchModel | None = None) -> None:
        self.grid, self.split, self.model = grid, split, model or self.predictor.model(grid, split)
        if self._tables:
            self.model = self.model._replace(tables=grid.code_tables(split, self._tables))

    def run(self, coder: RansEncoder | RansDecoder) -> None:
        run_planes(self.model, range(len(self.model.planes)), self.order, self.work, coder)

    def to_samples(self, fields: Fields, out: Array) -> None:
        """Fill (rows, cols, bands) from the codes, and the low bits in `fields`."""
        planes, limits = self.work.codes[self.predictor.n_guides :], self._limits
        if self.plain:
            if limits is not None:
                np.clip(planes, *limits.astype(np.float32), out=planes)
            out[self.places] = planes.astype(out.dtype).T
            return
        codes, live = np.empty(out.shape, np.int64), self.holes.live(out.shape[2])
        codes[self.places] = planes.T
        levels = self.split.to_levels(codes.reshape(live.shape), live, fields)
        samples = self.grid.to_samples(levels, self.split.reaches, live, fields)
        if limits is not None and out.dtype.kind == "f":
            low, high = limits
            samples = np.where(samples < low, low, np.where(samples > high, high, samples))
        elif limits is not None:
            # A 64-bit sample may have wrapped round, so go to the end that is nearer on the circle.
            low, high = limits.astype(np.uint64)[:, None]
            above, span = samples.view(np.uint64) - low, high - low
            nearer = np.where(above - span <= -above, span, 0)
            samples = low + np.where(above <= span, above, nearer)
        out[...] = samples.reshape(out.shape)


def _unpack_patch(fields: Fields, patch: Patch, out: Array) -> None:
    (kind,), predictor, n_bands = fields.take(1), patch.predictor, out.shape[2]
    known = kind < 2 * ADJUSTED and kind & OFF_LATTICE < len(predictor.grids)
    ensure(known and not (kind and patch.plain), "it has a patch of an unknown kind")
    if kind:
        grid, (shifts, less) = predictor.grids[kind & OFF_LATTICE], np.zeros((2, n_bands), np.int64)
        if kind & ADJUSTED:
            shifts, less = unpack_changes(fields, n_bands), unpack_changes(fields, n_bands)
        least = BITWISE if grid.dtype.kind == "f" and not grid.lattice else 0
        valid = (shifts >= 0) & (shifts <= MOST_SHIFT) & (less >= 0)
        ensure((valid & (less <= grid.reaches() - least)).all(), "its levels are not valid")
        patch.use(grid, CodeSplit(predictor.origins(grid), shifts, grid.reaches() - less))
    patch.run(decoder := RansDecoder.start(family(BELL), fields))
    decoder.finish()
    patch.to_samples(fields, out)
