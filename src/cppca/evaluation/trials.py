"""One cube of a sweep: its measurements at a subrate and a seed, decoded and scored."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.checks import real_array
from cppca.cube.cube import Cube
from cppca.decoding.decode import reconstruct
from cppca.encoding.project import project
from cppca.errors import InputError
from cppca.evaluation.metrics import Comparison, Reference
from cppca.formats.arrays import as_cube
from cppca.parallel import Workers, start_workers
from cppca.recovery import classic
from cppca.recovery.statistics import Statistics
from cppca.sensing.measurements import Measurements

N_PARTITIONS = 20

#: A researcher's decoder: measurements to a cube of their `shape`.
Decode: TypeAlias = Callable[[Measurements], Any]
#: A subrate and a seed.
Case: TypeAlias = tuple[float, int]


class Trials:
    """Holds the cube in memory. Every figure is the paper's per-pixel SNR."""

    def __init__(self, cube: Cube, design: str, workers: Workers) -> None:
        self._original, self._design = cube, design
        self._cube = self._like(np.ascontiguousarray(cube.read_rows(0, len(cube))))
        self._reference = Reference(self._cube, workers)

    def ours(self, case: Case) -> list[float]:
        """The SNR for each L; then the validated L, its SNR, and the SNR of `wiener`."""
        measurements = self._project(*case)
        strips = [measurements.strip(index) for index in range(len(measurements.spans))]
        statistics = reduce(operator.add, map(Statistics.of, strips))
        if not statistics.n_pixels:
            raise InputError("The cube has no pixels that differ; give a real scene.")
        data = statistics.occupied()

        def score(model: classic.Subspace) -> float:
            linear = model.filter(strips[0].projection)
            spectra = np.concatenate([linear.apply(strip) for strip in strips])
            return self._compare(self._restored(spectra, measurements)).pixel_snr

        n_measurements = measurements.n_measurements
        heuristic = classic.heuristic_components(n_measurements, measurements.n_bands)
        mean = data.least_squares_mean()
        axes = classic.recover_axes(
            data, mean, min(max(classic.SEARCH_LIMIT, heuristic), n_measurements)
        )
        counts = range(1, axes.shape[1] + 1)
        curve = [score(classic.with_axes(data, mean, axes[:, :count])) for count in counts]
        validated = classic.fit(statistics, "validate")
        wiener = self._compare(reconstruct(measurements, jobs=1)).pixel_snr
        return [*curve, validated.axes.shape[1], score(validated), wiener]

    def theirs(self, name: str, decode: Decode, case: Case) -> float:
        """The SNR of a researcher's decoder, which gets its own copy of the same measurements."""
        measurements = self._project(*case)
        values = real_array(f"What the decoder {name} returns", decode(measurements))
        if values.shape != measurements.shape:
            raise InputError(
                f"The decoder {name} returned shape {values.shape}; return a cube of the "
                f"measurements' shape, {measurements.shape}."
            )
        result = self._compare(self._restored(values.astype(np.float64), measurements))
        if result.n_lost:
            raise InputError(
                f"The decoder {name} returned {result.n_lost:,} NaN or infinite samples, which "
                "no SNR counts; return a number for each."
            )
        return result.pixel_snr

    def _project(self, subrate: float, seed: int) -> Measurements:
        return project(
            self._cube,
            subrate=subrate,
            design=self._design,
            seed=seed,
            n_partitions=N_PARTITIONS,
            jobs=1,
        )

    def _restored(self, values: Array, measurements: Measurements) -> Array:
        """With all that the sensor set aside back in place."""
        cube = np.ascontiguousarray(values).reshape(self._cube.shape)
        for index, rows in enumerate(measurements.spans):
            pixels = cube[rows.start : rows.stop].reshape(-1, measurements.n_bands)
            measurements.strip(index).aside.restore(pixels, self._cube.metadata.nodata)
        return cube

    def _compare(self, values: Array) -> Comparison:
        with start_workers(1) as workers:
            return self._reference.compare(self._like(values), workers)

    def _like(self, values: Array) -> Cube:
        """Values as a cube that marks invalid samples as the original does."""
        original = self._original
        cube = as_cube(values.reshape(len(values), -1) if original.flat else values)
        cube.metadata, cube.companions = original.metadata, original.companions
        return cube
