"""A sensor that learns its axes from its own earlier measurements, with no uplink."""

from functools import partial

import numpy as np

from cppca.arrays import Array
from cppca.encoding.sensors import sensor_for
from cppca.errors import InputError
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.statistics import Statistics, pool
from cppca.recovery.wiener.fit import fit_gaussian
from cppca.sensing.designs import check_design
from cppca.sensing.layout import STRIP_ROWS
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip

# Short strips are gathered until there is this much to judge by.
_FEWEST_PIXELS = 512
# The random directions may see this many times more or less than expected before the scene
# counts as having drifted, and as being a new one.
_DRIFTED, _NEW_SCENE = 4, 12
# The axes are reviewed whenever there are this many times the pixels that they came from.
_GROWTH = 4
# A new sensor costs two copies of a setup, so it must promise this many dB. A model flatters
# the axes that were taken from it, so only part of the promise comes true.
_LEAST_GAIN = 1.0
# Partitions by which the error of a sensor is judged.
_WITNESSES = 8


class Steering:
    """Starts blind. Give it each strip's measurements, and take the next with `sensor`."""

    def __init__(
        self,
        n_bands: int,
        subrate: float,
        *,
        design: str,
        seed: int,
        n_partitions: int | None,
        weights: Array | None,
    ) -> None:
        if check_design(design).whole:
            raise InputError(
                f"The design {design!r} has no multiplier, so it cannot be steered; "
                "leave out prior='self', or give design='smooth'."
            )
        self._sensor_for = partial(
            sensor_for,
            n_bands,
            subrate,
            design=design,
            seed=seed,
            n_partitions=n_partitions,
            weights=weights,
        )
        self.sensor = self._blind = self._sensor_for(None)
        #: What the last two sensors measured of this scene, and what is not yet judged.
        self._history: list[Statistics] = []
        self._recent: Statistics | None = None
        #: Of this scene: the rows seen, and the pixels behind the last review.
        self._n_rows = self._n_fitted = 0
        #: The mean spectrum, and the mean square about it that a random direction should see.
        self._mean, self._stray = np.zeros(n_bands), 0.0

    def observe(self, strip: Strip) -> None:
        """Learn from a strip that `sensor` measured. Afterwards `sensor` may be a new one."""
        if self.sensor.invertible:
            return
        seen = Statistics.of(strip)
        recent = self._recent = seen if self._recent is None else self._recent + seen
        self._n_rows += len(strip.values)
        if recent.n_pixels < _FEWEST_PIXELS or self._n_rows < STRIP_ROWS:
            return
        self._recent = None
        surprise = 1.0 if self.sensor is self._blind else self._surprise(recent)
        if surprise > _NEW_SCENE:
            # The few random directions of a steered sensor would learn a new scene poorly.
            self.sensor, self._history = self._blind, []
            self._n_rows = self._n_fitted = 0
            return
        if surprise > _DRIFTED:
            self._history, self._n_fitted = [recent], 0
        elif self._history and self._history[-1].projection.spans_like(recent.projection):
            self._history[-1] += recent
        else:
            self._history = [*self._history[-1:], recent]
        if sum(part.n_pixels for part in self._history) >= _GROWTH * self._n_fitted:
            self._review()

    def _surprise(self, data: Statistics) -> float:
        squares = np.diagonal(data.scatter_about(self._mean), axis1=1, axis2=2)
        stray = squares[:, data.projection.n_learned :].mean(axis=1).sum() / data.n_pixels
        return float(max(stray, self._stray) / max(min(stray, self._stray), 1e-100))

    def _review(self) -> None:
        data = pool(self._history)
        model, self._n_fitted = fit_gaussian(data, most_rounds=2), data.n_pixels
        candidate = self._sensor_for(model.covariance)
        now, then = (_error(model, sensor) for sensor in (self.sensor, candidate))
        if len(candidate.learned) and now > then * 10 ** (_LEAST_GAIN / 10):
            self.sensor = candidate
        projection = self.sensor.projection.select(slice(_WITNESSES))
        variances = np.diagonal(model.measured_covariance(projection), axis1=1, axis2=2)
        self._mean, self._stray = model.mean, float(variances[:, projection.n_learned :].mean())


def _error(model: Gaussian, sensor: Sensor) -> float:
    """The squared error that the model expects of a pixel, in the stored units."""
    variances = model.residual_variances(sensor.projection.select(slice(_WITNESSES)))
    return float((variances * sensor.importance).sum(axis=1).mean())
