"""The ground side. A decoder is one module and one entry in `DECODERS`."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from cppca.arrays import Array
from cppca.errors import InputError
from cppca.recovery import classic
from cppca.recovery.classic import Components
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Map, Model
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


class Refinement(Protocol):
    """What a refiner learned of a scene."""

    @property
    def halo(self) -> int:
        """How many rows it wants above and below a run, where the cube has them."""

    def tiles(self, strip: Strip, rows: range) -> Iterator[tuple[slice, slice, Array]]:
        """The spectra of some rows of a strip, counted from the first of them, in rectangles."""


@dataclass(frozen=True)
class Refiner:
    """A step past the linear filter that works on a run of rows and its surroundings."""

    #: (scene, device) → what to do, or None to leave the scene to the linear filter.
    learn: Callable[[Scene, str], Refinement | None]
    #: Refuses a device that it cannot use.
    check_device: Callable[[str], object]
    #: About how many pixels a run should hold.
    run_pixels: int


@dataclass(frozen=True)
class Decoder:
    #: (statistics of consecutive blocks of rows, n_components, map) → models for runs of blocks.
    fit: Callable[[Iterable[Statistics], Components | None, Map], Sequence[Part[Model]]]
    #: Whether one model serves the whole cube, however long.
    single_model: bool = False
    takes_components: bool = False
    #: The module whose `REFINER` follows the fit, imported on first use.
    refiner_module: str | None = None

    @property
    def refiner(self) -> Refiner | None:
        return importlib.import_module(self.refiner_module).REFINER if self.refiner_module else None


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
    "classic": Decoder(_fit_classic, single_model=True, takes_components=True),
    "adaptive": Decoder(_fit_gaussians, refiner_module="cppca.recovery.adaptive"),
}


def find_decoder(method: str) -> Decoder:
    if not isinstance(method, str) or method not in DECODERS:
        raise InputError(f"method is {method!r}; choose one of {', '.join(DECODERS)}.")
    return DECODERS[method]
