"""What a fitted model makes of a strip: spectra, component scores or estimated errors."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from cppca.arrays import Array, convert
from cppca.decoding.fitting import Job, Strips
from cppca.recovery.estimate.maps import ErrorMapper
from cppca.recovery.gaussian import Gaussian, Whitening
from cppca.recovery.model import Filter, Model, Readout
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.strips import Strip

#: Gives the (rows, cols, outputs) array in which some rows should be made.
Buffers: TypeAlias = Callable[[range], Array]
Made = TypeVar("Made")

# A model with less than this share of a pixel is not worth filtering it with.
_NEGLIGIBLE = 1e-3


class Recent(Generic[Made]):
    """The last few things that were made. A thread that needs one being made waits for it."""

    def __init__(self, count: int = 3) -> None:
        self._count = count
        self._made: dict[Hashable, tuple[threading.Lock, list[Made]]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._count,)

    def get(self, key: Hashable, make: Callable[[], Made]) -> Made:
        with self._lock:
            lock, made = self._made[key] = self._made.pop(key, (threading.Lock(), []))
            if len(self._made) > self._count:
                del self._made[next(iter(self._made))]
        with lock:
            if not made:
                made.append(make())
            return made[0]


class Renderer(ABC):
    """An image with some number of values a pixel."""

    n_outputs: int
    dtype: np.dtype[Any]
    #: What stands in rows that were lost.
    nodata: float | None = np.nan

    def __init__(self, strips: Strips, readout: Readout | None = None) -> None:
        self._strips, self._readout = strips, readout
        self._filters: Recent[Filter] = Recent()
        self._whitenings: Recent[Whitening] = Recent()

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
        own, (others, shares) = job.segment.model, self._shares(job, index, strip)
        self._filter_of(own, strip).apply(strip, out)
        if not others:
            return
        assignment = strip.assignment.reshape(-1, 1)
        torn = np.flatnonzero((shares[0] < 1 - _NEGLIGIBLE) & (assignment[:, 0] != UNSENSED))
        if torn.size:
            few = Strip(0, strip.vectors[torn, None], assignment[torn], strip.projection)
            blend = self._filter_of(own, few).apply(few)
            changes = [self._filter_of(model, few).apply(few) - blend for model in others]
            for change, share in zip(changes, shares[1:, torn], strict=True):
                blend += change * share[:, None]
            out[torn] = convert(blend, out.dtype)

    def _shares(self, job: Job, index: int, strip: Strip) -> tuple[list[Gaussian], Array]:
        """The other models that meet a strip, and (1 + others, pixels): each one's share.

        Each pixel leans to the likelier model, and to its own side.
        """
        own = job.segment.model
        depth = (np.arange(len(strip.values)) + 0.5) / len(strip.values)
        meetings = ((job.above, job.strips[0], 1 - depth), (job.below, job.strips[-1], depth))
        others = [(model, near) for model, at, near in meetings if model and at == index]
        if not others:
            return [], np.ones((1, 1))
        assert isinstance(own, Gaussian)
        odds = np.array([self._whitening_of(own, strip).log_likelihood(strip)] * (1 + len(others)))
        for place, (model, near) in enumerate(others, start=1):
            odds[place] = self._whitening_of(model, strip).log_likelihood(strip)
            odds[place] += np.repeat(np.log(near / (2 - near)), strip.values.shape[1])
        shares = np.exp(np.maximum(odds - odds.max(axis=0), -30))
        shares = (shares / shares.sum(axis=0)).astype(strip.values.dtype)
        return [model for model, _ in others], shares

    def _filter_of(self, model: Model, strip: Strip) -> Filter:
        dtype = strip.values.dtype

        def make() -> Filter:
            return model.filter(strip.projection, self._readout, dtype)

        return self._filters.get((model, strip.projection, dtype), make)

    def _whitening_of(self, model: Gaussian, strip: Strip) -> Whitening:
        key = model, strip.projection, strip.values.dtype
        return self._whitenings.get(key, lambda: Whitening.of(*key))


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

    def __init__(self, strips: Strips) -> None:
        super().__init__(strips)
        self._mappers: Recent[ErrorMapper] = Recent(2)

    def _fill(self, job: Job, index: int, strip: Strip, out: Array) -> None:
        estimate, model = job.segment.estimate, job.segment.model
        assert estimate and isinstance(model, Gaussian)
        key = estimate, strip.projection
        mapper = self._mappers.get(key, lambda: ErrorMapper.of(estimate, model, strip.projection))
        out[:, 0] = np.sqrt(mapper.squares(strip) / max(1, job.segment.varying.sum()))
