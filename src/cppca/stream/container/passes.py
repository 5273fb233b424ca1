"""Sort a file's packets into streams. A file may hold several passes of a sensor, in any state."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import IO

from cppca.stream.container.packets import END, PRIOR, SETUP, TILE, Packet
from cppca.stream.v1 import framing

#: The pieces of each setup that is complete, by its checksum.
Setups = dict[int, list[Packet]]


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
        if packet.kind == TILE:
            self._setups.add(packet.setup)
        if packet.kind in (TILE, END):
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
    if packet.kind == END:
        return END
    owner = 0 if packet.kind in (TILE, SETUP) else packet.setup
    return packet.kind, owner, packet.first_row, packet.first_column


def find_setups(packets: Iterable[Packet]) -> Setups:
    """The setups of which every piece is there, in one copy or another."""
    pieces: dict[int, dict[int, Packet]] = defaultdict(dict)
    for packet in packets:
        if packet.kind == SETUP:
            pieces[packet.setup].setdefault(packet.first_column, packet)
    setups = {}
    for identity, found in pieces.items():
        ordered, reached = [], 0
        while reached in found:
            ordered.append(found.pop(reached))
            reached += ordered[-1].length
        if ordered and reached == ordered[0].n_columns:
            setups[identity] = ordered
    return setups


def read_setup(file: IO[bytes], identity: int, setups: Setups) -> bytes | None:
    """The payload, or None if it is damaged."""
    payload = b"".join(piece.read(file) or b"" for piece in setups[identity])
    return payload if zlib.crc32(payload) == identity else None


def split_passes(packets: list[Packet], setups: Setups) -> list[list[Packet]]:
    """The streams that have a tile which can be decoded, in the order that they begin."""
    passes: list[_Pass] = []
    latest: dict[tuple[int, int], _Pass] = {}
    for packet in (packet for packet in packets if packet.kind != PRIOR):
        current = latest.get(key := (packet.version, packet.stream))
        if current is None or current.contradicts(packet):
            current = latest[key] = current.successor(packet) if current else _Pass()
            passes.append(current)
        current.add(packet)
    return [
        found.packets
        for found in passes
        if any(packet.kind == TILE and packet.setup in setups for packet in found.packets)
    ]
