"""Fit models along a flight line, a section at a time, and hand out the work of applying them."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array, spread_out
from cppca.caching import Cache
from cppca.decoding import sections
from cppca.decoding.models import ModelLike, as_sensed, open_model
from cppca.decoding.sources import Source, validity_of
from cppca.errors import InputError
from cppca.parallel import Workers, single_threaded_blas
from cppca.recovery import DECODERS, Decoder
from cppca.recovery.algebra import lifted
from cppca.recovery.classic import Components, check_components
from cppca.recovery.estimate import ErrorEstimate, estimate_error
from cppca.recovery.gaussian import Gaussian, Map
from cppca.recovery.readings import idealised
from cppca.recovery.statistics import Statistics, pool
from cppca.recovery.wiener.fit import misfit
from cppca.recovery.wiener.segments import Part
from cppca.sensing.measurements import Measurements, Mending
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip

# A limit on memory. The models of a section and of its two neighbours are kept whatever their size.
_KEPT_MODEL_BYTES, _FEWEST_KEPT = 1 << 23, 3
# Strips are kept from a fit for its filter, in what room the fit leaves. A fit takes about
# `_FIT_SIZE` times a sensor's matrices.
_ROOM_BYTES, _LEAST_ROOM_BYTES, _FIT_SIZE = 56 << 20, 8 << 20, 7
# A model is checked on this many strips. Other parts of its own scene have a `misfit` of up to 6,
# and other scenes mostly from 35 up.
_CHECKED_STRIPS, _PLAIN_MISFIT = 2, 15


class DecoderOptions(NamedTuple):
    """As for `reconstruct`."""

    method: str = "wiener"
    n_components: Components | None = None
    model: ModelLike | None = None
    device: str = "cpu"

    @property
    def decoder(self) -> Decoder:
        if not isinstance(self.method, str) or self.method not in DECODERS:
            raise InputError(f"method is {self.method!r}; choose one of {', '.join(DECODERS)}.")
        return DECODERS[self.method]

    def checked_for(self, sensor: Sensor) -> "DecoderOptions":
        """With any model loaded."""
        name = f"The {self.method} decoder"
        if self.model is not None and self.decoder.single_model:
            raise InputError(
                f"{name} finds its own axes; leave out the model, or use the wiener method."
            )
        if self.n_components is not None and not self.decoder.single_model:
            raise InputError(
                f"{name} has no n_components to choose; leave it out, or use the classic method."
            )
        if self.n_components is not None:
            check_components(self.n_components, sensor.n_measurements)
        if self.device != "cpu" and not self.decoder.refiner:
            raise InputError(f"{name} runs on the CPU only; leave out the device.")
        model = None if self.model is None else open_model(self.model, sensor.n_bands)
        return self._replace(model=model)


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive strips that share a model. If it was not fitted, it counts no pixels."""

    strips: range
    model: Gaussian
    n_pixels: int
    #: (bands,): whether each band varies.
    varying: Array
    #: As in `Statistics`.
    beside: Array | float = 0.0
    estimate: ErrorEstimate | None = None


@dataclass(frozen=True, eq=False)
class FilterJob(sections.Job):
    segment: Segment
    #: By number, the strips just above and below it that have another model, with that model.
    beside: dict[int, Gaussian]
    #: What a refiner has learned of the segment, if anything.
    plan: Any = None


class FittedDecoder:
    """A decoder at work on a source. Sections are fitted when first needed.

    If told to `estimate`, it also estimates the error of each segment that it fits.
    """

    @single_threaded_blas()
    def __init__(
        self, source: Source, options: DecoderOptions | None = None, *, estimate: bool = False
    ) -> None:
        sensor = source.sensor
        self.options = options = (options or DecoderOptions()).checked_for(sensor)
        self.source, self._method, self._given = source, options.decoder, None
        if options.model is not None:  # An encoder may flag more bands than the metadata does.
            flagged = np.union1d(validity_of(source).bad_bands, source.strip(0).aside.flagged_bands)
            self._given = as_sensed(options.model, sensor, flagged.astype(int))
        single, self._checked = self._method.single_model, False
        self._estimates = estimate and not single
        self._sections = sections.sections_of(source, single_model=single)
        self._compacts = sections.is_sparse(source) and not single
        matrix_bytes = 8 * sensor.n_partitions * sensor.n_bands * sensor.n_measurements
        room = max(_ROOM_BYTES - _FIT_SIZE * matrix_bytes, _LEAST_ROOM_BYTES)
        #: The strips that a fit has read, and no filter has taken yet.
        self.kept_strips: Cache[Strip] = Cache(room, attrgetter("values.nbytes"))
        # Estimates keep a model for each of their folds too.
        model_bytes = 8 * sensor.n_bands**2 * (3 if estimate else 1)
        self._fitted: Cache[list[Segment]] = Cache(_KEPT_MODEL_BYTES, partial(_size, model_bytes))
        #: Without their folds, estimates are small enough to keep for good.
        self._totals: dict[range, list[ErrorEstimate]] = {}

    def strip(self, index: int) -> Strip:
        """A strip to filter. It is kept no longer."""
        return self.kept_strips.pop(index) or self._read(index)

    def segments(self, workers: Workers) -> Iterator[Segment]:
        for number, section in enumerate(self._sections, start=1):
            yield from self._segments_of(section, workers)
            workers.report("Fitting", number, len(self._sections))

    def jobs(self, rows: range, workers: Workers, *, fit: bool = False) -> Iterator[FilterJob]:
        """The jobs that cover these rows. Unless told to `fit`, it fits only if it must."""
        source = self._ideal(workers.map)
        n_pixels = sections.REFINED_PIXELS if self._method.refiner else sections.JOB_PIXELS
        for section in sections.meeting(rows, self.source.spans, self._sections):
            if fit or self._estimates or not self._ready:
                segments = self._segments_of(section, workers)
            else:
                segments = [Segment(section, self._ready, 0, np.ones(len(self._ready.mean), bool))]
            for segment in segments:
                for run in sections.job_runs(source, segment.strips, rows, n_pixels):
                    yield FilterJob(run, segment, dict(self._beside(run, segment, workers)))

    def error_totals(self, rows: range, workers: Workers) -> Iterator[ErrorEstimate]:
        """Of the sections that hold these rows. None that was fitted before is fitted again."""
        for section in sections.meeting(rows, self.source.spans, self._sections):
            if section not in self._totals:
                self._segments_of(section, workers)
            yield from self._totals[section]

    @cached_property
    def _ready(self) -> Gaussian | None:
        """The model to filter with, if it takes no fit. With every band, any Gaussian will do."""
        sensor = self.source.sensor
        if sensor.invertible and not (self._given or self._method.single_model):
            return Gaussian(np.zeros(sensor.n_bands), np.eye(sensor.n_bands))
        return self._given

    def _beside(self, run: range, own: Segment, workers: Workers) -> Iterator[tuple[int, Gaussian]]:
        fitted = [] if self._ready or self._method.single_model else self._sections
        for index, section in product((run.start - 1, run.stop), fitted):
            if index in section and index not in own.strips:
                other = next(s for s in self._segments_of(section, workers) if index in s.strips)
                if other.n_pixels:
                    yield index, other.model

    def _segments_of(self, section: range, workers: Workers) -> list[Segment]:
        return self._fitted.get(section, partial(self._fit, section, workers))

    def _fit(self, section: range, workers: Workers) -> list[Segment]:
        sensor = self._ideal(workers.map).sensor
        blocks = sections.blocks_of(self.source, section)
        statistics = workers.spread(FittedDecoder._statistics, self, blocks)
        if self._given:
            parts = [Part(slice(None), pool(statistics), self._given)]
        else:
            parts = self._method.fit(statistics, self.options.n_components, workers.map)
        segments, slack = [], self._mending.slack if self._mending else 1
        judge = partial(estimate_error, fitted=not self._given, slack=slack, map=workers.map)
        for run, data, model in parts:
            span = range(blocks[run][0].start, blocks[run][-1].stop)
            estimate = judge(data, model, sensor) if self._estimates else None
            segments += [Segment(span, model, data.n_pixels, data.varying, data.beside, estimate)]
        self._totals[section] = [replace(s.estimate, folds=[]) for s in segments if s.estimate]
        return segments

    def _ideal(self, map: Map) -> Source:
        """The source, which on first need has a camera's faults mended and any model checked."""
        if isinstance(source := self.source, Measurements):
            single = self._method.single_model
            self.source = idealised(source, self._given, even_noise=single, map=map)
        if self._given and not (self._checked or self.source.sensor.invertible):
            strips = spread_out(min(len(source.spans), _CHECKED_STRIPS), len(source.spans))
            _check_model(self._given, pool(Statistics.of(self._read(int(i))) for i in strips))
            self._checked = True
        return self.source

    def _statistics(self, block: range) -> Statistics:
        strips = (self.kept_strips.get(index, partial(self._read, index)) for index in block)
        data = pool(map(Statistics.of, strips))
        if mending := self._mending:
            unknown = data.counts[:, None, None] * mending.uncertainty[data.projection.numbers]
            data = replace(data, scatter=data.scatter + unknown)
        return data

    @property
    def _mending(self) -> Mending | None:
        return self.source.mending if isinstance(self.source, Measurements) else None

    def _read(self, index: int) -> Strip:
        strip = self.source.strip(index)
        return strip.compact() if self._compacts else strip


def _check_model(model: Gaussian, data: Statistics) -> None:
    coded = lifted(model.covariance, data.distortion.max() / max(1, data.n_pixels))
    if (factor := misfit(data.unquantised(), Gaussian(model.mean, coded))) > _PLAIN_MISFIT:
        logging.getLogger("cppca").warning(
            "The measurements do not fit the model: they stray %.0f times as far as it expects. "
            "Fit a model to a scene more like this one, or leave it out.",
            math.sqrt(factor),
        )


def _size(model_bytes: int, segments: list[Segment]) -> int:
    return min(len(segments) * model_bytes, _KEPT_MODEL_BYTES // _FEWEST_KEPT)
