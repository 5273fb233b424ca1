"""The samples of a stream that keeps every band, which need no model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.decoding.fitting import Job, Strips
from cppca.decoding.renderers import Buffers, Spectra
from cppca.sensing.strips import Strip
from cppca.stream.container.reader import StreamReader


class Transformed(Spectra):
    """Of a lossy stream, exactly as its encoder measured them."""

    def _fill(self, job: Job, index: int, strip: Strip, out: Array) -> None:
        from cppca.stream.v2.lossy.spectra import to_spectra  # It needs Numba.

        to_spectra(strip, self._strips.source.sensor, self.nodata, out)


class Samples(Spectra):
    """Of a lossless or bounded stream."""

    def __init__(self, strips: Strips, reader: StreamReader, dtype: np.dtype[Any]) -> None:
        super().__init__(strips, dtype, reader.metadata.nodata)
        self._reader = reader

    def render(self, job: Job, rows: range, buffers: Buffers) -> Iterator[tuple[range, Array]]:
        for index in job.strips:
            span = self._reader.spans[index]
            if span.start < rows.stop and span.stop > rows.start:
                self._reader.samples(index, out := buffers(span))
                yield span, out
