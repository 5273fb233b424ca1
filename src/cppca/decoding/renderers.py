"""What a fitted model makes of a strip: spectra, component scores or estimated errors."""

import importlib
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array, convert
from cppca.caching import Cache
from cppca.decoding.delivery import Buffers, Rendered, Renderer
from cppca.decoding.fitting import FilterJob, FittedDecoder, Segment
from cppca.decoding.sources import validity_of
from cppca.parallel import Workers
from cppca.recovery import Scene
from cppca.recovery.estimate.cross_validation import ErrorMapper
from cppca.recovery.gaussian import Filter, Gaussian, Model, Readout, Whitening
from cppca.sensing.strips import UNSENSED, Strip, join

#: A limit on memory: how many filters or the like are kept, enough for both sides of a seam.
KEPT_FILTERS = 2
# A model with less than this share of a pixel is not worth filtering it with.
_NEGLIGIBLE = 1e-3
# Lower log odds than these change no share, and their exponentials would underflow.
_LEAST_LOG_ODDS = -30
# A pixel with less than this share in its own segment's model belongs to the segment beside it.
_STRAY = 0.05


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
        self._whitenings = Cache[Whitening](KEPT_FILTERS)

    def _filter(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        own, (others, shares) = job.segment.model, self._shares(job, index, strip)
        self._filter_of(own, strip).apply(strip, out)
        if not others:
            return
        assignment = strip.assignment.reshape(-1, 1)
        shared = np.flatnonzero((shares[0] < 1 - _NEGLIGIBLE) & (assignment[:, 0] != UNSENSED))
        if shared.size:
            few = Strip(0, strip.vectors[shared, None], assignment[shared], strip.projection)
            blend = self._filter_of(own, few).apply(few)
            changes = [self._filter_of(model, few).apply(few) - blend for model in others]
            for change, share in zip(changes, shares[1:, shared], strict=True):
                blend += change * share[:, None]
            out[shared] = convert(blend, out.dtype)

    def _shares(self, job: FilterJob, index: int, strip: Strip) -> tuple[list[Gaussian], Array]:
        """The other models that meet a strip, and (1 + others, pixels): each one's share.

        These are posterior probabilities, with a prior that is even at the seam.
        """
        own = job.segment.model
        depth = (np.arange(len(strip.values)) + 0.5) / len(strip.values)
        meetings = ((job.above, job.strips[0], 1 - depth), (job.below, job.strips[-1], depth))
        others = [(model, near) for model, at, near in meetings if model and at == index]
        if not others:
            return [], np.ones((1, 1))
        assert isinstance(own, Gaussian)
        odds = np.array([self._log_likelihood(own, strip)] * (1 + len(others)))
        for place, (model, near) in enumerate(others, start=1):
            odds[place] = self._log_likelihood(model, strip)
            odds[place] += np.repeat(np.log(near / (2 - near)), strip.values.shape[1])
        shares = np.exp(np.maximum(odds - odds.max(axis=0), _LEAST_LOG_ODDS))
        shares = (shares / shares.sum(axis=0)).astype(strip.values.dtype)
        return [model for model, _ in others], shares

    def _filter_of(self, model: Model, strip: Strip) -> Filter:
        projection, dtype = strip.projection, strip.values.dtype
        make = partial(model.filter, projection, self._readout, dtype)
        return self._filters.get((model, projection, dtype), make)

    def _log_likelihood(self, model: Gaussian, strip: Strip) -> Array:
        key = model, strip.projection, strip.values.dtype
        return self._whitenings.get(key, lambda: Whitening.of(*key)).log_likelihood(strip)


class Spectra(_Filtered):
    """The cube, with all that was set aside back in place."""

    def __init__(self, decoder: FittedDecoder, dtype: Any, nodata: float | None) -> None:
        super().__init__(decoder, Readout.unweighted(decoder.source.sensor.weights), dtype)
        self.nodata, self._validity = nodata, validity_of(decoder.source)

    def _fill(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        self._filter(job, index, strip, canvas := strip.aside.canvas(out))
        strip.aside.restore(out, self._validity, canvas)


class RefinedSpectra(Spectra):
    """Spectra from a decoder that looks at a whole run of rows, and past its ends."""

    def __init__(self, decoder: FittedDecoder, dtype: Any, nodata: Any, refiner: str) -> None:
        super().__init__(decoder, dtype, nodata)
        importlib.import_module(refiner).find_device(decoder.options.device)
        self._refiner, self._learned = refiner, Cache[Any](KEPT_FILTERS)

    def render(self, job: FilterJob, rows: range, buffers: Buffers) -> Rendered:
        refinement = self._learned.get(job.segment.strips, partial(self._learn, job.segment))
        if refinement is None:
            yield from super().render(job, rows, buffers)
            return
        spans, first, last = self.spans, job.strips[0], job.strips[-1]
        start, stop = spans[first].start, spans[last].stop
        top, bottom = start - refinement.halo, stop + refinement.halo
        while first and top < spans[first].start == spans[first - 1].stop:
            first -= 1
        while last + 1 < len(spans) and bottom > spans[last].stop == spans[last + 1].start:
            last += 1
        top, bottom = max(top, spans[first].start), min(bottom, spans[last].stop)
        strips = {index: self._decoder.strip(index) for index in range(first, last + 1)}
        run, own = join(list(strips.values()), top, bottom), range(start - top, stop - top)
        strips = {index: strips[index] for index in job.strips}
        finals = {index: buffers(spans[index]) for index in job.strips}
        outs = {index: strips[index].aside.canvas(out) for index, out in finals.items()}
        for down, across, spectra in refinement.tiles(run, own):
            for index, out in outs.items():
                shift = spans[index].start - start - down.start
                if (part := spectra[max(0, shift) : max(0, shift + len(out))]).size:
                    place = out[max(0, -shift) :][: len(part), across]
                    part = self._sensor.unweighted(part)
                    place[:] = part if part.dtype == out.dtype else convert(part, out.dtype)
            del spectra, part  # Before the next tile is made.
        for index, out in outs.items():
            flat = out.reshape(-1, self.shape[2])
            self._leave_strays(job, index, strips[index], flat)
            strips[index].aside.restore(finals[index].reshape(flat.shape), self._validity, flat)
            yield spans[index], finals[index]

    def _leave_strays(self, job: FilterJob, index: int, strip: Strip, out: Array) -> None:
        """Pixels like the next segment's were not learned, so they get `wiener`'s spectra."""
        strays = np.flatnonzero(self._shares(job, index, strip)[1][0] < _STRAY)
        if strays.size:
            plain = np.empty_like(out)
            self._filter(job, index, strip, plain)
            out[strays] = plain[strays]

    def _learn(self, segment: Segment) -> Any:
        if self._sensor.invertible:
            return None
        assert isinstance(segment.model, Gaussian)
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
        weights = decoder.source.sensor.weights
        weights = np.ones(len(mean)) if weights is None else weights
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
        assert estimate and isinstance(model, Gaussian)
        key = estimate, strip.projection
        mapper = self._mappers.get(key, lambda: ErrorMapper.of(estimate, model, strip.projection))
        out[:, 0] = np.sqrt(mapper.squares(strip) / max(1, job.segment.varying.sum()))
