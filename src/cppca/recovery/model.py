"""What a linear decoder learns from statistics, and how it is applied to a strip."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from cppca.arrays import Array
from cppca.recovery.algebra import shares
from cppca.sensing.partitions import multiply
from cppca.sensing.strips import Projection, Strip

#: Something that acts like the built-in `map`, perhaps on several threads.
Map: TypeAlias = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Readout(NamedTuple):
    """A linear view of the spectra, such as some bands or scores: (x − origin) @ matrix."""

    #: (bands, outputs), or (bands,) for a diagonal.
    matrix: Array
    origin: Array

    @classmethod
    def unweighted(cls, weights: Array | None) -> "Readout | None":
        """What undoes a sensor's band weights, if it has any."""
        return None if weights is None else cls(1 / weights, np.zeros(len(weights)))

    def turn(self, deviations: Array) -> Array:
        product = np.multiply if self.matrix.ndim == 1 else np.matmul
        return np.asarray(product(deviations, self.matrix))


class Filter(NamedTuple):
    """One affine map per partition, from values to spectra or to a readout of them."""

    #: (partitions, measurements, outputs)
    gains: Array
    #: (partitions, outputs)
    offsets: Array

    def apply(self, strip: Strip, out: Array | None = None) -> Array:
        """Filter every pixel into (pixels, outputs), in the precision of the strip."""
        vectors = strip.vectors
        gains = np.ascontiguousarray(self.gains[:, : vectors.shape[1]], vectors.dtype)
        return multiply(vectors, strip.assignment, gains, self.offsets.astype(vectors.dtype), out)


class Model(ABC):
    """A mean spectrum and a rule that turns measurements into deviations from it."""

    mean: Array

    @abstractmethod
    def gains(self, projection: Projection) -> Array:
        """(partitions, measurements, bands): deviations of values to deviations of spectra."""

    @abstractmethod
    def spread(self) -> Array:
        """The covariance of the spectra, shape (bands, bands)."""

    def filter(
        self, projection: Projection, readout: Readout | None = None, dtype: DTypeLike = np.float64
    ) -> Filter:
        """With gains of type `dtype`, made a few partitions at a time to save memory."""
        n_partitions, n_bands, n_measurements = projection.matrices.shape
        n_outputs = n_bands if readout is None else readout.matrix.shape[-1]
        shape = n_partitions, n_measurements, n_outputs
        made = Filter(np.empty(shape, dtype), np.empty(shape[::2]))
        for share in shares(projection.matrices):
            part = projection.select(share)
            gains = self.gains(part)
            offsets = self.mean - (part.values_of(self.mean)[:, None] @ gains)[:, 0]
            if readout is not None:
                gains, offsets = readout.turn(gains), readout.turn(offsets - readout.origin)
            made.gains[share], made.offsets[share] = gains, offsets
        return made
