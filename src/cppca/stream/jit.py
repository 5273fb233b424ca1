"""The one way that inner loops are compiled: by Numba, cached, without the interpreter lock.

There is no fast-math, so each floating-point operation is rounded as IEEE 754 says, in the
order written, on every processor.
"""

import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys
from numba.extending import is_jitted

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels are never passed as C callbacks, and that wrapper takes time to compile.
_LEAN: dict[str, Any] = {"no_cfunc_wrapper": True}
_digests: dict[str, int] = {}


def kernel(function: Function) -> Function:
    """Compile on first use. Nothing checks an index, and division by zero does not raise."""
    # Numba renews a cached kernel when its own file changes, but not when a kernel or a number
    # that it imports does. The cache is filed under the qualified name, so that holds a digest.
    function.__qualname__ += f"_{_digest(function):08x}"
    compiled: Any = numba.njit(nogil=True, error_model="numpy", **_LEAN)(function)
    # Numba tries the install folder, then the user's cache. With neither, each run compiles.
    with suppress(RuntimeError):
        compiled._cache = _Cache(function)  # type: ignore[no-untyped-call]
    return cast(Function, compiled)


def loop(function: Function) -> Function:
    """A kernel that makes no array of its own, and so is quicker to compile and to call."""
    compiled: Any = kernel(function)
    compiled.targetoptions["_nrt"] = False
    return cast(Function, compiled)


def _digest(function: Callable[..., Any]) -> int:
    """A checksum of the numbers that a function can see, and of the kernels that it imports."""
    module = function.__module__
    kernels = filter(is_jitted, function.__globals__.values())
    others = sorted({other.__module__ for other in kernels} & _digests.keys() - {module})
    numbers: list[Any] = [
        value for value in function.__globals__.values() if isinstance(value, Real)
    ]
    imported = zlib.crc32(repr(numbers + [_digests[other] for other in others]).encode())
    if module not in _digests:
        source = b""
        with suppress(OSError):
            source = Path(function.__code__.co_filename).read_bytes()
        _digests[module] = zlib.crc32(source, imported)
    return imported


class _Cache(FunctionCache):
    """Loads a kernel without first importing the whole compiler, which takes half a second."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return super().load_overload(sig, _Unrefreshed(target_context))  # type: ignore[no-untyped-call]


class _Unrefreshed:
    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return (lambda: None) if name == "refresh" else getattr(self._context, name)


class _Notice(event.Listener):
    """Explains the pause, once."""

    given = False

    def on_start(self, happening: Any) -> None:
        if not self.given and happening.data["dispatcher"].__module__ in _digests:
            self.given = True
            logging.getLogger("cppca").warning(
                "cppca is compiling its coder, which takes a few seconds. Later runs skip this."
            )

    def on_end(self, happening: Any) -> None:
        pass


event.register("numba:compile", _Notice())  # type: ignore[no-untyped-call]
