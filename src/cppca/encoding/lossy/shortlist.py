"""Which planes of a large cube's strip are worth the time that computing and coding them takes."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array

#: A plane this many times stronger than the weakest usual one is always coded, and one this many
#: times weaker never is.
MARGIN = 2
# One pixel in this many is glanced at. A prime keeps clear of the periods in a scene.
_STRIDE = 47
# The sample counts for as much as this many of a strip's own pixels.
_SAMPLE_WEIGHT = 32
# A strip needs more planes if an error is this many times what those left out should cause.
_UNUSUAL = 8


@dataclass(frozen=True, eq=False)
class Shortlist:
    #: (planes,): their variances in the sample.
    variances: Array
    #: How many of them a usual strip gets.
    count: int

    @property
    def weakest(self) -> float:
        return float(np.sort(self.variances)[-self.count])

    @staticmethod
    def glance(sensed: Array) -> Array:
        """The pixels to judge a strip by, of those that the mask marks."""
        return np.flatnonzero(sensed)[_STRIDE // 2 :: _STRIDE]

    def choose(self, glance: Array) -> tuple[Array, Array]:
        """The planes' numbers, and every plane's variance, from a few (planes, pixels) values."""
        n_pixels = glance.shape[1]
        seen = np.square(glance, dtype=np.float64).sum(axis=1) / max(1, n_pixels)
        trust = n_pixels / (n_pixels + _SAMPLE_WEIGHT)
        variances = seen**trust * np.maximum(self.variances, seen / 100) ** (1 - trust)
        chosen = variances > self.weakest * MARGIN
        strongest = np.argsort(-variances, kind="stable")[: self.count]
        chosen[strongest] |= variances[strongest] > self.weakest / MARGIN
        chosen[0] = True
        return np.flatnonzero(chosen), variances

    def limit(self, least: float) -> float:
        """The most mean squared error that what was left out could cause in a band or a block.

        Coding any plane leaves an error of `least`.
        """
        return _UNUSUAL * max(self.weakest, least)
