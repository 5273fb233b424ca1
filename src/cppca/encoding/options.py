"""What `encode` is asked for, the sensor that this calls for, and what it reports."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cppca.cube.cube import Cube
from cppca.encoding.sample import PixelSample
from cppca.encoding.sensors import PriorLike, is_self, prior_covariance, sensor_for
from cppca.errors import InputError
from cppca.parallel import Progress
from cppca.sensing.designs import check_design
from cppca.sensing.measurements import Measurements
from cppca.sensing.partitions import row_shift
from cppca.sensing.sensor import Sensor, check_weights, count_measurements

#: A stream describes its own matrices, so it can take the best design.
STREAM_DESIGN = "smooth"
# Seeing every direction more often than this gains under 0.05 dB, and a fit's time and memory
# grow with the partitions. So matrices with over a few entries get no more of them.
_LOOKS, _FEW_ENTRIES = 16, 1 << 19


@dataclass(frozen=True)
class Encoded:
    """What `encode_file` wrote. Sizes count every byte of the file, and ratios are in dB.

    Attributes
    ----------
    n_bytes, bits_per_sample, ratio
        The file's size; `ratio` is the size of the stored values over it.
    n_measurements, n_bands
        The numbers kept of each pixel, and the bands that it has.
    mode
        "lossless", "bounded", "transform" (along axes learned from the cube) or "compressive".
    guarantee
        What the decoded samples can be trusted to be, in a sentence.
    expected_snr
        What `compare` gives for the `wiener` decoder, measured over the whole cube; infinite if
        `exact`. For `Measurements` there is no original, so it is an estimate.
    ordinary_snr
        The same without fill, outliers and bands flagged bad. An `snr` target is for this.
    max_error, worst_band, worst_band_snr
        The largest error of a sample, and the band with the lowest SNR. None where unknown.
    exact
        Whether every sample comes back equal.
    left_out
        What the input's file holds that a stream cannot carry.

    Examples
    --------
    >>> import cppca
    >>> result = cppca.encode_file(cppca.synthetic_scene(24, 24, 20), "scene.cppca", max_error=3)
    >>> result.mode, result.exact, result.max_error
    ('bounded', False, 3.0)
    """

    n_bytes: int
    bits_per_sample: float
    ratio: float
    n_measurements: int
    n_bands: int
    mode: str
    guarantee: str
    expected_snr: float
    ordinary_snr: float
    max_error: float | None
    worst_band: int | None
    worst_band_snr: float | None
    exact: bool
    left_out: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `encode`."""

    max_error: Any
    bits_per_sample: float | None
    snr: float | None
    subrate: float | None
    design: str | None
    prior: PriorLike
    weights: Any
    seed: int
    n_partitions: int | None
    jobs: int | None
    scheduler: Any
    progress: Progress | None

    def is_exact(self, n_bands: int) -> bool:
        """Whether this asks for a bound, or for nothing that loses anything."""
        untargeted = self.bits_per_sample is None and self.snr is None
        return self.max_error is not None or (untargeted and not self._compressive(n_bands))

    def sensor(self, cube: Cube, sample: PixelSample | None) -> Sensor:
        """Without a subrate it keeps every band, and the options for matrices are only checked."""
        n_bands, weights, covariance = cube.shape[2], self.weights, None
        if sample:
            weights = sample.weights(weights)
        elif weights is not None:
            weights = None if str(weights) == "equal" else check_weights(weights, n_bands)
        if not is_self(self.prior):
            covariance = prior_covariance(self.prior, n_bands, cube.metadata.nanometres(), weights)
        elif sample:
            covariance = sample.moments.scaled(weights).covariance
        design = STREAM_DESIGN if self.design is None else self.design
        if not self._compressive(n_bands):
            check_design(design)
            Sensor.seeded(1, 1, self.n_partitions, seed=self.seed)
            return Sensor.seeded(n_bands, n_bands, 1, seed=self.seed, weights=weights)
        sensor = sensor_for(
            n_bands,
            self.subrate or math.nan,
            covariance,
            self_prior=is_self(self.prior),
            design=design,
            seed=self.seed,
            n_partitions=self.n_partitions,
            weights=weights,
        )
        count, n_random = sensor.n_measurements, sensor.n_measurements - len(sensor.learned)
        most = max(_LOOKS * n_bands // max(1, n_random), _FEW_ENTRIES // (n_bands * count))
        if self.n_partitions is None and sensor.n_partitions > most:
            return replace(sensor, n_partitions=most, shift=row_shift(most))
        return sensor

    def check_measured(self, source: Measurements) -> None:
        """Refuse what only the sensor could have done."""
        if self.max_error is not None:
            raise InputError(
                "max_error bounds the samples of a cube, and measurements do not hold those; "
                "give snr or bits_per_sample, or no target."
            )
        asked = self.subrate is not None and count_measurements(self.subrate, source.n_bands)
        changed = {
            "subrate": asked not in (False, source.n_measurements),
            "design": self.design not in (None, source.sensor.design),
            "seed": self.seed not in (0, source.sensor.seed),
            "prior": self.prior is not None,
            "weights": self.weights is not None,
            "n_partitions": self.n_partitions is not None,
        }
        for name in filter(changed.get, changed):
            raise InputError(
                f"{name} cannot change measurements that were already taken; leave it out."
            )

    def _compressive(self, n_bands: int) -> bool:
        return self.subrate is not None and count_measurements(self.subrate, n_bands) < n_bands
