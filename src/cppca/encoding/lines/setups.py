"""Code strips as they come: learn a setup from the latest lines, and renew it when that pays."""

import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.checks import real_array
from cppca.encoding.detector import TablePlan
from cppca.encoding.exact.design import design_predictor
from cppca.encoding.exact.tile import ExactEncoder
from cppca.encoding.lines.detector import PassTables
from cppca.encoding.lines.promise import Promise
from cppca.encoding.lines.tiling import CodedTile, Downlink, Tiler, size_of
from cppca.encoding.sample import Patches, cut_patches
from cppca.encoding.spool import TileEncoder
from cppca.errors import InputError
from cppca.modes import Bounds
from cppca.screening.detector import DetectorTables
from cppca.sensing.layout import STRIP_ROWS
from cppca.stream.container.writer import setup_size
from cppca.stream.v2.setup import ExactSetup

# A setup is designed for this many times the lines that it is learned from, and must pay for itself
# within that many lines. A scene that has lasted longer is expected to last as long again, and then
# the setup must pay within this share of it.
_HORIZON, _PAYBACK = 2.5, 0.25


class StripBudget(NamedTuple):
    """In bytes: what a strip should take, and the most that it and any new setup may."""

    aim: float = math.inf
    most: float = math.inf
    #: What a new setup may take.
    spare: float = math.inf

    def less(self, n_bytes: int) -> "StripBudget":
        return StripBudget(self.aim, self.most - n_bytes, self.spare - n_bytes)


class LineCoder(ABC):
    """Renews the setup. A subclass designs it, and says what a strip costs."""

    encoder: TileEncoder | None = None
    step = 0.0
    #: A budget's bytes for each line, and what headers may take beyond it.
    line_bytes, allowance = math.inf, 0
    #: Whether no design could differ from the last.
    _settled = False

    def __init__(self, link: Downlink, tables: PassTables) -> None:
        self._layout, self._validity, self._packet_bytes = link
        self.dtype, self._line_shape = link.layout.dtype, link.layout.shape[1:]
        self.tables, self._tiler, self._promise = tables, Tiler(link.room), Promise()
        #: The latest lines, as (first row, block) pairs.
        self._recent: deque[tuple[int, Array]] = deque()

    def checked(self, lines: Any) -> Array:
        """A line or a stack of them, as a stack that `dtype` can hold."""
        if np.ma.is_masked(lines):
            if self._validity.nodata is None and self.dtype.kind != "f":
                raise InputError("Masked integer lines need metadata=Metadata(nodata=...).")
            lines = lines.filled(np.nan if self._validity.nodata is None else self._validity.nodata)
        block = real_array("lines", lines)
        block = block[None] if block.ndim == 2 else block
        if block.shape[1:] != self._line_shape or not np.can_cast(block.dtype, self.dtype):
            raise InputError(
                f"The lines are {block.dtype} of shape {block.shape}; give {self.dtype} of "
                f"shape {self._line_shape}, or a stack of those."
            )
        return block

    def code(self, first_row: int, block: Array, budget: StripBudget) -> list[CodedTile]:
        """The tiles of the next strip. `encoder` may be a new one afterwards."""
        self._recent.append((first_row, block))
        while first_row + len(block) - self._recent[0][0] - len(self._recent[0][1]) >= STRIP_ROWS:
            self._recent.popleft()
        earlier, tables = self.encoder, self.tables
        tiles = self._cut(earlier, self.step) if earlier else []
        stale = False
        if not self._settled:
            self._promise.see(first_row, block, self._validity.nodata)
            stale = not (earlier and self._promise.holds(self._price_of(tiles)))
        if tables.observe(first_row, block, self._patches, stale):
            tables.review(self._patches, self._errors, self.line_bytes)
        # New tables need a new setup, which may be larger than the last.
        if parcel := tables.adopt(budget.spare - (2 * self._size(earlier) if earlier else 0)):
            self.encoder, tiles, stale = None, [], True
            budget = budget.less(2 * parcel.size)
        if stale:
            tiles = self._renew(tiles, budget.spare)
        assert self.encoder
        if self.encoder is not earlier:
            budget = budget.less(self._size(self.encoder))
        price = self._price_of(tiles)
        tiles = self._fit(tiles, budget)
        self._promise.reprice(self._price_of(tiles) / price)
        return tiles

    def _renew(self, tiles: list[CodedTile], spare: float) -> list[CodedTile]:
        """Design a setup of at most `spare` bytes, and take it if it soon pays for itself."""
        heights, age = [len(block) for _, block in self._recent], self._promise.age
        horizon = max(_HORIZON * sum(heights), age)
        candidate = self._design(int(horizon * self._layout.n_columns), spare)
        if self.encoder and self._size(candidate) > spare:
            return tiles
        better = self._cut(candidate, self.step)
        before, after = self._price_of(tiles), self._price_of(better)
        n_strips = max(sum(heights), _PAYBACK * age) / heights[-1]
        if heights[-1] < heights[0]:  # The last strip must pay for both copies itself.
            n_strips = 0.5
        renewed = not tiles or (before - after) * n_strips >= len(candidate.setup.payload)
        self._promise.record(before, after, renewed=renewed)
        if not renewed:
            return tiles
        self.encoder = candidate
        return better

    def _latest(self) -> tuple[int, Array]:
        return self._recent[0][0], np.concatenate([block for _, block in self._recent])

    def _patches(self, n_pixels: int, width: int, bad_bands: Array | None = None) -> list[Patches]:
        """A `Sampler` of the latest lines."""
        first_row, lines = self._latest()
        invalid = self._validity.invalid_mask(first_row, lines)
        return [cut_patches(first_row, lines, invalid, n_pixels, width, bad_bands)]

    def _cut(self, encoder: TileEncoder, step: float) -> list[CodedTile]:
        return self._tiler.cut(encoder.code, *self._recent[-1], step)

    def _size(self, encoder: TileEncoder) -> int:
        """Of the two copies of its setup."""
        return 2 * setup_size(encoder.setup.payload, self._packet_bytes)

    def _price_of(self, tiles: list[CodedTile]) -> float:
        """Their bytes, and what their error is worth in bytes."""
        return size_of(tiles)

    def _fit(self, tiles: list[CodedTile], budget: StripBudget) -> list[CodedTile]:
        return tiles

    @abstractmethod
    def _errors(self, plan: TablePlan) -> Array:
        """The variance that coding adds to each band."""

    @abstractmethod
    def _design(self, n_pixels: int, spare: float) -> TileEncoder: ...


class ExactLines(LineCoder):
    """Every sample is within its bound."""

    def __init__(self, link: Downlink, given: DetectorTables | None, bounds: Bounds) -> None:
        super().__init__(link, PassTables(link, given, learns=True))
        self.bounds = bounds

    def _errors(self, plan: TablePlan) -> Array:
        return plan.exact_errors(self.bounds)

    def _design(self, n_pixels: int, spare: float) -> TileEncoder:
        n_bands, strip_pixels = self._layout.n_bands, self._recent[-1][1][..., 0].size
        # Before any packet is made, two bits a sample is the guess.
        guess = 4 * (self._packet_bytes or math.inf) / n_bands
        tile_pixels = int(min(strip_pixels, self._tiler.n_pixels if self._recent[-1][0] else guess))
        predictor = design_predictor(
            self._patches, n_bands, self.bounds, n_pixels, tile_pixels, self.tables.whole
        )
        return ExactEncoder(
            ExactSetup(self._layout, "", predictor, tables=self.tables.stored), self._validity
        )
