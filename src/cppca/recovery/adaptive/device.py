"""Where the heavy steps run: any namespace of the array API standard, on one of its devices."""

import importlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import array_api_compat
import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError, MissingExtraError
from cppca.recovery.algebra import whiten

#: An array on the device. `Array` is a NumPy array on the host.
Tensor: TypeAlias = Any

# The first CuPy whose arrays have `.mT`.
_OLDEST_CUPY = 14


@dataclass(frozen=True)
class Device:
    xp: Any
    #: What the namespace calls this device, and the host.
    handle: Any = "cpu"
    host: Any = "cpu"
    #: With TF32 on, a GPU keeps three digits of each single-precision factor, which is less than
    #: a good prediction misses by. It never does that to doubles.
    precision: type[np.floating[Any]] = np.float64

    def put(self, array: Array, dtype: type[np.generic] | None = None) -> Tensor:
        contiguous = np.array(array, dtype or self.precision, order="C")
        return self.xp.asarray(contiguous, device=self.handle)

    def view(self, tensor: Tensor) -> Array:
        """On the host, perhaps without a copy."""
        return np.from_dlpack(array_api_compat.to_device(tensor, self.host))

    def fetch(self, tensor: Tensor) -> Array:
        """A copy on the host, in double precision."""
        return self.view(tensor).astype(np.float64)

    def working(self, tensor: Tensor) -> Tensor:
        return self.xp.astype(tensor, getattr(self.xp, self.precision.__name__), copy=False)

    def double(self, tensor: Tensor) -> Tensor:
        return self.xp.astype(tensor, self.xp.float64, copy=False)

    def zeros(self, *shape: int) -> Tensor:
        dtype = getattr(self.xp, self.precision.__name__)
        return self.xp.zeros(shape, dtype=dtype, device=self.handle)

    def take(self, tensor: Tensor, indices: Array) -> Tensor:
        """Some of the vectors along the last axis, in the shape of `indices`."""
        vectors = self.xp.reshape(tensor, (-1, tensor.shape[-1]))
        taken = self.xp.take(vectors, self.put(indices.ravel(), np.int64), axis=0)
        return self.xp.reshape(taken, (*indices.shape, tensor.shape[-1]))

    def at_least(self, tensor: Tensor, floor: float) -> Tensor:
        """Much faster than the standard's `clip`."""
        return self.xp.maximum(tensor, self.zeros() + floor)

    def whiten(self, covariances: Tensor) -> Tensor:
        """The lower triangular W with W C Wᵀ = I, for each positive definite C."""
        if isinstance(covariances, np.ndarray):
            return whiten(covariances)
        return self.xp.linalg.inv(self.xp.linalg.cholesky(covariances))

    def log_det(self, triangles: Tensor) -> Tensor:
        """The log-determinants of triangular matrices, each as a 1 × 1 matrix."""
        logs = self.xp.log(self.xp.linalg.diagonal(triangles))
        return self.working(self.xp.sum(logs, axis=-1))[..., None, None]

    def odds(self, logs: Tensor) -> Tensor:
        """Their exponentials, clear of overflow and of subnormal numbers, which are slow."""
        return self.xp.exp(-self.at_least(-self.at_least(logs, -30.0), -30.0))

    def squares(self, tensor: Tensor) -> Tensor:
        """Summed over the last axis, which is kept. On short axes, `vecdot` is slower."""
        return (tensor * tensor) @ (self.zeros(tensor.shape[-1], 1) + 1)


def find_device(name: str) -> Device:
    """The CPU through NumPy, or the current GPU through CuPy or PyTorch."""
    if name == "cpu":
        return Device(importlib.import_module("array_api_compat.numpy"), precision=np.float32)
    if name != "cuda":
        raise InputError(f"device is {name!r}; choose 'cpu' or 'cuda'.")
    without_gpu, outdated = [], None
    for library in ("cupy", "torch"):
        with suppress(ImportError):
            module = importlib.import_module(library)
            if library == "cupy" and int(module.__version__.split(".")[0]) < _OLDEST_CUPY:
                outdated = module.__version__
            elif module.cuda.is_available():
                xp = importlib.import_module(f"array_api_compat.{library}")
                return Device(xp, module.cuda.Device() if library == "cupy" else "cuda")
            else:
                without_gpu.append(library)
    if without_gpu and not outdated:
        raise InputError(
            f"device is 'cuda', but no GPU was found by {' or '.join(without_gpu)}. "
            "Check the CUDA driver, or use device 'cpu'."
        )
    found = f"CuPy {outdated} is too old" if outdated else "neither is installed"
    raise MissingExtraError(
        f"device 'cuda' needs CuPy or PyTorch, and {found}. Install CuPy {_OLDEST_CUPY} or later, "
        "or PyTorch, in the build that matches your CUDA driver, or use device 'cpu'."
    )
