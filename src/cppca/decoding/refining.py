"""Spectra from a decoder that goes past the linear filter."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.decoding.fitting import Job, Strips
from cppca.decoding.renderers import Buffers, Spectra
from cppca.recovery import Refiner
from cppca.sensing.partitions import convert
from cppca.sensing.strips import join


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
        self._refiner, self._device = refiner, device

    def render(self, job: Job, rows: range, buffers: Buffers) -> Iterator[tuple[range, Array]]:
        source, halo = self._strips.source, self._refiner.halo
        spans, first, last = source.spans, job.strips[0], job.strips[-1]
        top, bottom = spans[first].start - halo, spans[last].stop + halo
        while first and top < spans[first].start == spans[first - 1].stop:
            first -= 1
        while last + 1 < len(spans) and bottom > spans[last].stop == spans[last + 1].start:
            last += 1
        top, bottom = max(top, spans[first].start), min(bottom, spans[last].stop)
        strips = [self._strips.take(index) for index in range(first, last + 1)]
        spectra = self._refiner.refine(join(strips, top, bottom), job.segment.model, self._device)
        spectra = source.sensor.unweighted(spectra).reshape(bottom - top, -1, self.n_outputs)
        for index in job.strips:
            span, out = spans[index], buffers(spans[index])
            out[:] = convert(spectra[span.start - top : span.stop - top], self.dtype)
            strips[index - first].aside.restore(out.reshape(-1, self.n_outputs), self.nodata)
            yield span, out
