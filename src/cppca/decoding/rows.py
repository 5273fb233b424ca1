"""The rows of a stream that keeps every band, which need no model and no filter."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.decoding.delivery import Renderer
from cppca.decoding.sections import JOB_PIXELS, Job, job_runs
from cppca.parallel import Workers
from cppca.stream.container.reader import StreamReader


class DirectRows(Renderer):
    def __init__(self, reader: StreamReader, dtype: np.dtype[Any]) -> None:
        super().__init__(reader, reader.layout.n_bands, dtype, reader.metadata.nodata)
        self._reader = reader

    def jobs(self, rows: range, workers: Workers) -> Iterator[Job]:
        return map(Job, job_runs(self._reader, range(len(self.spans)), rows, JOB_PIXELS))

    def fill(self, job: Job, index: int, out: Array) -> None:
        if self._reader.mode.exact:
            self._reader.samples(index, out)
        else:
            pixels = out.reshape(-1, self.shape[2])
            self._reader.setup.to_spectra(self._reader.strip(index), self.nodata, pixels)
