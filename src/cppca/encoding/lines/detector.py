"""The detector tables of a pass: given, or learned from the counts as they come."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from cppca.arrays import Array
from cppca.encoding.detector import TablePlan, learn_tables, pattern_evidence, rows_to_learn
from cppca.encoding.lines.tiling import Downlink
from cppca.encoding.sample import Patches, Sampler, cut_patches
from cppca.screening.detector import DetectorTables
from cppca.sensing.layout import STRIP_ROWS
from cppca.stream.container.packets import HEADER_SIZE
from cppca.stream.v2.tables import StoredTables

# A strip or two of a scene may look like a pattern, so evidence is summed, as in a sequential test.
_ENOUGH_EVIDENCE = 0.4
# Tables are learned again whenever there are this many times the lines, up to the longest wait.
_GROWTH, _LONGEST_WAIT = 6, 4096
# They are stored for this many times the lines so far, and given ones for at least this many lines.
_HORIZON, _GIVEN_LINES = 4, 256
# In a budget, two copies of the first given tables take at most this for an element and a band.
_ELEMENT_BYTES, _BAND_BYTES = 3, 32


class Parcel(NamedTuple):
    """Tables, their packets' payloads, and the bytes of one copy."""

    stored: StoredTables
    pieces: list[tuple[range, bytes]]
    size: int


class PassTables:
    """If it `learns`, it starts to keep lines once a scene has shown a pattern."""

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
            self._due = min(_GROWTH * self._n_lines, self._n_lines + _LONGEST_WAIT)
            self._known, stale = learn_tables(self._runs), True
        return stale and self._known is not None

    def review(self, sampler: Sampler, errors: Callable[[TablePlan], Array], budget: float) -> None:
        """Store the best tables known, if that pays. Coding adds `errors`, in a budget a line."""
        assert self._known
        plan = TablePlan.of(self._known, sampler, self._link.layout.n_bands)
        n_rows = min(max(_HORIZON * self._n_lines, _GIVEN_LINES * bool(self._given)), _LONGEST_WAIT)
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
