"""Fit models along a flight line, a section at a time, and hand out the work of applying them."""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from cppca.arrays import Array
from cppca.decoding.models import ModelLike, open_model
from cppca.errors import InputError
from cppca.parallel import Workers
from cppca.recovery import find_decoder
from cppca.recovery.classic import Components, check_components
from cppca.recovery.estimate import ErrorEstimate, estimate_error
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Model
from cppca.recovery.statistics import Statistics
from cppca.sensing.layout import Layout
from cppca.sensing.moments import Moments
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip

# A section is fitted as a whole, and may be cut between its blocks.
_SECTION_PIXELS = 400_000
_MOST_BLOCKS, _BLOCKS_BYTES = 16, 1 << 25
_JOB_PIXELS = 1 << 14
_KEPT_STRIP_BYTES, _KEPT_MODEL_BYTES = 56 << 20, 1 << 24


class Source(Protocol):
    """Measurements in memory, or a stream."""

    sensor: Sensor
    layout: Layout
    spans: Sequence[range]

    def strip(self, index: int) -> Strip: ...


class Strips:
    """A source that keeps the strips read for a fit, for the filter that follows."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._kept: dict[int, Strip] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Strips, (self.source,)

    def keep(self, index: int) -> Strip:
        strip = self._kept.get(index) or self.source.strip(index)
        with self._lock:
            self._kept[index] = strip
            while sum(kept.values.nbytes for kept in self._kept.values()) > _KEPT_STRIP_BYTES:
                del self._kept[next(iter(self._kept))]
        return strip

    def take(self, index: int) -> Strip:
        with self._lock:
            strip = self._kept.pop(index, None)
        return strip or self.source.strip(index)


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive strips that share a model."""

    strips: range
    model: Model
    n_pixels: int
    #: (bands,): whether each band varies.
    varying: Array
    fill: Moments
    estimate: ErrorEstimate | None


@dataclass(frozen=True, eq=False)
class Job:
    strips: range
    segment: Segment
    #: The models that meet the job's first strip from above and its last from below.
    above: Model | None = None
    below: Model | None = None


class FittedDecoder:
    """A decoder at work on a source. Sections are fitted when first needed."""

    def __init__(
        self,
        source: Source,
        method: str = "wiener",
        n_components: Components | None = None,
        model: ModelLike | None = None,
    ) -> None:
        self.decoder = find_decoder(method)
        if model is not None and self.decoder.takes_components:
            raise InputError(
                f"The {method} decoder finds its own axes; leave out the model, "
                "or use the wiener method."
            )
        self._model = None if model is None else open_model(model, source.sensor.n_bands)
        if n_components is not None:
            if not self.decoder.takes_components:
                raise InputError(
                    f"The {method} decoder has no n_components to choose; leave it out, "
                    "or use the classic method."
                )
            check_components(n_components, source.sensor.n_measurements)
        self.source, self.strips, self.method = source, Strips(source), method
        self._n_components = n_components
        n_pixels = sum(map(len, source.spans)) * source.layout.n_columns
        n_sections = 1 if self.decoder.single_model else -(-n_pixels // _SECTION_PIXELS)
        self._strip_pixels = n_pixels / len(source.spans)
        self._sections = _divide(range(len(source.spans)), n_sections)
        #: If set, each segment's error is estimated when it is fitted, and this is told of it.
        self.on_estimate: Callable[[Segment], None] | None = None
        # A plain filter of invertible measurements needs no fit.
        plain = not (self.decoder.takes_components or self.decoder.refiner_module)
        unfitted = plain and source.sensor.invertible
        self._given = Gaussian.standard(source.sensor.n_bands) if unfitted else None
        if self._model and not unfitted:
            moments = Moments(1, self._model.mean, self._model.covariance)
            moments = moments.scaled(source.sensor.weights)
            self._given = Gaussian.near(moments.mean, moments.scatter)
        self._fitted: dict[int, list[Segment]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return FittedDecoder, (self.source, self.method, self._n_components, self._model)

    def segments(self, workers: Workers) -> Iterator[Segment]:
        for section in range(len(self._sections)):
            yield from self._section(section, workers)
            workers.report("Fitting", section + 1, len(self._sections))

    def jobs(self, rows: range, workers: Workers) -> Iterator[Job]:
        """The jobs that cover these rows. They are cut alike whatever the rows."""
        spans, refiner = self.source.spans, self.decoder.refiner

        def wanted(strips: range) -> bool:
            return spans[strips[0]].start < rows.stop and spans[strips[-1]].stop > rows.start

        job_pixels = refiner.run_pixels if refiner else _JOB_PIXELS
        for section in (i for i, strips in enumerate(self._sections) if wanted(strips)):
            for segment in self._segments_to_filter(section, workers):
                for unbroken in self._unbroken(segment.strips):
                    count = round(len(unbroken) * self._strip_pixels / job_pixels)
                    for run in filter(wanted, _divide(unbroken, count)):
                        above = self._model_beside(run[0], -1, segment, workers)
                        yield Job(
                            run, segment, above, self._model_beside(run[-1], 1, segment, workers)
                        )

    def _segments_to_filter(self, section: int, workers: Workers) -> list[Segment]:
        if not self._given or self.on_estimate:
            return self._section(section, workers)
        nothing = Moments.of(np.zeros((0, 0)))
        return [Segment(self._sections[section], self._given, 0, np.zeros(0), nothing, None)]

    def _unbroken(self, strips: range) -> Iterator[range]:
        """Runs of strips with no lost rows between them."""
        spans = self.source.spans
        lost = np.cumsum([i > strips[0] and spans[i - 1].stop < spans[i].start for i in strips])
        for _, members in groupby(strips, key=lambda index: lost[index - strips[0]]):
            run = list(members)
            yield range(run[0], run[-1] + 1)

    def _model_beside(self, strip: int, side: int, own: Segment, workers: Workers) -> Model | None:
        other = strip + side
        if self._given or other in own.strips or not 0 <= other < len(self.source.spans):
            return None
        section = next(i for i, strips in enumerate(self._sections) if other in strips)
        segment = next(s for s in self._section(section, workers) if other in s.strips)
        return segment.model if segment.n_pixels else None

    def _section(self, section: int, workers: Workers) -> list[Segment]:
        with self._lock:
            segments = self._fitted.pop(section, None) or self._fit(
                self._sections[section], workers
            )
            self._fitted[section] = segments
            if len(self._fitted) > max(3, _KEPT_MODEL_BYTES // (8 * self.source.layout.n_bands**2)):
                del self._fitted[next(iter(self._fitted))]
            return segments

    def _fit(self, strips: range, workers: Workers) -> list[Segment]:
        sensor = self.source.sensor
        block_bytes = 8 * sensor.n_partitions * sensor.n_measurements**2
        n_blocks = min(_MOST_BLOCKS, _BLOCKS_BYTES // block_bytes)
        if self.decoder.single_model:
            n_blocks = round(len(strips) * self._strip_pixels / (2 * _JOB_PIXELS))
        blocks = _divide(strips, max(2, n_blocks))
        statistics = workers.spread(_statistics, self.strips, blocks)
        segments, done = [], 0
        for part in self.decoder.fit(statistics, self._n_components, workers.map):
            data, estimate = part.statistics, None
            if self.on_estimate and isinstance(part.model, Gaussian):
                estimate = estimate_error(data, part.model, sensor.importance, map=workers.map)
            span = range(blocks[done].start, blocks[done + part.n_blocks - 1].stop)
            segments.append(
                Segment(span, part.model, data.n_pixels, data.varying, data.fill, estimate)
            )
            if self.on_estimate:
                self.on_estimate(segments[-1])
            done += part.n_blocks
        return segments


def _statistics(strips: Strips, block: range) -> Statistics:
    return reduce(operator.add, (Statistics.of(strips.keep(index)) for index in block))


def _divide(items: range, count: int) -> list[range]:
    """About `count` runs of nearly equal length, none empty."""
    count = max(1, min(count, len(items)))
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]
