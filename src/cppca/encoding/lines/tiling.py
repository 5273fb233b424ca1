"""Cut a strip into tiles whose packets stay within a size."""

import math
from collections.abc import Callable
from typing import NamedTuple

from cppca.arrays import Array
from cppca.cube.validity import Validity
from cppca.encoding.scoring import TileCost
from cppca.errors import TargetError
from cppca.sensing.layout import Layout
from cppca.stream.container.packets import HEADER_SIZE

# A tile is cut to take this share of a packet, so that few have to be coded twice. About this many
# of its bytes do not grow with its pixels.
_FULLNESS, _FIXED = 0.95, 64

Code = Callable[[range, range, Array, float], tuple[bytes, TileCost]]


class Downlink(NamedTuple):
    """What the lines are, and the packets that they go down in."""

    layout: Layout
    validity: Validity
    packet_bytes: int | None

    @property
    def room(self) -> float:
        return (self.packet_bytes or math.inf) - HEADER_SIZE


class CodedTile(NamedTuple):
    rows: range
    columns: range
    payload: bytes
    cost: TileCost


def size_of(tiles: list[CodedTile]) -> int:
    return sum(HEADER_SIZE + len(tile.payload) for tile in tiles)


class Tiler:
    """Each payload takes at most `room` bytes. With no limit, a strip is one tile."""

    def __init__(self, room: float) -> None:
        self._room = room
        #: The pixels that a packet should hold, going by the latest one.
        self.n_pixels = math.inf

    def cut(self, code: Code, first_row: int, block: Array, step: float) -> list[CodedTile]:
        rows, n_columns = range(first_row, first_row + len(block)), block.shape[1]
        tiles, start = [], 0
        while left := n_columns - start:
            count = max(1, math.ceil(left / max(1, self.n_pixels / len(rows))))
            columns = range(start, start + max(1, left // count))
            payload, cost = code(rows, columns, block[:, start : columns.stop], step)
            ratio = (_FULLNESS * self._room - _FIXED) / max(len(payload) - _FIXED, 1)
            self.n_pixels = len(rows) * len(columns) * ratio
            if len(payload) <= self._room:
                tiles.append(CodedTile(rows, columns, payload, cost))
                # A lone pixel is stored whole, so it says little of what two would take.
                start, self.n_pixels = columns.stop, max(self.n_pixels, 2)
            elif len(columns) == 1 and len(rows) > 1:
                half = len(rows) // 2
                top = self.cut(code, first_row, block[:half], step)
                return top + self.cut(code, first_row + half, block[half:], step)
            elif len(columns) == 1:
                raise TargetError(
                    f"One pixel of line {first_row} takes {len(payload) + HEADER_SIZE:,} bytes; "
                    "give that many packet_bytes or more, or a coarser step."
                )
        return tiles
