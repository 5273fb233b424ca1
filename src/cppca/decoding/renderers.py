"""What a fitted model makes of a strip: spectra, component scores or estimated errors."""

import importlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array, convert, round_within, type_limits
from cppca.caching import Cache
from cppca.decoding.delivery import Buffers, Rendered, Renderer
from cppca.decoding.fitting import FilterJob, FittedDecoder, Segment
from cppca.decoding.sections import overlap, rows_of
from cppca.decoding.sources import validity_of
from cppca.parallel import Workers
from cppca.recovery import Scene
from cppca.recovery.estimate import ErrorMapper
from cppca.recovery.gaussian import Filter, Gaussian
from cppca.sensing.strips import UNSENSED, Strip, join, within

# A limit on memory: enough for the filters and whiteners on both sides of a seam.
_KEPT_TABLES = 4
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
        #: What a subclass makes of a model and a projection, such as a filter.
        self._tables = Cache[Any](_KEPT_TABLES)

    def jobs(self, rows: range, workers: Workers) -> Iterator[FilterJob]:
        return self._decoder.jobs(rows, workers, fit=self.needs_fit)

    def fill(self, job: FilterJob, index: int, out: Array) -> None:
        self._fill(job, index, self._decoder.strip(index), out.reshape(-1, self.shape[2]))

    @abstractmethod
    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        """Make a strip in (pixels, outputs) `out`."""


class _Filtered(FittedRenderer):
    """The linear filter's spectra, or their scores. Models are blended where they meet."""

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
                odds = self._evidence(other, strip) - self._evidence(own, strip)
                shares = (1 + np.tanh((odds + np.log(near / (2 - near))) / 2)) / 2
                if (shared := np.flatnonzero(shares > least)).size:
                    theirs = self._filter_of(other, strip).apply(strip)
                    for part in np.array_split(shared, n_rows):  # To keep temporaries small.
                        changes = (theirs[part] - out[part]) * shares[part, None].astype("f4")
                        out[part] = convert(out[part] + changes, out.dtype)

    def _evidence(self, model: Gaussian, strip: Strip) -> Array:
        key = model, strip.projection
        return model.log_likelihood(strip, self._tables.get(key, lambda: model.whitened(key[1])[0]))

    def _filter_of(self, model: Gaussian, strip: Strip) -> Filter:
        def make() -> Filter:
            gains, offsets = self._output(model.filter(strip.projection))
            return Filter(gains.astype(strip.values.dtype), offsets)

        linear: Filter = self._tables.get((model, strip.projection, strip.values.dtype), make)
        return linear

    def _output(self, linear: Filter) -> Filter:
        return Filter(*map(self._sensor.unweighted, linear))


class Spectra(_Filtered):
    """The cube, with all that was set aside back in place."""

    def __init__(self, decoder: FittedDecoder, dtype: Any, nodata: float | None) -> None:
        super().__init__(decoder, decoder.source.layout.n_bands, dtype)
        self.nodata, self._validity = nodata, validity_of(decoder.source)

    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        self._filter(job, index, strip, canvas := strip.aside.canvas(out))
        strip.aside.restore(out, self._validity, canvas)


class RefinedSpectra(Spectra):
    """Spectra from a decoder that looks at a whole run of rows, and past its ends."""

    def __init__(self, decoder: FittedDecoder, dtype: Any, nodata: Any, refiner: str) -> None:
        super().__init__(decoder, dtype, nodata)
        importlib.import_module(refiner).find_device(decoder.options.device)
        self._refiner, self._plans = refiner, Cache[Any](1)

    def jobs(self, rows: range, workers: Workers) -> Iterator[FilterJob]:
        for job in super().jobs(rows, workers):
            learn = partial(self._learn, job.segment, workers)
            yield replace(job, plan=self._plans.get(job.segment.strips, learn))

    def render(self, job: FilterJob, rows: range, buffers: Buffers) -> Rendered:
        if (plan := job.plan) is None:
            yield from super().render(job, rows, buffers)
            return
        spans, own, halo = self.spans, rows_of(self.spans, job.strips), plan.method.halo
        needed = range(own.start - halo, own.stop + halo)
        nearby = range(len(spans))[max(0, job.strips[0] - halo) : job.strips.stop + halo]
        strips = {i: self._decoder.strip(i) for i in nearby if overlap(spans[i], needed)}
        top = own.start - sum(len(spans[index]) for index in strips if index < job.strips[0])
        joined = replace(join(list(strips.values())), first_row=top)
        outs = {index: buffers(spans[index]) for index in job.strips}
        canvases = {index: strips[index].aside.canvas(out) for index, out in outs.items()}
        for down, across, spectra in plan.tiles(joined, own):
            for index, canvas in canvases.items():
                if both := overlap(spans[index], down):
                    part = self._sensor.unweighted(spectra[within(both, down)])
                    round_within(part, canvas.dtype, type_limits(canvas.dtype, part.dtype))
                    canvas[within(both, spans[index]), across] = part
            del spectra, part  # Before the next tile is made.
        for index, out in outs.items():
            canvas = canvases[index].reshape(-1, self.shape[2])
            self._blend(job, index, strips[index], canvas, _SURE_SHARE)
            strips[index].aside.restore(out.reshape(canvas.shape), self._validity, canvas)
            yield spans[index], out

    def _learn(self, segment: Segment, workers: Workers) -> Any:
        if self._sensor.invertible:
            return None
        self._decoder.kept_strips.clear()  # Learning needs the memory more than the time.
        spans = {index: self.spans[index] for index in segment.strips}
        scene = Scene(spans, self.shape[1], self._decoder.strip, segment.model, segment.n_pixels)
        learn = importlib.import_module(self._refiner).learn
        return learn(scene, self._decoder.options.device, workers.map)


class Scores(_Filtered):
    """Each pixel's coordinates along some axes, without making its spectrum."""

    def __init__(self, decoder: FittedDecoder, axes: Array, mean: Array, dtype: Any) -> None:
        super().__init__(decoder, len(axes), dtype)
        self._axes, self._mean = axes, mean

    def _output(self, linear: Filter) -> Filter:
        return super()._output(linear).scores(self._axes.T, self._mean)

    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        self._filter(job, index, strip, out)
        out[strip.assignment.ravel() == UNSENSED] = np.nan


class Errors(FittedRenderer):
    """Each pixel's root-mean-square error in the cube's units, by a decoder that estimates."""

    def __init__(self, decoder: FittedDecoder) -> None:
        super().__init__(decoder, 1, np.float32)

    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        estimate, model = job.segment.estimate, job.segment.model
        assert estimate
        key = estimate, strip.projection
        mapper = self._tables.get(key, lambda: ErrorMapper.of(estimate, model, strip.projection))
        out[:, 0] = np.sqrt(mapper.squares(strip) / max(1, job.segment.varying.sum()))
