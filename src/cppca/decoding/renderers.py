"""What a fitted model makes of a strip: spectra, component scores or estimated errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.decoding.fitting import Job, Strips
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Filter, Model, Readout
from cppca.sensing.partitions import UNSENSED, convert
from cppca.sensing.strips import Projection, Strip

#: Gives the (rows, cols, outputs) array in which some rows should be made.
Buffers: TypeAlias = Callable[[range], Array]


class Renderer(ABC):
    """An image with some number of values a pixel."""

    n_outputs: int
    dtype: np.dtype[Any]
    #: What stands in rows that were lost.
    nodata: float | None = np.nan

    def __init__(self, strips: Strips, readout: Readout | None = None) -> None:
        self._strips, self._readout = strips, readout
        self._filters: dict[tuple[Model, Projection, np.dtype[Any]], Filter] = {}

    def render(self, job: Job, rows: range, buffers: Buffers) -> Iterator[tuple[range, Array]]:
        """Each strip of the job that meets `rows`, whole."""
        for index in job.strips:
            span = self._strips.source.spans[index]
            if span.start < rows.stop and span.stop > rows.start:
                out = buffers(span)
                self._fill(job, index, self._strips.take(index), out.reshape(-1, self.n_outputs))
                yield span, out

    @abstractmethod
    def _fill(self, job: Job, index: int, strip: Strip, out: Array) -> None: ...

    def _filter(self, job: Job, index: int, strip: Strip, out: Array) -> None:
        """Where two models meet, each pixel leans to the likelier, and to its own side."""
        own = job.segment.model
        depth = (np.arange(len(strip.values)) + 0.5) / len(strip.values)
        meetings = ((job.above, job.strips[0], 1 - depth), (job.below, job.strips[-1], depth))
        others = [(model, near) for model, at, near in meetings if model and at == index]
        if not others:
            self._filter_of(own, strip).apply(strip, out)
            return
        candidates = [(own, np.ones(len(depth))), *((m, near / (2 - near)) for m, near in others)]
        odds = np.array(
            [
                np.log(np.repeat(prior, strip.values.shape[1])) + model.log_likelihood(strip)
                for model, prior in candidates
                if isinstance(model, Gaussian)
            ]
        )
        shares = np.exp(np.maximum(odds - odds.max(axis=0), -30))
        shares = (shares / shares.sum(axis=0)).astype(strip.values.dtype)
        blend = self._filter_of(own, strip).apply(strip)
        changes = [self._filter_of(m, strip).apply(strip) - blend for m, _ in others]
        for change, share in zip(changes, shares[1:], strict=True):
            blend += change * share[:, None]
        out[:] = convert(blend, out.dtype)

    def _filter_of(self, model: Model, strip: Strip) -> Filter:
        filters, key = self._filters, (model, strip.projection, strip.values.dtype)
        if key not in filters:
            gains, offsets = model.filter(strip.projection, self._readout)
            recent = dict(list(filters.items())[-2:])
            filters = {**recent, key: Filter(gains.astype(strip.values.dtype), offsets)}
            self._filters = filters  # Replaced whole, since threads share it.
        return filters[key]


class Spectra(Renderer):
    """The cube, with all that was set aside back in place."""

    def __init__(self, strips: Strips, dtype: np.dtype[Any], nodata: float | None) -> None:
        super().__init__(strips, Readout.unweighted(strips.source.sensor.weights))
        self.n_outputs, self.dtype, self.nodata = strips.source.layout.n_bands, dtype, nodata

    def _fill(self, job: Job, index: int, strip: Strip, out: Array) -> None:
        self._filter(job, index, strip, out)
        strip.aside.restore(out, self.nodata)


class Scores(Renderer):
    """Each pixel's coordinates along some axes, without making its spectrum."""

    def __init__(self, strips: Strips, axes: Array, mean: Array, dtype: np.dtype[Any]) -> None:
        weights = strips.source.sensor.weights
        weights = np.ones(len(mean)) if weights is None else weights
        super().__init__(strips, Readout((axes / weights).T, mean * weights))
        self.n_outputs, self.dtype = len(axes), dtype

    def _fill(self, job: Job, index: int, strip: Strip, out: Array) -> None:
        self._filter(job, index, strip, out)
        out[strip.assignment.ravel() == UNSENSED] = np.nan


class Errors(Renderer):
    """Each pixel's estimated root-mean-square error, in the cube's units."""

    n_outputs, dtype = 1, np.dtype(np.float32)

    def _fill(self, job: Job, index: int, strip: Strip, out: Array) -> None:
        segment = job.segment
        assert segment.estimate and isinstance(segment.model, Gaussian)
        squares = segment.estimate.per_pixel(strip, segment.model)
        out[:, 0] = np.sqrt(squares / max(1, segment.varying.sum()))
        out[strip.assignment.ravel() == UNSENSED] = np.nan
