"""Spectra from a decoder that goes past the linear filter."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array, convert
from cppca.decoding.fitting import Job, Segment, Strips
from cppca.decoding.renderers import Buffers, Recent, Spectra
from cppca.recovery import Refinement, Refiner, Scene
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.strips import Strip, join

# A pixel with less than this share in its own segment's model belongs to the segment beside it.
_STRAY = 0.05


class RefinedSpectra(Spectra):
    """Spectra from a decoder that looks at a whole run of rows, and past its ends."""

    def __init__(
        self,
        strips: Strips,
        dtype: np.dtype[Any],
        nodata: float | None,
        refiner: Refiner,
        device: str,
    ) -> None:
        super().__init__(strips, dtype, nodata)
        refiner.check_device(device)
        self._refiner, self._device = refiner, device
        self._learned: Recent[Refinement | None] = Recent()

    def render(self, job: Job, rows: range, buffers: Buffers) -> Iterator[tuple[range, Array]]:
        source = self._strips.source
        refinement = self._learned.get(job.segment.strips, partial(self._learn, job.segment))
        if refinement is None:
            yield from super().render(job, rows, buffers)
            return
        spans, first, last = source.spans, job.strips[0], job.strips[-1]
        start, stop = spans[first].start, spans[last].stop
        top, bottom = start - refinement.halo, stop + refinement.halo
        while first and top < spans[first].start == spans[first - 1].stop:
            first -= 1
        while last + 1 < len(spans) and bottom > spans[last].stop == spans[last + 1].start:
            last += 1
        top, bottom = max(top, spans[first].start), min(bottom, spans[last].stop)
        strips = {index: self._strips.take(index) for index in range(first, last + 1)}
        run, own = join(list(strips.values()), top, bottom), range(start - top, stop - top)
        strips = {index: strips[index] for index in job.strips}
        outs = {index: buffers(spans[index]) for index in job.strips}
        for down, across, spectra in refinement.tiles(run, own):
            for index, out in outs.items():
                shift = spans[index].start - start - down.start
                if (part := spectra[max(0, shift) : max(0, shift + len(out))]).size:
                    place = out[max(0, -shift) :][: len(part), across]
                    part = source.sensor.unweighted(part)
                    place[:] = part if part.dtype == self.dtype else convert(part, self.dtype)
            del spectra, part  # Before the next tile is made.
        for index, out in outs.items():
            flat = out.reshape(-1, self.n_outputs)
            self._leave_strays(job, index, strips[index], flat)
            strips[index].aside.restore(flat, self.nodata)
            yield spans[index], out

    def _leave_strays(self, job: Job, index: int, strip: Strip, out: Array) -> None:
        """Nothing was learned of the next segment's pixels, so they get what `wiener` gives."""
        strays = np.flatnonzero(self._shares(job, index, strip)[1][0] < _STRAY)
        if strays.size:
            plain = np.empty_like(out)
            self._filter(job, index, strip, plain)
            out[strays] = plain[strays]

    def _learn(self, segment: Segment) -> Refinement | None:
        source, strips, model = self._strips.source, segment.strips, segment.model
        if source.sensor.invertible:
            return None
        assert isinstance(model, Gaussian)
        scene = Scene(
            [len(source.spans[index]) for index in strips],
            source.layout.n_columns,
            lambda place: self._strips.take(strips[place]),
            model,
            segment.n_pixels,
        )
        self._strips.forget()
        return self._refiner.learn(scene, self._device)
