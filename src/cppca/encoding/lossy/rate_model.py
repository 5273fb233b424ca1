"""What coding Gaussian planes would cost, which is where the search for a step starts."""

from dataclasses import dataclass, replace

import numpy as np

from cppca.arrays import Array
from cppca.encoding.acquisition import precision_for
from cppca.encoding.lossy.basis import WATER_LEVEL, plane_cost
from cppca.encoding.lossy.rotation import split_squares
from cppca.encoding.lossy.shortlist import MARGIN
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.sensor import Sensor

# Parts of the scene whose variances are kept apart, and the squares of pixels that judge each.
_N_PARTS, _PART_SQUARES, _FEWEST_SQUARES = 24, 32, 12
# So few planes take little of the time, and are worth coding for this slight gain in bits.
_FEW_PLANES, _SLIGHT_GAIN = 32, 0.01


@dataclass(frozen=True)
class RateModel:
    """What coding planes of these variances would cost and lose, if they were Gaussian."""

    #: (planes,), largest first.
    variances: Array
    #: (groups, planes): the variances that a coder meets, at each frequency in each part.
    local: Array
    #: A plane is left out unless coding it gains this many bits a pixel.
    least_gain: float = 0.0
    #: How many planes are coded, if that is settled.
    n_planes: int | None = None

    @classmethod
    def of(
        cls,
        model: Gaussian,
        pairs: tuple[Array, Array],
        sensor: Sensor,
        squares: Array | None,
        least_gain: float,
    ) -> "RateModel":
        n_bands, (leading, axes) = sensor.n_bands, pairs
        n_others = n_bands - len(leading)
        mean = max(float(np.trace(model.covariance) - leading.sum()), 0) / max(1, n_others)
        # Unequal, so that the count of planes does not leap as the step passes them.
        variances = np.append(leading, mean * np.linspace(1.3, 0.7, n_others))
        local, size = variances[None], 0 if squares is None else squares.shape[1] // _N_PARTS
        if squares is not None and (size := min(size, _PART_SQUARES)) >= _FEWEST_SQUARES:
            chosen = np.arange(_N_PARTS * size) * squares.shape[1] // (_N_PARTS * size)
            peak = float(np.abs(model.mean).max() + np.sqrt(leading[0]))
            precision = precision_for(peak, np.sqrt(np.median(leading)))
            bands = split_squares(squares[:, chosen], sensor, model.mean, axes, precision)
            local = np.tile(variances, (4 * _N_PARTS, 1))
            local[:, : len(axes)] = bands.reshape(len(local), size, -1).var(axis=1, ddof=1)
        # Random directions catch their share of each axis.
        count, share = sensor.n_measurements, sensor.n_measurements / n_bands
        return cls(variances[:count] * share, local[:, :count] * share, least_gain)

    def count(self, step: float) -> int:
        """How many planes are worth coding."""
        if self.n_planes or not self.least_gain:
            return self.n_planes or len(self.variances)
        ratios = self.local / (WATER_LEVEL * step**2)
        gains = (ratios / (2 * np.log(2)) - plane_cost(ratios)).mean(axis=0)
        few = min(_FEW_PLANES, int(np.count_nonzero(gains > _SLIGHT_GAIN)))
        return max(1, few, int(np.count_nonzero(gains > self.least_gain)))

    def count_axes(self, step: float) -> int:
        """How many planes some part of the scene may need."""
        count = self.count(step)
        parts = self.local.reshape(min(4, len(self.local)), -1, len(self.variances)).mean(axis=0)
        return max(
            count, int(np.count_nonzero(parts.max(axis=0) > MARGIN * self.variances[count - 1]))
        )

    def settled(self, step: float) -> "RateModel":
        """With the planes that suit this step, whatever step they then get."""
        return replace(self, n_planes=self.count(step))

    def bits(self, step: float) -> float:
        """A pixel's bits."""
        ratios = self.local[:, : self.count(step)] / (WATER_LEVEL * step**2)
        return float(np.log2(np.maximum(ratios, 1)).mean(axis=0).sum() / 2)

    def error(self, step: float) -> float:
        """A pixel's squared error."""
        count = self.count(step)
        coded = np.minimum(self.local[:, :count], WATER_LEVEL * step**2)
        return float(coded.mean(axis=0).sum() + self.variances[count:].sum())
