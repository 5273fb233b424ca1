"""What a fitted model makes of a strip: spectra, component scores or estimated errors."""

import importlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array, convert
from cppca.caching import Cache
from cppca.decoding.delivery import Buffers, Rendered, Renderer
from cppca.decoding.fitting import FilterJob, FittedDecoder, Segment
from cppca.decoding.sections import overlap, rows_of
from cppca.decoding.sources import validity_of
from cppca.parallel import Workers
from cppca.recovery import Scene
from cppca.recovery.estimate.cross_validation import ErrorMapper
from cppca.recovery.gaussian import Filter, Gaussian, Readout
from cppca.sensing.strips import UNSENSED, Strip, join, within

#: A limit on memory: how many filters or the like are kept, enough for both sides of a seam.
KEPT_FILTERS = 2
# The share of a pixel from which the model across a seam is blended in. A refiner's spectra are
# better than either model's, so they give way only where the pixel surely belongs over there.
_LEAST_SHARE, _SURE_SHARE = 1e-3, 0.95


class FittedRenderer(Renderer):
    """An image that is made from each strip's measurements and its segment's model."""

    #: Whether it needs the scene's statistics even where a filter would not.
    needs_fit = False

    def __init__(self, decoder: FittedDecoder, n_outputs: int, dtype: Any) -> None:
        super().__init__(decoder.source, n_outputs, dtype)
        self._decoder, self._sensor = decoder, decoder.source.sensor

    def jobs(self, rows: range, workers: Workers) -> Iterator[FilterJob]:
        return self._decoder.jobs(rows, workers, fit=self.needs_fit)

    def fill(self, job: FilterJob, index: int, out: Array) -> None:
        self._fill(job, index, self._decoder.strip(index), out.reshape(-1, self.shape[2]))

    @abstractmethod
    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        """Make a strip in (pixels, outputs) `out`."""


class _Filtered(FittedRenderer):
    """The linear filter's spectra, or a readout of them. Models are blended where they meet."""

    def __init__(self, decoder: FittedDecoder, readout: Readout | None, dtype: Any) -> None:
        n_outputs = readout.matrix.shape[-1] if readout else decoder.source.layout.n_bands
        super().__init__(decoder, n_outputs, dtype)
        self._readout = readout
        self._filters = Cache[Filter](KEPT_FILTERS)

    def _filter(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        self._filter_of(job.segment.model, strip).apply(strip, out)
        self._blend(job, index, strip, out, _LEAST_SHARE)

    def _blend(self, job: FilterJob, index: int, strip: Strip, out: Array, least: float) -> None:
        """Mix in the model across a seam by its posterior probability, where that is over `least`.

        The prior is even at the seam, and falls to nothing at the strip's far side.
        """
        own, (n_rows, n_columns) = job.segment.model, strip.assignment.shape
        for side in (-1, 1):
            if other := job.beside.get(index + side):
                near = np.repeat(np.arange(0.5, n_rows)[::side] / n_rows, n_columns)
                odds = other.log_likelihood(strip) - own.log_likelihood(strip)
                shares = (1 + np.tanh((odds + np.log(near / (2 - near))) / 2)) / 2
                if (shared := np.flatnonzero(shares > least)).size:
                    changes = self._filter_of(other, strip).apply(strip)[shared] - out[shared]
                    out[shared] = convert(out[shared] + shares[shared, None] * changes, out.dtype)

    def _filter_of(self, model: Gaussian, strip: Strip) -> Filter:
        projection, dtype = strip.projection, strip.values.dtype
        make = partial(model.filter, projection, self._readout, dtype)
        return self._filters.get((model, projection, dtype), make)


class Spectra(_Filtered):
    """The cube, with all that was set aside back in place."""

    def __init__(self, decoder: FittedDecoder, dtype: Any, nodata: float | None) -> None:
        weights = decoder.source.sensor.weights
        super().__init__(decoder, None if weights is None else Readout(1 / weights, 0.0), dtype)
        self.nodata, self._validity = nodata, validity_of(decoder.source)

    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        self._filter(job, index, strip, canvas := strip.aside.canvas(out))
        strip.aside.restore(out, self._validity, canvas)


class RefinedSpectra(Spectra):
    """Spectra from a decoder that looks at a whole run of rows, and past its ends."""

    def __init__(self, decoder: FittedDecoder, dtype: Any, nodata: Any, refiner: str) -> None:
        super().__init__(decoder, dtype, nodata)
        importlib.import_module(refiner).find_device(decoder.options.device)
        self._refiner, self._plans = refiner, Cache[Any](KEPT_FILTERS)

    def render(self, job: FilterJob, rows: range, buffers: Buffers) -> Rendered:
        plan = self._plans.get(job.segment.strips, partial(self._learn, job.segment))
        if plan is None:
            yield from super().render(job, rows, buffers)
            return
        spans, own = self.spans, rows_of(self.spans, job.strips)
        needed = range(own.start - plan.halo, own.stop + plan.halo)
        nearby = range(len(spans))[max(0, job.strips[0] - plan.halo) : job.strips.stop + plan.halo]
        strips = {i: self._decoder.strip(i) for i in nearby if overlap(spans[i], needed)}
        top = own.start - sum(len(spans[index]) for index in strips if index < job.strips[0])
        joined = replace(join(list(strips.values())), first_row=top)
        outs = {index: buffers(spans[index]) for index in job.strips}
        canvases = {index: strips[index].aside.canvas(out) for index, out in outs.items()}
        for down, across, spectra in plan.tiles(joined, own):
            for index, canvas in canvases.items():
                if both := overlap(spans[index], down):
                    part = self._sensor.unweighted(spectra[within(both, down)])
                    part = part if part.dtype == canvas.dtype else convert(part, canvas.dtype)
                    canvas[within(both, spans[index]), across] = part
            del spectra, part  # Before the next tile is made.
        for index, out in outs.items():
            canvas = canvases[index].reshape(-1, self.shape[2])
            self._blend(job, index, strips[index], canvas, _SURE_SHARE)
            strips[index].aside.restore(out.reshape(canvas.shape), self._validity, canvas)
            yield spans[index], out

    def _learn(self, segment: Segment) -> Any:
        if self._sensor.invertible:
            return None
        scene = Scene(
            [len(self.spans[index]) for index in segment.strips],
            self.shape[1],
            lambda place: self._decoder.strip(segment.strips[place]),
            segment.model,
            segment.n_pixels,
        )
        self._decoder.kept_strips.clear()  # Learning needs the memory more than the time.
        return importlib.import_module(self._refiner).learn(scene, self._decoder.options.device)


class Scores(_Filtered):
    """Each pixel's coordinates along some axes, without making its spectrum."""

    def __init__(self, decoder: FittedDecoder, axes: Array, mean: Array, dtype: Any) -> None:
        weights = 1 / decoder.source.sensor.unweighted(np.ones(len(mean)))
        super().__init__(decoder, Readout((axes / weights).T, mean * weights), dtype)

    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        self._filter(job, index, strip, out)
        out[strip.assignment.ravel() == UNSENSED] = np.nan


class Errors(FittedRenderer):
    """Each pixel's root-mean-square error in the cube's units, by a decoder that estimates."""

    def __init__(self, decoder: FittedDecoder) -> None:
        super().__init__(decoder, 1, np.float32)
        self._mappers: Cache[ErrorMapper] = Cache(KEPT_FILTERS)

    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        estimate, model = job.segment.estimate, job.segment.model
        assert estimate
        key = estimate, strip.projection
        mapper = self._mappers.get(key, lambda: ErrorMapper.of(estimate, model, strip.projection))
        out[:, 0] = np.sqrt(mapper.squares(strip) / max(1, job.segment.varying.sum()))
