"""The ground side. A decoder is one module and one entry in `DECODERS`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from cppca.errors import InputError
from cppca.recovery import classic
from cppca.recovery.classic import Components
from cppca.recovery.gaussian import Gaussian, Map, Model
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.segments import Part, fit_parts
from cppca.sensing.strips import Strip


@dataclass(frozen=True, eq=False)
class Scene:
    """The strips that share a model, which are read only when asked for."""

    heights: Sequence[int]
    n_columns: int
    strip: Callable[[int], Strip]
    model: Gaussian
    #: How many of their pixels the model was fitted to; 0 if it was given.
    n_fitted: int


@dataclass(frozen=True)
class Decoder:
    #: (statistics of consecutive blocks of rows, n_components, map) → models for runs of blocks.
    fit: Callable[[Iterable[Statistics], Components | None, Map], Sequence[Part[Model]]]
    #: Whether one model of `n_components` axes serves the whole cube, however long.
    single_model: bool = False
    #: Any module that goes past the linear filter, with the names that `adaptive.plan` has.
    refiner: str | None = None


def _fit_gaussians(
    blocks: Iterable[Statistics], _: Components | None, map: Map
) -> Sequence[Part[Model]]:
    return fit_parts(list(blocks), map=map)


def _fit_classic(
    blocks: Iterable[Statistics], n_components: Components | None, _: Map
) -> Sequence[Part[Model]]:
    remaining = iter(blocks)
    n_blocks, total = 1, next(remaining)
    for block in remaining:
        n_blocks, total = n_blocks + 1, total + block
    model = classic.fit(total, "heuristic" if n_components is None else n_components)
    chosen = n_components is None or isinstance(n_components, str)
    return [Part(n_blocks, total, classic.at_least_smooth(model, total) if chosen else model)]


DECODERS = {
    "wiener": Decoder(_fit_gaussians),
    "classic": Decoder(_fit_classic, single_model=True),
    "adaptive": Decoder(_fit_gaussians, refiner="cppca.recovery.adaptive.plan"),
}


def find_decoder(method: str) -> Decoder:
    if not isinstance(method, str) or method not in DECODERS:
        raise InputError(f"method is {method!r}; choose one of {', '.join(DECODERS)}.")
    return DECODERS[method]
