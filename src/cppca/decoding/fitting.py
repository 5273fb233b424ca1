"""Fit models along a flight line, a section at a time, and hand out the work of applying them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.decoding.models import ModelLike, as_sensed, open_model
from cppca.decoding.sections import Source as Source
from cppca.decoding.sections import (
    blocks_of,
    count_pixels,
    divide,
    is_sparse,
    sections_of,
    sensor_runs,
    unbroken,
)
from cppca.errors import InputError
from cppca.parallel import Workers
from cppca.recovery import find_decoder
from cppca.recovery.classic import Components, check_components
from cppca.recovery.estimate.cross_validation import ErrorEstimate, estimate_error
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Model
from cppca.recovery.statistics import Statistics, pool
from cppca.recovery.wiener.segments import Part
from cppca.sensing.moments import NOTHING, Moments
from cppca.sensing.strips import Strip

_JOB_PIXELS = 1 << 14
_KEPT_MODEL_BYTES = 1 << 24
# Strips are kept between a fit and its filter in what room the fit leaves. It takes about this
# many times a sensor's matrices.
_ROOM_BYTES, _FIT_SIZE = 56 << 20, 7


class Strips:
    """A source that keeps the strips read for a fit, for the filter that follows.

    If `compact`, each strip brings only the partitions that it uses.
    """

    def __init__(self, source: Source, compact: bool = False) -> None:
        self.source, self._compact = source, compact
        sensor = source.sensor
        matrix_bytes = 8 * sensor.n_partitions * sensor.n_bands * sensor.n_measurements
        self._room = max(_ROOM_BYTES - _FIT_SIZE * matrix_bytes, 1 << 23)
        self._kept: dict[int, Strip] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Strips, (self.source, self._compact)

    def keep(self, index: int) -> Strip:
        strip = self._kept.get(index) or self._read(index)
        with self._lock:
            self._kept[index] = strip
            while sum(kept.values.nbytes for kept in self._kept.values()) > self._room:
                del self._kept[next(iter(self._kept))]
        return strip

    def take(self, index: int) -> Strip:
        with self._lock:
            strip = self._kept.pop(index, None)
        return strip or self._read(index)

    def forget(self) -> None:
        """For work that needs the memory more than the time."""
        with self._lock:
            self._kept.clear()

    def _read(self, index: int) -> Strip:
        strip = self.source.strip(index)
        return strip.compact() if self._compact else strip


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive strips that share a model. If it was not fitted, it counts no pixels."""

    strips: range
    model: Model
    n_pixels: int
    #: (bands,): whether each band varies.
    varying: Array
    #: As in `Statistics`.
    fill: Moments = NOTHING
    beside: Array | float = 0.0
    estimate: ErrorEstimate | None = None


@dataclass(frozen=True, eq=False)
class Job:
    strips: range
    segment: Segment
    #: The models that meet the job's first strip from above and its last from below.
    above: Gaussian | None = None
    below: Gaussian | None = None


class FittedDecoder:
    """A decoder at work on a source. Sections are fitted when first needed."""

    def __init__(
        self,
        source: Source,
        method: str = "wiener",
        n_components: Components | None = None,
        model: ModelLike | None = None,
    ) -> None:
        self.method, sensor = find_decoder(method), source.sensor
        if model is not None and self.method.takes_components:
            raise InputError(
                f"The {method} decoder finds its own axes; leave out the model, "
                "or use the wiener method."
            )
        if n_components is not None:
            if not self.method.takes_components:
                raise InputError(
                    f"The {method} decoder has no n_components to choose; leave it out, "
                    "or use the classic method."
                )
            check_components(n_components, sensor.n_measurements)
        self.source, self._name, self._n_components = source, method, n_components
        single = self.method.single_model
        self.strips = Strips(source, compact=is_sparse(source) and not single)
        everything = range(len(source.spans))
        self._sections = sensor_runs(source, everything) if single else sections_of(source)
        self._model = None if model is None else open_model(model, sensor.n_bands)
        self._given = None if self._model is None else as_sensed(self._model, source)
        #: If set, each segment's error is estimated when it is fitted, and this is told of it.
        self.on_estimate: Callable[[Segment], None] | None = None
        #: Whether jobs need the scene's statistics, even if their filter does not.
        self.always_fit = False
        # The filter of invertible measurements is the same for every Gaussian.
        indifferent = sensor.invertible and not self.method.takes_components
        self._ready = self._given or (Gaussian.standard(sensor.n_bands) if indifferent else None)
        self._fitted: dict[int, list[Segment]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return FittedDecoder, (self.source, self._name, self._n_components, self._model)

    def segments(self, workers: Workers) -> Iterator[Segment]:
        for section in range(len(self._sections)):
            yield from self._section(section, workers)
            workers.report("Fitting", section + 1, len(self._sections))

    def jobs(self, rows: range, workers: Workers) -> Iterator[Job]:
        """The jobs that cover these rows. They are cut alike whatever the rows."""
        spans, refiner = self.source.spans, self.method.refiner

        def wanted(strips: range) -> bool:
            return spans[strips[0]].start < rows.stop and spans[strips[-1]].stop > rows.start

        job_pixels = refiner.run_pixels if refiner else _JOB_PIXELS
        for section in (i for i, strips in enumerate(self._sections) if wanted(strips)):
            for segment in self._segments_to_filter(section, workers):
                for strips in unbroken(self.source, segment.strips):
                    count = round(count_pixels(self.source, strips) / job_pixels)
                    for run in filter(wanted, divide(strips, count)):
                        above = self._model_beside(run[0] - 1, segment, workers)
                        below = self._model_beside(run[-1] + 1, segment, workers)
                        yield Job(run, segment, above, below)

    def _segments_to_filter(self, section: int, workers: Workers) -> list[Segment]:
        if not self._ready or self.on_estimate or self.always_fit:
            return self._section(section, workers)
        varying = np.ones(self.source.layout.n_bands, bool)
        return [Segment(self._sections[section], self._ready, 0, varying)]

    def _model_beside(self, other: int, own: Segment, workers: Workers) -> Gaussian | None:
        """The model of the strip `other`, if it is one to blend with."""
        if self._ready or self.method.single_model or other in own.strips:
            return None
        for section in (i for i, strips in enumerate(self._sections) if other in strips):
            segment = next(s for s in self._section(section, workers) if other in s.strips)
            if segment.n_pixels and isinstance(segment.model, Gaussian):
                return segment.model
        return None

    def _section(self, section: int, workers: Workers) -> list[Segment]:
        with self._lock:
            segments = self._fitted.pop(section, None) or self._fit(
                self._sections[section], workers
            )
            self._fitted[section] = segments
            # Estimates keep a model for each of their folds too.
            model_bytes = 8 * self.source.layout.n_bands**2 * (3 if self.on_estimate else 1)
            while (
                len(self._fitted) > 3
                and sum(map(len, self._fitted.values())) * model_bytes > _KEPT_MODEL_BYTES
            ):
                del self._fitted[next(iter(self._fitted))]
            return segments

    def _fit(self, strips: range, workers: Workers) -> list[Segment]:
        source = self.source
        if self.method.single_model:
            blocks = divide(strips, max(2, round(count_pixels(source, strips) / (2 * _JOB_PIXELS))))
        else:
            blocks = blocks_of(source, strips)
        statistics = workers.spread(_statistics, self.strips, blocks)
        parts: Sequence[Part[Model]]
        if self._given:
            parts = [Part(len(blocks), pool(statistics), self._given)]
        else:
            parts = self.method.fit(statistics, self._n_components, workers.map)
        segments, done = [], 0
        for part in parts:
            data, estimate = part.statistics, None
            if self.on_estimate and isinstance(part.model, Gaussian):
                estimate = estimate_error(
                    data,
                    part.model,
                    source.sensor.importance,
                    fitted=not self._given,
                    seeded=source.sensor.custom is None,
                    map=workers.map,
                )
            span = range(blocks[done].start, blocks[done + part.n_blocks - 1].stop)
            segments.append(
                Segment(
                    span, part.model, data.n_pixels, data.varying, data.fill, data.beside, estimate
                )
            )
            if self.on_estimate:
                self.on_estimate(segments[-1])
            done += part.n_blocks
        return segments


def _statistics(strips: Strips, block: range) -> Statistics:
    return pool(Statistics.of(strips.keep(index)) for index in block)
