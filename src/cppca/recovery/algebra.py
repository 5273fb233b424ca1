"""Linear algebra on stacks of small matrices, where NumPy's own routines are slow."""

import numpy as np

from cppca.arrays import Array

#: Relative to the total variance: it keeps a singular covariance solvable.
LEAST_VARIANCE = 1e-13
# Up to this many entries, NumPy's one call is quickest.
_SMALL = 1 << 11


def whiten(covariances: Array) -> Array:
    """The lower triangular W with W C Wᵀ = I, for each positive definite C."""
    return invert(np.linalg.cholesky(covariances))


def invert(lower: Array) -> Array:
    """Lower triangles, in place, by blockwise inversion: several times as fast as `inv`."""
    size = lower.shape[-1]
    if size == 1 or lower.size <= _SMALL:
        lower[:] = 1 / lower if size == 1 else np.linalg.inv(lower)
        return lower
    half = size // 2
    first, second = lower[..., :half, :half], lower[..., half:, half:]
    lower[..., half:, :half] = -(invert(second) @ (lower[..., half:, :half] @ invert(first)))
    return lower


def lifted(covariance: Array, floor: float) -> Array:
    """A covariance, lifted clear of the rounding errors that could make it indefinite."""
    result: Array = covariance + covariance.T
    result /= 2
    result[np.diag_indices(len(result))] += max(floor, LEAST_VARIANCE * np.trace(covariance))
    return result


def times(stack: Array, matrix: Array) -> Array:
    """`stack @ matrix` as one large product."""
    product: Array = stack.reshape(-1, stack.shape[-1]) @ matrix
    return product.reshape(*stack.shape[:-1], matrix.shape[1])
