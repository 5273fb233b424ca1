"""Code strips as they come: learn a setup and its tables, and renew them when that pays."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.checks import real_array
from cppca.cube.validity import is_invalid
from cppca.encoding.detector import TablePlan, learn_tables, pattern_evidence, rows_to_learn
from cppca.encoding.exact.design import design_predictor
from cppca.encoding.exact.tile import ExactEncoder
from cppca.encoding.lines.tiling import CodedTile, Downlink, Tiler, size_of
from cppca.encoding.sample import Patches, Sampler, cut_patches
from cppca.encoding.spool import TileEncoder
from cppca.errors import InputError
from cppca.modes import Bounds
from cppca.screening.detector import DetectorTables
from cppca.sensing.layout import STRIP_ROWS
from cppca.stream.container.packets import HEADER_SIZE
from cppca.stream.container.writer import setup_size
from cppca.stream.v2.setup import ExactSetup
from cppca.stream.v2.tables import StoredTables

# A setup is designed for this many times the lines that it is learned from, and must pay for itself
# within that many lines. A scene that has lasted longer is expected to last as long again, and then
# the setup must pay within this share of it.
_HORIZON, _PAYBACK = 2.5, 0.25
# How far a strip's price and its roughness may be from a promised pair, as logs.
_PRICE_SLACK, _ROUGHNESS_SLACK = 0.08, 0.15
# A new setup that saves this share of a strip's price shows that the scene is a new one.
_NEW_SCENE = 0.15
# Exponential backoff. A scene is looked at again when it is twice as long; or if the last look
# saved less than this share, that many times later, within these limits.
_WORTH_A_LOOK, _MOST_BACKOFF, _LONGEST_WAIT = 0.04, 7, 1024
# Limits on time: the pixels that show the roughness, and the strips that are remembered.
_ROUGH_PIXELS, _MOST_MARKS = 128, 32

# A strip or two of a scene may look like a pattern, so evidence is summed, as in a sequential test.
_ENOUGH_EVIDENCE = 0.4
# Tables are learned again whenever there are this many times the lines, up to the longest wait.
_GROWTH, _TABLE_WAIT = 6, 4096
# They are stored for this many times the lines so far, and given ones for at least this many lines.
_AHEAD, _GIVEN_LINES = 4, 256
# In a budget, two copies of the first given tables take at most this for an element and a band.
_ELEMENT_BYTES, _BAND_BYTES = 3, 32


class StripBudget(NamedTuple):
    """In bytes: what a strip should take, and the most that it and any new setup may."""

    aim: float = math.inf
    most: float = math.inf
    #: What a new setup may take.
    spare: float = math.inf

    def less(self, n_bytes: int) -> "StripBudget":
        return StripBudget(self.aim, self.most - n_bytes, self.spare - n_bytes)


class Parcel(NamedTuple):
    """Tables, their packets' payloads, and the bytes of one copy."""

    stored: StoredTables
    pieces: list[tuple[range, bytes]]
    size: int


class PassTables:
    """Detector tables. If it `learns`, it starts to keep lines once a scene shows a pattern."""

    def __init__(self, link: Downlink, given: DetectorTables | None, learns: bool) -> None:
        self._link, self._given, self.whole = link, given, given
        self._known, self._watching = given, learns and not given
        self._latest = self._evidence = 0.0
        #: Those in use, and any better ones that wait for room in a budget.
        self.parcel: Parcel | None = None
        self.waiting: Parcel | None = None
        self.stored: StoredTables | None = None
        self._runs: deque[Patches] = deque()
        #: The lines since a pattern showed, and how many there must be to learn again.
        self._n_lines, self._due = 0, math.inf
        n_bytes = (_ELEMENT_BYTES * link.layout.n_columns + _BAND_BYTES) * link.layout.n_bands
        self.allowance = math.ceil(n_bytes * (1 + 2 * HEADER_SIZE / link.room)) if given else 0

    def observe(self, first_row: int, block: Array, sampler: Sampler, stale: bool) -> bool:
        """Take the next strip; say whether to `review`. A `stale` setup may mean a new scene."""
        if self._watching and (stale or self._latest > 0):
            self._latest = pattern_evidence(sampler)
            self._evidence = max(self._evidence + self._latest, -_ENOUGH_EVIDENCE)
            if self._evidence > _ENOUGH_EVIDENCE:
                self._watching, self._due = False, STRIP_ROWS
        self._n_lines += 0 if self._watching else len(block)
        n_columns, n_rows = block.shape[1], rows_to_learn(*block.shape[1:])
        if self._due - self._n_lines < n_rows:
            run = cut_patches(first_row, block, self._link.validity, block.size, n_columns)
            if len(run.columns) == n_columns:  # Unless it is all fill.
                self._runs.append(run)
            if (len(self._runs) - 1) * len(block) >= n_rows:
                self._runs.popleft()
        if self._n_lines >= self._due and self._runs:
            self._due = min(_GROWTH * self._n_lines, self._n_lines + _TABLE_WAIT)
            self._known, stale = learn_tables(self._runs), True
        return stale and self._known is not None

    def review(self, sampler: Sampler, errors: Callable[[TablePlan], Array], budget: float) -> None:
        """Store the best tables known, if that pays. Coding adds `errors`, in a budget a line."""
        assert self._known
        plan = TablePlan.of(self._known, sampler, self._link.layout.n_bands)
        n_rows = min(max(_AHEAD * self._n_lines, _GIVEN_LINES * bool(self._given)), _TABLE_WAIT)
        budget, old = budget * n_rows, self.stored.whole if self.stored else None
        if (needed := bool(self._given and not old)) and budget < math.inf:
            budget = min(budget, 3 * _ELEMENT_BYTES * self._known.dead.size)  # They take a third.
        if stored := plan.choose(errors(plan), n_rows, budget, needed, old):
            pieces = stored.pieces(self._link.room)
            self.waiting = Parcel(stored, pieces, sum(HEADER_SIZE + len(p) for _, p in pieces))

    def adopt(self, spare: float) -> Parcel | None:
        """Take any tables that wait, if two copies fit, or if they are the first given ones."""
        if self.waiting and (2 * self.waiting.size <= spare or (self._given and not self.parcel)):
            self.parcel, self.waiting = self.waiting, None
            self.stored, self.whole = self.parcel.stored, self.parcel.stored.whole
            return self.parcel
        return None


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
        return [cut_patches(*self._latest(), self._validity, n_pixels, width, bad_bands)]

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


class Promise:
    """Remembers the strips on which the setup was as good as a new one. Any other is suspect.

    A price alone can mislead: a stale setup may code a dark sea for just what it promised over a
    bright cloud. So a strip's roughness, which no setup affects, must be as promised too.
    """

    def __init__(self) -> None:
        #: (strips, 2): the logs of their prices for a line, and of their roughness.
        self._marks = np.zeros((0, 2))
        #: The first line of this scene and of the latest strip, and when to look again in any case.
        self._start = self._line = self._due = 0.0
        self._roughness, self._n_lines = 0.0, 1

    @property
    def age(self) -> float:
        """The lines of this scene before the latest strip."""
        return self._line - self._start

    def see(self, first_row: int, block: Array, nodata: float | None) -> None:
        """Take the next strip, to which the other methods then refer."""
        self._line, self._n_lines = first_row, len(block)
        self._roughness = _roughness(block, nodata)
        if not self._near(0)[:, 1].any():
            self._start = first_row

    def holds(self, price: float) -> bool:
        """Whether there is no reason to try a new setup."""
        return self._line < self._due and bool(self._near(price).all(axis=1).any())

    def record(self, before: float, after: float, *, renewed: bool) -> None:
        """Note the strip's price with the old setup, if any, and with a new one."""
        saved, near = 1 - after / before if before else 0, self._near(before)
        if renewed:
            self._marks = self._marks[near[:, 1] & (saved < _NEW_SCENE)]
        if not len(self._marks):
            self._start = self._line
        backoff = max(1, _WORTH_A_LOOK / max(saved, _WORTH_A_LOOK / _MOST_BACKOFF))
        wait = min(self.age * backoff, _LONGEST_WAIT)
        # A change may lie within the strip, and then this setup is of neither scene.
        surprised = renewed and not near.all(axis=1).any()
        self._due = self._line + (min(wait, STRIP_ROWS) if surprised else wait)
        mark = self._mark(after if renewed else before)
        self._marks = np.vstack([self._marks, mark])[-_MOST_MARKS:]

    def reprice(self, factor: float) -> None:
        """Follow a change of step, which multiplied the strip's price by this."""
        self._marks[:, 0] += math.log(factor)

    def _mark(self, price: float) -> Array:
        return np.asarray(np.log([price / self._n_lines + 1e-300, self._roughness + 1e-300]))

    def _near(self, price: float) -> Array:
        """(strips, 2): which prices and roughnesses are like this strip's. Short ones vary more."""
        chance = math.sqrt(max(1, STRIP_ROWS / self._n_lines))
        slack = chance * np.array([_PRICE_SLACK, _ROUGHNESS_SLACK])
        return np.asarray(np.abs(self._marks - self._mark(price)) <= slack)


def _roughness(block: Array, nodata: float | None) -> float:
    """A robust mean of the differences between neighbours and then bands: mostly noise."""
    pixels = block.reshape(-1, block.shape[2])
    firsts = np.arange(0, len(pixels) - 1, len(pixels) // _ROUGH_PIXELS | 1)
    pairs = pixels[np.add.outer([0, 1], firsts)]
    first, second = np.where(is_invalid(pairs, nodata), np.nan, pairs).astype(np.float64)
    roots = np.sqrt(np.abs(np.diff(second - first, prepend=0)))
    return float(np.nansum(roots) / max(1, np.isfinite(roots).sum())) ** 2
