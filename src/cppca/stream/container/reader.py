"""A stream's strips, found and checked. Damage is refused, or salvaged, with the rows named."""

import importlib
import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata import Metadata
from cppca.cube.validity import Validity
from cppca.errors import InputError, StreamError
from cppca.files import reading
from cppca.modes import Coding, Mode
from cppca.sensing.layout import Layout
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Projection, Strip
from cppca.stream.container.companions import open_companions
from cppca.stream.container.contents import Contents, describe_rows
from cppca.stream.container.ending import read_index, read_measured
from cppca.stream.container.mosaic import exact_strip, join_tiles
from cppca.stream.container.packets import TILE, Packet, find_packets
from cppca.stream.container.passes import read_setup

_SALVAGE = "Recover what is intact with `cppca decode --salvage` (salvage=True in Python)."
_KEPT_SETUPS = 4
#: The module with each version's `parse_setup`. Both need Numba, so they load late.
_VERSIONS = {1: "cppca.stream.v1.setup", 2: "cppca.stream.v2.setup"}


class Setup(Protocol):
    """What a setup of any version offers. It unpacks samples if it has `bounds`, else tiles."""

    @property
    def mode(self) -> Mode: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def sensor(self) -> Sensor: ...
    @property
    def projection(self) -> Projection: ...
    @property
    def n_axes(self) -> int: ...

    @property
    def companions(self) -> str:
        """What describes the companion arrays, as JSON."""

    @property
    def bounds(self) -> Array | None:
        """Each band's largest error, if tiles hold samples rather than measurements."""

    def unpack(self, payload: bytes, rows: range, columns: range) -> Strip:
        """A tile of measurements."""

    def unpack_samples(self, payload: bytes, out: Array, nodata: float | None) -> Array:
        """Put a tile of samples in `out`, and return each pixel's squared error."""

    def step(self, payload: bytes, rows: range, columns: range) -> float: ...


class StreamReader:
    """Reads a stream from bytes, a path or a seekable file. Safe for threads, and can be pickled.

    Unless told to `verify`, it trusts an index, and meets damage when it reads that far.
    """

    def __init__(
        self,
        source: bytes | Path | IO[bytes],
        *,
        salvage: bool = False,
        verify: bool = False,
        stream: int | None = None,
    ) -> None:
        self._source = source
        self.name = source.name if isinstance(source, Path) else "The data"
        self.files = (source,) if isinstance(source, Path) else ()
        self._setups: dict[int, Setup] = {}
        self._lock, self._file_lock = threading.Lock(), threading.Lock()
        # Each look is more thorough than the one before, and says better what is wrong.
        for look in (2,) if salvage else range(verify, 3):
            try:
                self._survey(look, stream)
            except StreamError:
                if look == 2:
                    raise
            else:
                if not self.damaged:
                    break
        if self.damaged and not salvage:
            raise StreamError(f"{self.name} is damaged: {self.describe_damage()}. {_SALVAGE}")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_lock": None, "_file_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock(), _file_lock=threading.Lock())

    @property
    def mode(self) -> Mode:
        return self._first.mode

    @property
    def coding(self) -> str:
        return Coding(self.mode, self.bounds, self.measured).description

    @cached_property
    def sensor_numbers(self) -> Sequence[int] | None:
        """For each strip, a number that is equal for equal sensors; None if there is just one."""
        identities = [tiles[0].setup for tiles in self._contents.strips]
        if self.sensor.invertible or len(set(identities)) == 1:
            return None
        numbers, sensor, number = {}, self.sensor, 0
        for identity in dict.fromkeys(identities):
            earlier, sensor = sensor, self._parse_setup(identity).sensor
            numbers[identity] = number = number + (not sensor.measures_like(earlier))
        return [numbers[identity] for identity in identities] if number else None

    def strip(self, index: int) -> Strip:
        """A strip's measurements. Those of an exact stream are its samples."""
        tiles, rows = self._contents.strips[index], self.spans[index]
        setup = self._setup(tiles[0].setup)
        if self.bounds is not None:
            block = np.empty((len(rows), *self.layout.shape[1:]), self.layout.dtype)
            errors = self.samples(index, block)
            return exact_strip(rows.start, block, errors, self.validity, self._projection)
        parts = []
        for tile in tiles:
            with self._checking(tile):
                parts.append(setup.unpack(self._payload(tile), rows, tile.columns))
        return join_tiles(
            parts, [tile.columns for tile in tiles], self.layout, self.validity.nodata
        )

    def samples(self, index: int, out: Array) -> Array:
        """Put a strip of an exact stream in `out`. Returns each pixel's squared error, or NaN."""
        tiles, errors = self._contents.strips[index], np.full(out.shape[:2], np.nan)
        setup = self._setup(tiles[0].setup)
        if self.lost_pixels:
            out[:] = self.metadata.nodata
        for tile in tiles:
            columns = slice(tile.columns.start, tile.columns.stop)
            part = out[:, columns]
            if part.dtype != self.layout.dtype or not part.flags.c_contiguous:
                part = np.empty(part.shape, self.layout.dtype)
            with self._checking(tile):
                errors[:, columns] = setup.unpack_samples(self._payload(tile), part, self._nodata)
            if not np.may_share_memory(part, out):
                out[:, columns] = part
        return errors

    def step(self, index: int) -> float:
        tile = self._contents.strips[index][0]
        setup = self._setup(tile.setup)
        with self._checking(tile):
            return setup.step(self._payload(tile), tile.rows, tile.columns)

    def describe_damage(self) -> str:
        return self._contents.describe_damage()

    def _survey(self, look: int, stream: int | None) -> None:
        """Find the packets through the index (0), by their headers (1), or checking all (2)."""
        with self._open() as file:
            packets = (not look and read_index(file)) or []
            if not packets:
                # A tile's payload is checked when it is read.
                packets = list(find_packets(file, verify=look == 2))
                packets = [p for p in packets if p.kind == TILE or p.read(file) is not None]
            contents = self._contents = Contents(file, packets, self.name, stream)
        self._setups.clear()
        self._first = first = self._parse_setup(contents.first_setup)
        self._setups[contents.first_setup] = first
        self.sensor, self.bounds, self.n_axes = first.sensor, first.bounds, first.n_axes
        self.layout = contents.arrange(first.layout)
        self.spans: Sequence[range] = contents.spans
        self.version, self.n_bytes = contents.version, contents.n_bytes
        self.lost_rows, self.lost_pixels = contents.lost_rows, contents.lost_pixels
        self.damaged = contents.damaged
        #: What the encoder measured of the whole cube, if it did and all of that is here.
        self.measured = (
            None if self.damaged else read_measured(contents.ending or b"", self.layout.n_bands)
        )
        with self._checking(None):
            self.metadata, self._projection = self._metadata(), first.projection
            parts = {
                number: {part.rows: partial(self._payload, part) for part in found.values()}
                for number, found in contents.companions.items()
            }
            self.companions = open_companions(first.companions, self.layout, parts, self.damaged)
        self.validity = Validity(self.metadata, self.companions)

    def _metadata(self) -> Metadata:
        """The cube's, with a no-data value declared if lost pixels need one."""
        n_bands, dtype = self.layout.n_bands, self.layout.dtype
        metadata = Metadata.from_json(self.layout.metadata, bands=n_bands).checked_for(
            n_bands, dtype
        )
        self._nodata = metadata.nodata
        if metadata.nodata is not None or not self.lost_pixels:
            return metadata
        limits = None if dtype.kind == "f" else np.iinfo(dtype)
        return replace(metadata, nodata=np.nan if limits is None else limits.min or limits.max)

    def _setup(self, identity: int) -> Setup:
        with self._lock:
            if identity not in self._setups:
                setup, first = self._parse_setup(identity), self._first
                with self._checking(None):
                    if _kind(setup) != _kind(first):
                        raise StreamError("it describes another cube or sensor")
                    _ = setup.projection  # Made once, so that its strips share the one object.
                if len(self._setups) == _KEPT_SETUPS:
                    del self._setups[next(iter(self._setups))]
                self._setups[identity] = setup
            return self._setups[identity]

    def _parse_setup(self, identity: int) -> Setup:
        with self._open() as file:
            payload = read_setup(file, identity, self._contents.setups)
        if payload is None:
            raise _Damage(f"{self.name} is damaged: a copy of its setup is lost. {_SALVAGE}")
        with self._checking(None):
            setup: Setup = importlib.import_module(_VERSIONS[self._contents.version]).parse_setup(
                payload
            )
        return setup

    def _payload(self, found: Packet) -> bytes:
        with self._open() as file:
            payload = found.read(file)
        if payload is None:
            lost = f"{describe_rows([found.rows])} are" if found.kind == TILE else "an array is"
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
            raise _Damage(
                f"{self.name} is not valid: in {place}, {problem}. "
                "The program that wrote it does not follow the format."
            ) from error

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        source = self._source
        with reading(source if isinstance(source, Path) else "the stream"):
            if isinstance(source, bytes | Path):
                with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
                    yield file
            else:
                with self._file_lock:
                    yield source


class _Damage(StreamError):
    """An error that already says where it is."""


def _kind(setup: Setup) -> tuple[Any, ...]:
    """What no change of setup may alter. A sensor may be steered, but keeps its sizes."""
    sensor = setup.sensor
    arrays = (
        None if array is None else array.tobytes() for array in (sensor.weights, setup.bounds)
    )
    return setup.layout, sensor.n_measurements, sensor.invertible, *arrays
