"""Which tiles one stream of a file holds, and what is lost. No tile is decoded here."""

import io
from collections import defaultdict
from dataclasses import replace
from typing import IO

from cppca.checks import MAX_ROW_SAMPLES, check_cube, whole_number
from cppca.errors import InputError, StreamError
from cppca.sensing.layout import Layout
from cppca.stream.container import ending
from cppca.stream.container.packets import COMPANION, END, PRIOR, TILE, Packet
from cppca.stream.container.passes import find_setups, split_passes
from cppca.stream.v1 import framing

# A small file must not ask for a huge cube, so salvage marks at most this many samples as lost,
# or this many for each one that it recovers.
_MOST_LOST, _MOST_LOST_RATIO = 1 << 26, 64
# Damage names this many runs of rows, to keep a message short.
_NAMED_RUNS = 20
_CLOSES = {1: framing.closes, 2: ending.closes}


class SeveralStreams(StreamError):
    """A file of several passes, of which none was chosen."""

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count


class Contents:
    """Of the stream with this number, or of the only one. `arrange` completes it."""

    def __init__(
        self, file: IO[bytes], packets: list[Packet], name: str, stream: int | None
    ) -> None:
        packets = list(framing.complete_headers(file, packets))
        self._name, self.setups = name, find_setups(packets)
        passes = split_passes(packets, self.setups)
        if not passes:
            raise StreamError(_why_empty(name, packets))
        if stream is None and len(passes) > 1:
            raise SeveralStreams(
                f"{name} holds {len(passes)} streams, such as passes of one sensor. Choose one "
                f"with --stream (stream= in Python), from 0 to {len(passes) - 1}.",
                len(passes),
            )
        own = passes[whole_number("stream", stream or 0, 0, len(passes) - 1)]
        self.version, self.n_bytes = own[0].version, sum(p.stop - p.start for p in own)
        self._end = next((packet for packet in own if packet.kind == END), None)
        #: The end packet's payload, if it vouches for all the others.
        self.ending = self._end.read(file) if self._end and self._end is own[-1] else None
        alone = len(passes) > 1 or self.n_bytes == file.seek(0, io.SEEK_END)
        unbroken = self.n_bytes == own[-1].stop - own[0].start
        if not (self.ending and alone and unbroken and _CLOSES[self.version](own, self.ending)):
            self.ending = None
        self._tiles = [p for p in own if p.kind == TILE and p.setup in self.setups]
        self.first_setup = min(self._tiles, key=lambda tile: tile.first_row).setup
        #: The parts of each companion array, by its number and their first index.
        self.companions: dict[int, dict[int, Packet]] = defaultdict(dict)
        for part in (packet for packet in own if packet.kind == COMPANION):
            self.companions[part.setup][part.first_row] = part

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
    if packets[0].kind == PRIOR:
        return f"{name} is a prior, not a stream; give it to `cppca encode --prior`."
    return f"{name} is damaged: all rows are lost, so nothing can be salvaged."
