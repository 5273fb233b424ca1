"""How version 1 packets make up a stream, though their headers name none. This needs no Numba."""

import zlib
from collections.abc import Container, Iterator, Sequence
from typing import IO

from cppca.stream.container.packets import END, SETUP, TILE, Packet

# Places in a setup's payload: the number of columns, of basis axes, and the offset's base and unit.
_N_COLUMNS, _N_AXES, _OFFSET = slice(4, 8), slice(18, 20), slice(41, 57)


def complete_headers(file: IO[bytes], packets: Sequence[Packet]) -> Iterator[Packet]:
    """The packets, those of version 1 with the fields filled in that only later headers have."""
    setups = {p.checksum: p for p in packets if (p.version, p.kind) == (1, SETUP)}
    constants = {identity: _constant_part(p.read(file) or b"") for identity, p in setups.items()}
    streams = {identity: zlib.crc32(part) for identity, part in constants.items()}
    stream = 0
    for packet in packets:
        if packet.version != 1:
            yield packet
            continue
        if packet.kind == SETUP:  # It comes in one piece, and its checksum is its name and number.
            name = packet.checksum
            packet = packet._replace(setup=name, first_row=name, n_columns=packet.length)
        elif packet.kind == TILE:  # It spans every column.
            width = constants.get(packet.setup, b"")[_N_COLUMNS]
            packet = packet._replace(n_columns=int.from_bytes(width, "little"))
        stream = stream if packet.kind == END else streams.get(packet.setup, 0)
        yield packet._replace(stream=stream)


def _constant_part(setup: bytes) -> bytes:
    """What all the setups of a stream have in common.

    A stream that knows its length was coded whole, with one setup. One that was coded line by
    line may change its basis, and nothing else.
    """
    if setup[:4] != bytes(4):
        return setup
    stop = _OFFSET.stop
    for _section in ("metadata", "arrays"):
        stop += 4 + int.from_bytes(setup[stop : stop + 4], "little")
    return setup[: _N_AXES.start] + setup[_N_AXES.stop : _OFFSET.start] + setup[_OFFSET.stop : stop]


def restarts(packet: Packet, setups: Container[int], n_rows: int) -> bool:
    """Whether a tile goes back into a stream's `n_rows` with a new setup, and so begins another."""
    is_tile = (packet.version, packet.kind) == (1, TILE)
    return is_tile and packet.setup not in setups and packet.first_row < n_rows


def introduces(earlier: Packet, tile: Packet) -> bool:
    """Whether a packet is this tile's setup, which does not say what stream it is of."""
    return (earlier.version, earlier.kind, earlier.setup) == (1, SETUP, tile.setup)


def closes(packets: Sequence[Packet], payload: bytes) -> bool:
    """Whether the last packet, with this payload, counts the bytes that come before it."""
    return payload == (packets[-1].start - packets[0].start).to_bytes(8, "little")
