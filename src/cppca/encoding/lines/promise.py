"""When to learn again: on evidence that costs next to nothing, and otherwise ever more seldom."""

import math

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import is_invalid
from cppca.sensing.layout import STRIP_ROWS

# How far a strip's price and its roughness may be from a promised pair, as logs.
_PRICE_SLACK, _ROUGHNESS_SLACK = 0.08, 0.15
# A new setup that saves this share of a strip's price shows that the scene is a new one.
_NEW_SCENE = 0.15
# Exponential backoff. A scene is looked at again when it is twice as long; or if the last look
# saved less than this share, that many times later, within these limits.
_WORTH_A_LOOK, _MOST_BACKOFF, _LONGEST_WAIT = 0.04, 7, 1024
# Limits on time: the pixels that show the roughness, and the strips that are remembered.
_ROUGH_PIXELS, _MOST_MARKS = 128, 32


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
        self._line, self._n_lines, self._roughness = (
            first_row,
            len(block),
            _roughness(block, nodata),
        )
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
