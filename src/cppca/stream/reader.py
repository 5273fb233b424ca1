"""A stream's strips, found and checked. Damage is refused, or salvaged, with the rows named."""

import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from cppca.arrays import check_cube
from cppca.errors import InputError, StreamError
from cppca.files import reading
from cppca.sensing.strips import Strip
from cppca.stream.packets import END, PRIOR, SETUP, STRIP, Packet, find_packets
from cppca.stream.v1.payloads import MAX_STRIP_SAMPLES, read_step, unpack_strip
from cppca.stream.v1.setup import Setup

_SALVAGE = "Recover what is intact with `cppca decode --salvage` (salvage=True in Python)."
# Salvage marks at most this many samples as lost, or this many for each one that it recovers.
_MOST_LOST, _MOST_LOST_RATIO = 1 << 26, 64
_KEPT_SETUPS = 4


class StreamReader:
    """Reads a stream from bytes or a file. Safe for threads, and can be pickled."""

    def __init__(
        self, source: bytes | Path, *, salvage: bool = False, verify: bool = False
    ) -> None:
        self._source = source
        self.name = "The data" if isinstance(source, bytes) else source.name
        self.files = () if isinstance(source, bytes) else (source,)
        self._setups: dict[int, Setup] = {}
        self._lock = threading.Lock()
        self.damaged = False
        self._index(verify or salvage)
        if self.damaged and not (verify or salvage):
            self._index(verify=True)
        if self.damaged and not salvage:
            raise StreamError(f"{self.name} is damaged: {self.describe_damage()}. {_SALVAGE}")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def strip(self, index: int) -> Strip:
        found = self._strips[index]
        with self._checking(found):
            setup = self._setup(found.setup)
            with self._lock:  # Made once, so that all its strips share the one object.
                _ = setup.projection
            return unpack_strip(self._payload(found), setup, found.rows)

    def step(self, index: int) -> float:
        with self._checking(self._strips[index]):
            return read_step(self._payload(self._strips[index]))

    def describe_damage(self) -> str:
        problems = [f"{describe_rows(self.lost_rows)} lost"] if self.lost_rows else []
        if self.ends_early:
            problems.append(f"it ends early, so any rows from {self.layout.n_rows} on are lost")
        return ", and ".join(problems) or "no rows are lost, but some of its other bytes are wrong"

    def _index(self, verify: bool) -> None:
        with self._open() as file:
            self.n_bytes = file.seek(0, io.SEEK_END)
            packets = list(find_packets(file, verify=verify))
            copies = [p for p in packets if p.kind == SETUP]
            self._copies = {p.checksum: p for p in copies if p.read(file) is not None}
            end = next((p for p in packets if p.kind == END), None)
            length = end.read(file) if end else None
        self._strips: list[Packet] = []
        for found in packets:
            follows = not self._strips or found.rows.start >= self._strips[-1].rows.stop
            # What comes after the end belongs to some other stream.
            inside = end is None or found.start < end.start
            if found.kind == STRIP and found.setup in self._copies and follows and inside:
                self._strips.append(found)
        if not self._strips:
            raise StreamError(self._why_empty(packets))
        self.spans: Sequence[range] = [found.rows for found in self._strips]
        first = self._setup(self._strips[0].setup)
        self.sensor, self.layout = first.sensor, first.layout
        self._measure(end)
        accounted = sum(p.stop - p.start for p in (*self._strips, *copies, *([end] if end else [])))
        closed = end and length == end.start.to_bytes(8, "little")
        whole = end and closed and end.rows.start == self.layout.n_rows and not self.ends_early
        self.damaged = not whole or accounted != self.n_bytes or bool(self.lost_rows)

    def _measure(self, end: Packet | None) -> None:
        """Find the number of rows and which are lost."""
        row_samples = self.layout.n_columns * self.layout.n_bands
        kept, last = sum(map(len, self.spans)), self.spans[-1].stop
        most = kept + max(_MOST_LOST // row_samples, _MOST_LOST_RATIO * kept)
        stated = self.layout.n_rows or (end.rows.start if end else 0)
        self.ends_early = not 0 < stated <= most
        n_rows = last if self.ends_early else stated
        heights = [len(rows) for rows in self.spans]
        if not (
            last <= n_rows <= most
            and 0 < min(heights) <= max(heights) <= MAX_STRIP_SAMPLES // row_samples
        ):
            raise StreamError(f"{self.name} is not valid: its strips' rows are out of range.")
        self.layout = replace(self.layout, n_rows=n_rows)
        try:
            check_cube(self.layout.shape, self.layout.dtype)
        except InputError as error:
            raise StreamError(f"{self.name} is not valid. {error}") from None
        stops = [0, *(rows.stop for rows in self.spans)]
        starts = [*(rows.start for rows in self.spans), n_rows]
        self.lost_rows = [gap for gap in map(range, stops, starts) if gap]

    def _why_empty(self, packets: list[Packet]) -> str:
        if not packets:
            return f"{self.name} is not a cppca stream, or none of it is intact; check the file."
        if packets[0].kind == PRIOR:
            return f"{self.name} is a prior, not a stream; give it to `cppca encode --prior`."
        return f"{self.name} is damaged: all rows are lost, so nothing can be salvaged."

    def _setup(self, identity: int) -> Setup:
        with self._lock:
            if identity not in self._setups:
                if len(self._setups) == _KEPT_SETUPS:
                    del self._setups[next(iter(self._setups))]
                self._setups[identity] = self._parse_setup(identity)
            return self._setups[identity]

    def _parse_setup(self, identity: int) -> Setup:
        with self._checking(self._copies[identity]):
            setup = Setup.parse(self._payload(self._copies[identity]))
            if identity != self._strips[0].setup:
                layout = replace(setup.layout, n_rows=self.layout.n_rows)
                if layout != self.layout or not setup.sensor.measures_like(self.sensor):
                    raise StreamError("it describes another cube or sensor")
                setup = replace(setup, sensor=self.sensor)
            return setup

    def _payload(self, found: Packet) -> bytes:
        with self._open() as file:
            payload = found.read(file)
        if payload is None:
            raise _Damage(f"{self.name} is damaged: {describe_rows([found.rows])} lost. {_SALVAGE}")
        return payload

    @contextmanager
    def _checking(self, found: Packet) -> Iterator[None]:
        """Say where a sound packet turned out to hold nonsense."""
        try:
            yield
        except _Damage:
            raise
        except StreamError as error:
            rows = f"the strip of rows {found.rows.start} to {found.rows.stop - 1}"
            raise _Damage(
                f"{self.name} is not valid: in {rows if found.rows else 'its setup'}, {error}. "
                "The program that wrote it does not follow the format."
            ) from None

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        if isinstance(self._source, bytes):
            yield io.BytesIO(self._source)
        else:
            with reading(self._source), self._source.open("rb") as file:
                yield file


class _Damage(StreamError):
    """An error that already says where it is."""


def describe_rows(spans: Sequence[range]) -> str:
    """Such as "rows 0 to 15 and 48 to 63 are", counting from 0."""
    names = [f"{span.start} to {span.stop - 1}" for span in spans[:20]]
    more = f" and {len(spans) - 20} more runs" if len(spans) > 20 else ""
    return f"rows {', '.join(names)}{more} are"
