"""A stream's strips, found and checked. Damage is refused, or salvaged, with the rows named."""

import importlib
import zlib
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from cppca.addresses import Address
from cppca.arrays import Array
from cppca.caching import Cache
from cppca.cube.metadata import Metadata
from cppca.cube.validity import Validity
from cppca.errors import InputError, StreamError
from cppca.modes import Coding, LevelBound, Mode
from cppca.parallel import single_threaded_blas, start_workers
from cppca.screening.aside import SetAside
from cppca.sensing.layout import Layout
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import UNSENSED, Strip
from cppca.stream.container import packets as kinds
from cppca.stream.container.companions import open_companions
from cppca.stream.container.contents import Contents, Passes, describe_rows
from cppca.stream.container.packets import Packet, StreamFile, find_packets
from cppca.stream.container.summary import Origin, read_index, read_quality, unpack_overview

_SALVAGE = "Recover what is intact with `cppca decode --salvage` (salvage=True in Python)."
# A limit on memory. Threads work on neighbouring strips, which use few setups between them.
_KEPT_SETUPS = 4
#: What a version's `parse_setup` gives. See `ExactSetup` and `LossySetup` in stream/v2/setup.py.
Setup: TypeAlias = Any


class StreamReader:
    """Reads a stream from whatever a `StreamFile` takes. Safe for threads, and can be pickled.

    Unless told to `verify`, it trusts an index, and meets damage when it reads that far. To
    `salvage`, it first tries every tile, on `jobs` threads. Given `Passes`, it does neither.
    """

    @single_threaded_blas()
    def __init__(
        self,
        source: bytes | Path | Address | IO[bytes] | Passes,
        *,
        salvage: bool = False,
        verify: bool = False,
        stream: int | None = None,
        jobs: int | None = None,
    ) -> None:
        self._file = source.source if isinstance(source, Passes) else StreamFile(source)
        self.name, self.files = self._file.name, self._file.files
        self._setups: Cache[Setup] = Cache(_KEPT_SETUPS)
        if isinstance(source, Passes):
            self._survey(source, stream)
            return
        # A quick look that finds anything wrong is followed by a slower one, which says what.
        quick_looks = [] if salvage else [_by_headers] if verify else [read_index, _by_headers]
        for look in quick_looks:
            with suppress(StreamError):
                self._survey(Passes(self._file, look), stream)
                if not self.damage:
                    return
        self._survey(passes := Passes(self._file, partial(find_packets, verify=True)), stream)
        if salvage:
            self._salvage(passes, stream, jobs)
        else:
            self.refuse_damage()

    def refuse_damage(self) -> None:
        if self.damage:
            raise StreamError(f"{self.name} is damaged: {self.damage}. {_SALVAGE}")

    @cached_property
    def sensor_numbers(self) -> Sequence[int] | None:
        """For each strip, a number that is equal for equal sensors; None if there is just one."""
        identities = [tiles[0].setup for tiles in self._contents.strips]
        if self.mode is not Mode.COMPRESSIVE or len(set(identities)) == 1:
            return None
        numbers, sensor, number = {}, self.sensor, 0
        for identity in dict.fromkeys(identities):
            earlier, sensor = sensor, self._parse_setup(identity).sensor
            numbers[identity] = number = number + (not sensor.measures_like(earlier))
        return [numbers[identity] for identity in identities] if number else None

    def strip(self, index: int) -> Strip:
        """The measurements of a strip, in a lossy mode."""
        tiles = self._contents.strips[index]
        parts, places = [self._unpack(tile)[0] for tile in tiles], [tile.columns for tile in tiles]
        return _join_tiles(parts, places, self.layout, self.metadata.nodata)

    def step(self, index: int) -> float:
        """The quantiser's step in a strip, in a lossy mode."""
        return self._unpack(self._contents.strips[index][0])[1]

    def samples(self, index: int, out: Array | None = None) -> tuple[Array, Array]:
        """In an exact mode, a strip's samples, and each pixel's squared error; 0 if it is lost."""
        if out is None:
            out = np.empty((len(self.spans[index]), *self.layout.shape[1:]), self.layout.dtype)
        errors = np.zeros(out.shape[:2])
        if self.lost_pixels:
            out[:] = self.metadata.nodata
        for tile in self._contents.strips[index]:
            columns = slice(tile.columns.start, tile.columns.stop)
            part, errors[:, columns] = self._unpack_samples(tile, out[:, columns])
            if not np.may_share_memory(part, out):
                out[:, columns] = part
        return out, errors

    def describe_bounds(self) -> Any:
        """In plain values. Where they follow the noise, each run of rows has its own."""
        if not isinstance(bounds := self.setup.bounds, LevelBound) or bounds.percent:
            return self.setup.describe_bounds()
        runs = (list(run) for _, run in groupby(self._contents.strips, lambda s: s[0].setup))
        return [
            {"rows": [run[0][0].first_row, run[-1][0].rows.stop]}
            | self._setup_of(run[0][0]).describe_bounds()
            for run in runs
        ]

    @cached_property
    def origin(self) -> Origin:
        found = self._contents.firsts.get(kinds.ORIGIN)
        return Origin.parse(self._payload(found) if found else b"")

    @property
    def source_checksum(self) -> int | None:
        end = self._contents.firsts.get(kinds.END)
        return end.first_column if end and end.n_columns else None

    def overview(self) -> Array | None:
        """The picture that the stream carries, unless that shows pixels which are lost."""
        found = None if self.damage else self._contents.firsts.get(kinds.OVERVIEW)
        with self._checking(None):
            return unpack_overview(self._payload(found)) if found else None

    def _survey(self, passes: Passes, stream: int | None, unsound: Container[Packet] = ()) -> None:
        """Learn all about the stream but its samples."""
        with self._file.open() as file:
            contents = self._contents = Contents(file, passes, stream, unsound)
        #: The first strip's.
        self.setup = setup = self._parse_setup(contents.first_setup)
        self.mode: Mode = setup.mode
        self.layout = contents.arrange(setup.layout)
        if not self.mode.exact:
            self.sensor: Sensor = setup.sensor
        self.spans, self.version, self.n_bytes = contents.spans, contents.version, contents.n_bytes
        self.lost_rows, self.lost_pixels = contents.lost_rows, contents.lost_pixels
        self.damage = contents.damage
        #: What the encoder recorded of the whole cube, if it did and all of that is here.
        self.quality = None if self.damage else read_quality(contents.ending, self.layout.n_bands)
        self.coding = Coding(self.mode, setup.bounds if self.mode.exact else None, self.quality)
        with self._checking(None):
            n_bands, dtype = self.layout.n_bands, self.layout.dtype
            stored = Metadata.from_json(self.layout.metadata, bands=n_bands)
            self.metadata = stored.checked_for(n_bands, dtype)
            self._nodata = self.metadata.nodata
            parts = {
                number: {part.rows: partial(self._payload, part) for part in found.values()}
                for number, found in contents.companions.items()
            }
            salvaged = self.damage is not None
            self.companions = open_companions(setup.companions, self.layout, parts, salvaged)
        self.validity = Validity(self.metadata, self.companions)
        self._admit(setup)

    def _salvage(self, passes: Passes, stream: int | None, jobs: int | None) -> None:
        """Leave out the tiles that do not decode, and give lost pixels a value of their own."""
        tiles = [tile for strip in self._contents.strips for tile in strip]
        marks = _marks(self.layout.dtype)
        with start_workers(jobs) as workers:
            taken = list(workers.map(partial(self._marks_in, marks), tiles))
        if unsound := {tile for tile, found in zip(tiles, taken, strict=True) if found is None}:
            self._survey(passes, stream, unsound)
        if self.lost_pixels and self._nodata is None:
            dtype, used = self.layout.dtype, set(chain(*filter(None, taken)))
            if not (free := [mark for mark in marks if mark not in used]):
                dtype = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
            nodata = (free or _marks(dtype))[0]
            self.layout = replace(self.layout, dtype=dtype)
            self.metadata = replace(self.metadata, nodata=nodata.item())
            self.validity = Validity(self.metadata, self.companions)

    def _marks_in(self, marks: Array, tile: Packet) -> list[Any] | None:
        """Those of the marks that a tile's samples take, or None if it does not decode."""
        try:
            if self.mode.exact:
                values = [self._unpack_samples(tile)[0]]
            else:  # A decoder keeps all other samples within the limits, or off the no-data value.
                aside = self._unpack(tile)[0].aside
                values = [aside.fills, aside.constants, aside.samples, np.rint(aside.flagged)]
                values.append(np.array(aside.limits or ()))
        except _Damage:
            return None
        return [mark for mark in marks if any((part == mark).any() for part in values)]

    def _unpack_samples(self, tile: Packet, out: Array | None = None) -> tuple[Array, Array]:
        """A tile's samples, in `out` if that suits, and each pixel's squared error."""
        dtype = self.setup.layout.dtype
        if out is None or out.dtype != dtype or not out.flags.c_contiguous:
            out = np.empty((tile.n_rows, tile.n_columns, self.layout.n_bands), dtype)
        with self._checking(tile):
            unpack = self._setup_of(tile).unpack_samples
            return out, unpack(self._payload(tile), out, self._nodata, tile.columns)

    def _unpack(self, tile: Packet) -> tuple[Strip, float]:
        with self._checking(tile):
            strip, step = self._setup_of(tile).unpack(self._payload(tile), tile.rows, tile.columns)
        return strip, step

    def _setup_of(self, tile: Packet) -> Setup:
        if tile.setup == self._contents.first_setup:
            return self.setup
        return self._setups.get(tile.setup, lambda: self._admit(self._parse_setup(tile.setup)))

    def _admit(self, setup: Setup) -> Setup:
        """Check that a setup belongs with the first, and make it ready for threads."""
        with self._checking(None):
            if _constants(setup) != _constants(self.setup):
                raise StreamError("it describes another cube or sensor")
            if not self.mode.exact:
                _ = setup.projection  # Made once, so that its strips share the one object.
        return setup

    def _parse_setup(self, identity: int) -> Setup:
        with self._file.open() as file:
            payload = b"".join(piece.read(file) or b"" for piece in self._contents.setups[identity])
        if zlib.crc32(payload) != identity:
            raise _Damage(f"{self.name} is damaged: a copy of its setup is lost. {_SALVAGE}")
        # Every version's setup needs Numba, so it is imported late. Version 3 only adds to 2.
        version = importlib.import_module(f"cppca.stream.v{min(self._contents.version, 2)}.setup")
        with self._checking(None):
            return version.parse_setup(payload, self._table_pieces)

    def _table_pieces(self, identity: int) -> list[tuple[range, bytes]]:
        pieces = self._contents.tables[identity].values()
        return [(piece.columns, self._payload(piece)) for piece in pieces]

    def _payload(self, found: Packet) -> bytes:
        with self._file.open() as file:
            payload = found.read(file)
        if payload is None:
            lost = f"{describe_rows([found.rows])} are" if found.kind == kinds.TILE else "a part is"
            raise _Damage(f"{self.name} is damaged: {lost} lost. {_SALVAGE}")
        return payload

    @contextmanager
    def _checking(self, tile: Packet | None) -> Iterator[None]:
        """Say where a sound packet turned out to hold nonsense."""
        try:
            yield
        except _Damage:
            raise
        except (StreamError, InputError, UnicodeError) as error:
            place = f"the strip of {describe_rows([tile.rows])}" if tile else "its setup"
            problem = error if isinstance(error, StreamError) else "a value is out of range"
            remedy = _SALVAGE if tile else "The program that wrote it does not follow the format."
            raise _Damage(f"{self.name} is not valid: in {place}, {problem}. {remedy}") from error


class _Damage(StreamError):
    """An error that already says where it is."""


def _marks(dtype: np.dtype[Any]) -> Array:
    """The values that may mark lost pixels, best first. If all are taken, the type is widened."""
    if dtype.kind == "f":
        return np.array([np.nan])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    # No type is wider than 64 bits, but in these an arbitrary value is as good as free.
    spare = [high // 3] if dtype.itemsize == 8 else []
    return np.array([*([low, high] if low else [high, low]), *spare], dtype)


def _by_headers(file: IO[bytes]) -> list[Packet]:
    """Go from header to header. A tile's payload is checked only when it is decoded."""
    packets = find_packets(file, verify=False)
    return [each for each in packets if each.kind == kinds.TILE or each.read(file) is not None]


def _constants(setup: Setup) -> tuple[Any, ...]:
    """What no change of setup may alter. A sensor may be steered, but keeps its sizes."""
    if setup.mode.exact:
        return setup.layout, np.array(setup.bounds).tobytes()
    weights = None if setup.sensor.weights is None else setup.sensor.weights.tobytes()
    return setup.layout, setup.mode, setup.sensor.n_measurements, weights


def _join_tiles(
    tiles: Sequence[Strip], places: Sequence[range], layout: Layout, nodata: float | None
) -> Strip:
    """Tiles of the same rows, at these columns. The pixels of any others are no-data."""
    if len(places[0]) == layout.n_columns:
        return tiles[0]
    first, grid = tiles[0], (len(tiles[0].values), layout.n_columns)
    n_planes = max(tile.values.shape[2] for tile in tiles)
    values = np.zeros((*grid, n_planes), np.result_type(*(tile.values for tile in tiles)))
    assignment, errors = np.full(grid, UNSENSED, first.assignment.dtype), np.zeros(grid)
    numbers = np.arange(grid[0] * grid[1]).reshape(grid)
    for tile, place in zip(tiles, places, strict=True):
        columns = slice(place.start, place.stop)
        values[:, columns, : tile.values.shape[2]] = tile.values
        assignment[:, columns], errors[:, columns] = tile.assignment, tile.coding_errors
    weights = [tile.n_sensed + 1e-9 for tile in tiles]  # Never all 0.
    distortion = np.average([np.asarray(tile.distortion) for tile in tiles], 0, weights)
    pixels = [numbers[:, place.start : place.stop].ravel() for place in places]
    aside = _join_asides([tile.aside for tile in tiles], pixels, numbers.size, layout, nodata)
    return Strip(first.first_row, values, assignment, first.projection, distortion, aside, errors)


def _join_asides(
    asides: list[SetAside], pixels: list[Array], n_pixels: int, layout: Layout, nodata: float | None
) -> SetAside:
    """`pixels` are the numbers that each tile's pixels have in the strip."""
    n_bands, dtype = layout.n_bands, layout.dtype
    fills = {np.full(n_bands, nodata or 0, dtype).tobytes(): 1}
    labels = np.ones(n_pixels, np.int32)
    flagged_bands = np.unique(np.concatenate([aside.flagged_bands for aside in asides]))
    flagged = np.zeros((n_pixels, len(flagged_bands)))
    # A band is constant only if it has one value in every tile that has a sensed pixel.
    constants = [
        set(zip(a.constant_bands, map(np.generic.tobytes, a.constants.astype(dtype)), strict=True))
        for a in asides
        if not (a.labels.size and a.labels.all())
    ]
    common = sorted(set.intersection(*constants)) if constants else []
    constant_bands = np.array([band for band, _ in common], np.int64)
    positions, samples = [], []
    for aside, own in zip(asides, pixels, strict=True):
        numbers = [fills.setdefault(f.tobytes(), len(fills) + 1) for f in aside.fills.astype(dtype)]
        labels[own] = np.array([0, *numbers])[aside.labels] if numbers else 0
        columns = np.searchsorted(flagged_bands, aside.flagged_bands)
        flagged[np.ix_(own, columns)] = aside.flagged.reshape(len(own), -1)
        local, sensed = ~np.isin(aside.constant_bands, constant_bands), own[labels[own] == 0]
        positions.append(np.add.outer(sensed * n_bands, aside.constant_bands[local]).ravel())
        samples.append(np.tile(aside.constants[local], len(sensed)).astype(dtype))
        pixel, band = np.divmod(aside.positions, n_bands)
        positions.append(own[pixel] * n_bands + band)
        samples.append(aside.samples.astype(dtype))
    limits = [aside.limits for aside in asides if aside.limits]
    return SetAside(
        np.frombuffer(b"".join(fills), dtype).reshape(-1, n_bands),
        labels,
        constant_bands,
        np.frombuffer(b"".join(value for _, value in common), dtype),
        np.concatenate(positions),
        np.concatenate(samples),
        flagged_bands,
        flagged,
        limits=(min(low for low, _ in limits), max(high for _, high in limits)) if limits else None,
        tables=asides[0].tables,
    )
