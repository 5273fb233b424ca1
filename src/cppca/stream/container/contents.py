"""Which packets make up one stream of a file, and what is lost. No tile is decoded here.

A file may hold several passes of a sensor, in any state.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import IO

from cppca.checks import MAX_ROW_SAMPLES, check_cube, whole_number
from cppca.errors import InputError, StreamError
from cppca.sensing.layout import Layout
from cppca.stream.container import packets as kinds
from cppca.stream.container import summary
from cppca.stream.container.packets import Packet, StreamFile
from cppca.stream.v1 import framing

#: The pieces of each setup that is complete, by its checksum.
Setups = dict[int, list[Packet]]
# A small file must not ask for a huge cube, so salvage marks at most this many samples as lost,
# or this many for each one that it recovers.
_MOST_LOST, _MOST_LOST_RATIO = 1 << 26, 64
# Damage names this many runs of rows, to keep a message short.
_NAMED_RUNS = 20
_CLOSES = {1: framing.closes, 2: summary.closes, 3: summary.closes}


class SeveralStreams(StreamError):
    """A file of several passes, of which none was chosen."""

    passes: "Passes"


@dataclass
class _Pass:
    """The packets of one stream, in the order of the file."""

    packets: list[Packet] = field(default_factory=list)
    _checksums: dict[Hashable, tuple[int, int]] = field(default_factory=dict)
    _setups: set[int] = field(default_factory=set)
    _reached: int = 0
    #: How many of the latest packets repeat the first ones.
    _n_repeats: int = 0

    def contradicts(self, packet: Packet) -> bool:
        """Whether this packet must be of another pass."""
        content = packet.setup, packet.checksum
        differs = self._checksums.get(_place(packet), content) != content
        return differs or framing.restarts(packet, self._setups, self._reached)

    def add(self, packet: Packet) -> None:
        places = (self._n_repeats, 0) if self.packets else ()
        repeats = (place + 1 for place in places if self.packets[place].header == packet.header)
        self._n_repeats = next(repeats, 0)
        self._checksums[_place(packet)] = packet.setup, packet.checksum
        self.packets.append(packet)
        if packet.kind == kinds.TILE:
            self._setups.add(packet.setup)
        if packet.kind in (kinds.TILE, kinds.END):
            self._reached = max(self._reached, packet.rows.stop)

    def successor(self, packet: Packet) -> "_Pass":
        """The pass that this packet is of.

        Two passes may begin with equal packets, as in the dark. It takes the second run of those.
        """
        following = _Pass()
        n_taken = max(self._n_repeats, framing.introduces(self.packets[-1], packet))
        start = len(self.packets) - n_taken
        for earlier in self.packets[start:]:
            following.add(earlier)
        del self.packets[start:]
        return following


def _place(packet: Packet) -> Hashable:
    """What two packets of one stream share only if they are copies."""
    if packet.kind == kinds.END:
        return kinds.END
    owner = 0 if packet.kind in (kinds.TILE, kinds.SETUP) else packet.setup
    return packet.kind, owner, packet.first_row, packet.first_column


def _pieces(packets: Iterable[Packet], kind: bytes) -> dict[int, dict[int, Packet]]:
    """One copy of each packet of a kind, by what it is a piece of and where it starts."""
    pieces: dict[int, dict[int, Packet]] = defaultdict(dict)
    for packet in (packet for packet in packets if packet.kind == kind):
        start = packet.first_row if kind == kinds.COMPANION else packet.first_column
        pieces[packet.setup].setdefault(start, packet)
    return pieces


def _find_setups(packets: Iterable[Packet]) -> Setups:
    """The setups of which every piece is there, in one copy or another."""
    setups = {}
    for identity, found in _pieces(packets, kinds.SETUP).items():
        ordered, reached = [], 0
        while reached in found:
            ordered.append(found.pop(reached))
            reached += ordered[-1].length
        if ordered and reached == ordered[0].n_columns:
            setups[identity] = ordered
    return setups


def _split_passes(packets: list[Packet], setups: Setups) -> list[list[Packet]]:
    """The streams that have a tile which can be decoded, in the order that they begin."""
    passes: list[_Pass] = []
    latest: dict[tuple[int, int], _Pass] = {}
    for packet in (packet for packet in packets if packet.kind != kinds.PRIOR):
        current = latest.get(key := (packet.version, packet.stream))
        if current is None or current.contradicts(packet):
            current = latest[key] = current.successor(packet) if current else _Pass()
            passes.append(current)
        current.add(packet)
    return [found.packets for found in passes if _decodable(found.packets, setups)]


def _decodable(packets: list[Packet], setups: Setups) -> list[Packet]:
    return [packet for packet in packets if packet.kind == kinds.TILE and packet.setup in setups]


class Passes:
    """The packets that `look` finds in a file, sorted into its streams."""

    def __init__(self, source: StreamFile, look: Callable[[IO[bytes]], Iterable[Packet]]) -> None:
        with source.open() as file:
            packets = list(framing.complete_headers(file, list(look(file))))
        self.source, self.setups = source, _find_setups(packets)
        self.streams = _split_passes(packets, self.setups)
        if not self.streams:
            raise StreamError(_why_empty(source.name, packets))

    def choose(self, stream: int | None) -> list[Packet]:
        """The packets of the stream with this number, or of the only one."""
        count = len(self.streams)
        if stream is None and count > 1:
            several = SeveralStreams(
                f"{self.source.name} holds {count} streams, such as passes of one sensor. Take one "
                f"out with `cppca decode --stream N` (stream= in Python), from 0 to {count - 1}."
            )
            several.passes = self
            raise several
        return self.streams[whole_number("stream", stream or 0, 0, count - 1)]


class Contents:
    """Of one stream, less the tiles that are `unsound`. `arrange` completes it."""

    def __init__(
        self, file: IO[bytes], passes: Passes, stream: int | None, unsound: Container[Packet]
    ) -> None:
        self._name, self.setups, own = passes.source.name, passes.setups, passes.choose(stream)
        self.version, self.n_bytes = own[0].version, sum(p.stop - p.start for p in own)
        #: The first packet of each kind.
        self.firsts = {packet.kind: packet for packet in reversed(own)}
        self._end = self.firsts.get(kinds.END)
        #: The end packet's payload, if it vouches for all the other packets.
        self.ending = self._end.read(file) if self._end is own[-1] else None
        alone = len(passes.streams) > 1 or self.n_bytes == file.seek(0, io.SEEK_END)
        unbroken = self.n_bytes == own[-1].stop - own[0].start
        if not (self.ending and alone and unbroken and _CLOSES[self.version](own, self.ending)):
            self.ending = None
        self._tiles = [tile for tile in _decodable(own, self.setups) if tile not in unsound]
        if not self._tiles:
            raise StreamError(_why_empty(self._name, own))
        self.first_setup = min(self._tiles, key=lambda tile: tile.first_row).setup
        self.tables, self.companions = _pieces(own, kinds.TABLES), _pieces(own, kinds.COMPANION)

    def arrange(self, layout: Layout) -> Layout:
        """Arrange the tiles in strips, and find what is lost. Returns the layout with its rows."""
        #: The tiles of each strip, from the left.
        self.strips: list[list[Packet]] = []
        for tile in sorted(self._tiles, key=lambda tile: (tile.first_row, tile.first_column)):
            last = self.strips[-1][-1] if self.strips else None
            if not last or tile.first_row >= last.rows.stop:
                self.strips.append([tile])
            elif (tile.rows, tile.setup) == (last.rows, last.setup) and (
                tile.first_column >= last.columns.stop
            ):
                self.strips[-1].append(tile)
        self.spans = [strip[0].rows for strip in self.strips]
        tiles = [tile for strip in self.strips for tile in strip]
        row_samples, last_row = layout.n_columns * layout.n_bands, self.spans[-1].stop
        kept = sum(tile.n_rows * tile.n_columns for tile in tiles)
        most = kept + max(_MOST_LOST // layout.n_bands, _MOST_LOST_RATIO * kept)
        stated = layout.n_rows or (self._end.first_row if self._end else 0)
        self.ends_early = not 0 < stated * layout.n_columns <= most
        layout = replace(layout, n_rows=last_row if self.ends_early else stated)
        if not (
            last_row <= layout.n_rows
            and layout.n_pixels <= most
            and all(0 < tile.n_rows <= MAX_ROW_SAMPLES // row_samples for tile in tiles)
            and all(tile.first_column < tile.columns.stop <= layout.n_columns for tile in tiles)
        ):
            raise StreamError(f"{self._name} is not valid: its strips' rows are out of range.")
        try:
            check_cube(layout.shape, layout.dtype)
        except InputError as error:
            raise StreamError(f"{self._name} is not valid. {error}") from None
        stops = [0, *(rows.stop for rows in self.spans)]
        starts = [*(rows.start for rows in self.spans), layout.n_rows]
        self.lost_rows = [gap for gap in map(range, stops, starts) if gap]
        self.lost_pixels = layout.n_pixels - kept
        closed = self.ending and self._end and self._end.first_row == layout.n_rows
        intact = closed and tiles == self._tiles and not (self.ends_early or self.lost_pixels)
        #: All that is wrong, in words; or None.
        self.damage = None if intact else self._describe_damage(layout.n_columns)
        return layout

    def _describe_damage(self, n_columns: int) -> str:
        problems = [f"{describe_rows(self.lost_rows)} are lost"] if self.lost_rows else []
        widths = (sum(tile.n_columns for tile in strip) for strip in self.strips)
        if holed := [rows for rows, n in zip(self.spans, widths, strict=True) if n < n_columns]:
            problems.append(f"parts of {describe_rows(holed)} are lost")
        if self.ends_early:
            problems.append(f"it ends early, so any rows from {self.spans[-1].stop} on are lost")
        return ", and ".join(problems) or "no rows are lost, but some of its other bytes are wrong"


def describe_rows(spans: list[range]) -> str:
    """Such as "rows 0 to 15, 48 to 63", counting from 0."""
    names = [f"{span.start} to {span.stop - 1}" for span in spans[:_NAMED_RUNS]]
    more = f" and {len(spans) - len(names)} more runs" if len(spans) > len(names) else ""
    return f"rows {', '.join(names)}{more}"


def _why_empty(name: str, packets: list[Packet]) -> str:
    if not packets:
        return f"{name} is not a cppca stream, or none of it is intact; check the file."
    if packets[0].kind == kinds.PRIOR:
        return f"{name} is a prior, not a stream; give it to `cppca encode --prior`."
    return f"{name} is damaged: all rows are lost, so nothing can be salvaged."
