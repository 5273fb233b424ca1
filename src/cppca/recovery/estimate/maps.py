"""Each pixel's estimated error."""

from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.recovery.algebra import shares
from cppca.recovery.estimate.cross_validation import ErrorEstimate, amplification
from cppca.recovery.estimate.leave_one_out import ErrorProbes
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.partitions import UNSENSED, multiply
from cppca.sensing.strips import Projection, Strip


class ErrorMapper(NamedTuple):
    """For one projection: each partition's probes, by a model that was fitted without it."""

    #: (partitions, K, probes) and (partitions, probes): values to a vector as long as the error.
    matrices: Array
    offsets: Array
    #: (partitions,): the squared error where nothing was measured.
    unprobed: Array
    #: (partitions, K): squared error in the spectrum per unit of squared error in a value.
    factors: Array

    @classmethod
    def of(cls, estimate: ErrorEstimate, model: Gaussian, projection: Projection) -> "ErrorMapper":
        estimate.check()
        n_partitions, _, n_measurements = projection.matrices.shape
        n_probes = n_measurements if estimate.folds else 0
        made = cls(
            np.zeros((n_partitions, n_measurements, n_probes)),
            np.zeros((n_partitions, n_probes)),
            np.zeros(n_partitions),
            amplification(model, projection, estimate.importance),
        )
        for share in shares(projection.matrices):
            for fold, held_out in enumerate(estimate.folds):
                members = projection.numbers[share] % len(estimate.folds) == fold
                if (chosen := share.start + np.flatnonzero(members)).size:
                    part = projection.select(chosen)
                    probes = ErrorProbes.of(held_out, part, estimate.importance)
                    matrices = made.matrices[chosen] = probes.matrices * estimate.calibration**0.5
                    centres = part.values_of(held_out.mean)
                    made.offsets[chosen] = -(centres[:, None] @ matrices)[:, 0]
                    made.unprobed[chosen] = probes.unprobed * estimate.calibration
        return made

    def squares(self, strip: Strip) -> Array:
        """The estimated squared error of each pixel, summed over bands."""
        assignment, fixed = strip.assignment.ravel(), self.unprobed
        if strip.distortion is not None:
            fixed = fixed + np.einsum(
                "jkp,jkp,k->j", self.matrices, self.matrices, strip.distortion
            )
            if strip.coding_errors is None:
                fixed += self.factors @ strip.distortion
        errors = fixed[assignment]
        if self.offsets.size:
            leading = self.matrices[:, : strip.values.shape[2]]
            residuals = multiply(strip.vectors, assignment, leading, self.offsets)
            errors += np.vecdot(residuals, residuals)
        if strip.coding_errors is not None:
            errors += strip.coding_errors.ravel()
        return np.where(assignment == UNSENSED, np.nan, errors)
