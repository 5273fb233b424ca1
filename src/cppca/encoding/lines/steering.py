"""A sensor that learns its axes from its own earlier measurements, with no uplink."""

from dataclasses import replace

import numpy as np

from cppca.encoding.sensors import SensorOptions
from cppca.errors import InputError
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.statistics import Statistics, pool
from cppca.recovery.wiener.fit import fit_gaussian
from cppca.sensing.designs import check_design
from cppca.sensing.layout import STRIP_ROWS
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip

# Short strips are gathered until there is this much to judge by.
_JUDGED_PIXELS = 512
# The random directions may see this many times more or less than expected before the scene
# counts as having drifted, and as being a new one.
_DRIFTED, _NEW_SCENE = 4, 12
# The axes are reviewed whenever there are this many times the pixels that they came from.
_GROWTH = 4
# A new sensor costs two copies of a setup, so it must promise this many dB. The gain is
# judged by the model that gave the axes, and so is overstated.
_LEAST_GAIN = 1.0
# Partitions by which the error of a sensor is judged.
_JUDGED_PARTITIONS = 8


class Steering:
    """Starts blind. Give it each strip's measurements, and take the next with `sensor`."""

    def __init__(self, n_bands: int, options: SensorOptions) -> None:
        if check_design(options.design).whole:
            raise InputError(
                f"The design {options.design!r} has no multiplier, so it cannot be steered; "
                "leave out prior='self', or give design='smooth'."
            )
        # Earlier lines are no more certain a guide than other scenes are.
        self._options = replace(options, prior=None)
        self.sensor = self._blind = self._options.build(n_bands)
        #: What the last two sensors measured of this scene, and what is not yet judged.
        self._history: list[Statistics] = []
        self._recent: Statistics | None = None
        #: Of this scene: the rows seen, and the pixels behind the last review.
        self._n_rows = self._n_fitted = 0
        #: The mean spectrum, and the mean square about it that a random direction should see.
        self._mean, self._expected = np.zeros(n_bands), 0.0

    def observe(self, strip: Strip) -> None:
        """Learn from a strip that `sensor` measured. Afterwards `sensor` may be a new one."""
        if self.sensor.invertible:
            return
        seen = Statistics.of(strip)
        recent = self._recent = seen if self._recent is None else self._recent + seen
        self._n_rows += len(strip.values)
        if recent.n_pixels < _JUDGED_PIXELS or self._n_rows < STRIP_ROWS:
            return
        self._recent = None
        mismatch = 1.0 if self.sensor is self._blind else self._mismatch(recent)
        if mismatch > _NEW_SCENE:
            # The few random directions of a steered sensor would learn a new scene poorly.
            self.sensor, self._history = self._blind, []
            self._n_rows = self._n_fitted = 0
            return
        if mismatch > _DRIFTED:
            self._history, self._n_fitted = [recent], 0
        elif self._history and self._history[-1].projection.spans_like(recent.projection):
            self._history[-1] += recent
        else:
            self._history = [*self._history[-1:], recent]
        if sum(part.n_pixels for part in self._history) >= _GROWTH * self._n_fitted:
            self._review()

    def _mismatch(self, data: Statistics) -> float:
        """How many times more, or less, the random directions see than is expected."""
        squares = np.diagonal(data.scatter_about(self._mean), axis1=1, axis2=2)
        seen = squares[:, data.projection.n_learned :].mean(axis=1).sum() / data.n_pixels
        return float(max(seen, self._expected) / max(min(seen, self._expected), 1e-100))

    def _review(self) -> None:
        data = pool(self._history)
        model, self._n_fitted = fit_gaussian(data, most_rounds=2), data.n_pixels
        candidate = self._options.following(self.sensor.n_bands, model.covariance)
        now, then = (_error(model, sensor) for sensor in (self.sensor, candidate))
        if len(candidate.learned) and now > then * 10 ** (_LEAST_GAIN / 10):
            self.sensor = candidate
        projection = self.sensor.projection.select(slice(_JUDGED_PARTITIONS))
        variances = np.diagonal(model.measured_covariance(projection), axis1=1, axis2=2)
        self._mean, self._expected = model.mean, float(variances[:, projection.n_learned :].mean())


def _error(model: Gaussian, sensor: Sensor) -> float:
    """The squared error that the model expects of a pixel, in the stored units."""
    variances = model.residual_variances(sensor.projection.select(slice(_JUDGED_PARTITIONS)))
    return float((variances * sensor.importance).sum(axis=1).mean())
