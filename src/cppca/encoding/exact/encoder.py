"""Rows to the payload of a tile in which every sample is within its band's bound."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from cppca.arrays import Array
from cppca.cube.validity import Validity
from cppca.encoding.exact.design import design_predictor
from cppca.encoding.exact.noise import noise_bounds
from cppca.encoding.lossy.tile import StripCost
from cppca.encoding.scoring import SignalSums, find_misses
from cppca.errors import InputError
from cppca.screening.aside import SetAside
from cppca.sensing.layout import Layout
from cppca.sensing.strips import Strip
from cppca.stream.v2.error_map import pack_errors
from cppca.stream.v2.exact.tile import pack_samples
from cppca.stream.v2.setup import ExactSetup

MaxError: TypeAlias = npt.ArrayLike | Literal["noise"]


@dataclass(frozen=True, eq=False)
class ExactEncoder:
    setup: ExactSetup
    validity: Validity

    @classmethod
    def design(
        cls,
        layout: Layout,
        companions: str,
        validity: Validity,
        bounds: Array | None,
        sample: Sequence[tuple[Array, Array | None]],
        n_pixels: int,
        tile_pixels: int,
    ) -> "ExactEncoder":
        """From some blocks and their marks. Without `bounds`, each band's is its noise."""
        blocks, marks = zip(*sample, strict=True)
        if bounds is None:
            bounds = noise_bounds(blocks, validity.nodata, marks)
        predictor = design_predictor(blocks, bounds, validity.nodata, n_pixels, tile_pixels, marks)
        return cls(ExactSetup(layout, companions, predictor), validity)

    def code(
        self, rows: range, columns: range, data: Array | Strip, step: float
    ) -> tuple[bytes, StripCost]:
        assert not isinstance(data, Strip)
        validity, n_pixels = self.validity, len(rows) * len(columns)
        marked = validity.invalid_mask(rows.start, data)
        payload, decoded = pack_samples(data, self.setup.predictor, validity.nodata, marked)
        if not self.setup.bounds.any():
            return payload, StripCost(step, len(payload), n_pixels, 0.0)
        data = np.ascontiguousarray(data)
        misses, errors = find_misses(data, decoded, validity)
        payload = pack_errors(errors, np.ones(data.shape[:2], bool)) + payload
        survey = SignalSums.of(data, marked, SetAside())
        return payload, StripCost(step, len(payload), n_pixels, errors.sum(), survey, misses)


def check_bounds(max_error: Any, n_bands: int, **others: object) -> Array | None:
    """Each band's bound, or None for "noise". `others` are targets, which must not be given."""
    for name in (name for name, value in others.items() if value is not None):
        raise InputError(
            f"max_error and {name} were given together, and a bound cannot be kept under another "
            "target; choose one of them."
        )
    if isinstance(max_error, str) and max_error == "noise":
        return None
    try:
        bounds = np.asarray(max_error)
    except ValueError:
        bounds = np.asarray(None)
    if bounds.dtype.kind not in "iuf" or not ((bounds >= 0) & np.isfinite(bounds)).all():
        raise InputError(
            f"max_error is {max_error!r:.60}; give a number that is not negative, one such for "
            "each band, or 'noise'."
        )
    if bounds.shape not in ((), (n_bands,)):
        raise InputError(
            f"max_error has {bounds.size} numbers for {n_bands} bands; give one, or one per band."
        )
    return np.full(n_bands, bounds, np.float64)
