"""The ground side. A decoder is one module and one entry in `DECODERS`."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from cppca.recovery import classic
from cppca.recovery.classic import Components
from cppca.recovery.gaussian import Gaussian, Map
from cppca.recovery.statistics import Statistics, pool
from cppca.recovery.wiener.segments import Part, fit_parts
from cppca.sensing.strips import Strip


class Scene(NamedTuple):
    """The strips that share a model, which are read only when asked for."""

    #: The rows of each strip, by its number.
    spans: Mapping[int, range]
    n_columns: int
    strip: Callable[[int], Strip]
    model: Gaussian
    #: How many of their pixels the model was fitted to; 0 if it was given.
    n_fitted: int


class Decoder(NamedTuple):
    #: (statistics of consecutive blocks of rows, n_components, map) → models for runs of blocks.
    fit: Callable[[Iterable[Statistics], Components | None, Map], list[Part]]
    #: Whether one model of `n_components` axes serves the whole cube, however long.
    single_model: bool = False
    #: Any module that goes past the linear filter, with the names that `adaptive.plan` has.
    refiner: str | None = None


def _fit_gaussians(blocks: Iterable[Statistics], _: Components | None, map: Map) -> list[Part]:
    return fit_parts(blocks, map=map)


def _fit_classic(blocks: Iterable[Statistics], count: Components | None, map: Map) -> list[Part]:
    model = classic.fit(data := pool(blocks), "heuristic" if count is None else count)
    chosen = count is None or isinstance(count, str)
    return [Part(slice(None), data, classic.at_least_smooth(model, data, map) if chosen else model)]


DECODERS = {
    "wiener": Decoder(_fit_gaussians),
    "classic": Decoder(_fit_classic, single_model=True),
    "adaptive": Decoder(_fit_gaussians, refiner="cppca.recovery.adaptive.plan"),
}
