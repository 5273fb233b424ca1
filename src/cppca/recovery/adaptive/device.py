"""Where the heavy steps run: any namespace of the array API standard, on one of its devices."""

import importlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import array_api_compat
import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError, MissingExtraError

#: An array on the device. `Array` is a NumPy array on the host.
Tensor: TypeAlias = Any


@dataclass(frozen=True)
class Device:
    xp: Any
    #: What the namespace calls this device, and the host.
    handle: Any = "cpu"
    host: Any = "cpu"

    def put(self, array: Array, dtype: type[np.generic] = np.float32) -> Tensor:
        return self.xp.asarray(np.array(array, dtype, order="C"), device=self.handle)

    def fetch(self, tensor: Tensor) -> Array:
        """A copy on the host, in double precision."""
        return np.from_dlpack(array_api_compat.to_device(tensor, self.host)).astype(np.float64)

    def single(self, tensor: Tensor) -> Tensor:
        return self.xp.astype(tensor, self.xp.float32)


def find_device(name: str) -> Device:
    """The CPU through NumPy, or the current GPU through CuPy or PyTorch."""
    if name == "cpu":
        return Device(importlib.import_module("array_api_compat.numpy"))
    if name != "cuda":
        raise InputError(f"device is {name!r}; choose 'cpu' or 'cuda'.")
    installed = []
    for library in ("cupy", "torch"):
        with suppress(ImportError):
            cuda = importlib.import_module(library).cuda
            installed.append(library)
            if cuda.is_available():
                xp = importlib.import_module(f"array_api_compat.{library}")
                return Device(xp, cuda.Device() if library == "cupy" else "cuda")
    if installed:
        raise InputError(
            f"device is 'cuda', but no GPU was found by {' or '.join(installed)}. "
            "Check the CUDA driver, or use device 'cpu'."
        )
    raise MissingExtraError(
        "device 'cuda' needs CuPy or PyTorch, and neither is installed. "
        "Install the build of one that matches your CUDA driver, or use device 'cpu'."
    )
