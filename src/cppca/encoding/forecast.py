"""What coding Gaussian planes would cost, which is where the search for a step starts."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.encoding.basis import WATER_LEVEL


@dataclass(frozen=True)
class Forecast:
    """What coding planes of these variances would cost and lose, if they were Gaussian."""

    variances: Array

    def bits(self, step: float) -> float:
        """A pixel's bits."""
        return float(np.log2(np.maximum(self.variances / (WATER_LEVEL * step**2), 1)).sum() / 2)

    def error(self, step: float) -> float:
        """A pixel's squared error."""
        return float(np.minimum(self.variances, WATER_LEVEL * step**2).sum())
