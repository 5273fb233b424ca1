"""The encoder of a lossless or bounded stream's tiles."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import Validity
from cppca.encoding.exact.tile import pack_samples
from cppca.encoding.scoring import TileCost, sum_errors, sum_signal
from cppca.modes import Mode
from cppca.screening.aside import SetAside
from cppca.sensing.strips import Strip
from cppca.stream.v2.error_map import pack_errors
from cppca.stream.v2.setup import ExactSetup


@dataclass(frozen=True, eq=False)
class ExactEncoder:
    """All that a worker needs."""

    setup: ExactSetup
    validity: Validity

    def code(
        self, rows: range, columns: range, data: Array | Strip, step: float
    ) -> tuple[bytes, TileCost]:
        """`data` is the tile's samples. The bounds take the place of a step."""
        assert not isinstance(data, Strip)
        validity, n_pixels = self.validity, len(rows) * len(columns)
        invalid = validity.invalid_mask(rows.start, data)
        payload, decoded = pack_samples(data, self.setup.predictor, validity.nodata, invalid)
        if self.setup.mode is Mode.LOSSLESS:
            return payload, TileCost(step, len(payload), n_pixels, 0.0)
        data = np.ascontiguousarray(data)
        errors, error_map = sum_errors(data, decoded, validity.bad_bands)
        payload = pack_errors(error_map, np.ones(data.shape[:2], bool)) + payload
        signal = sum_signal(data, invalid, SetAside())
        return payload, TileCost(step, len(payload), n_pixels, error_map.sum(), signal, errors)
