"""The errors that bad input causes. Each message names the cause and the remedy."""

import importlib
from types import ModuleType


class CPPCAError(Exception):
    """Base of every error that bad input causes."""


class InputError(CPPCAError, ValueError):
    """An argument or an array that makes no sense."""


class FileError(CPPCAError):
    """A file that cannot be found, understood or written."""


class NotACubeError(FileError, InputError):
    """A sound file or array of another kind, which a run over a folder leaves alone."""


class StreamError(CPPCAError):
    """A stream or a prior that is damaged, or is not one."""


class TargetError(CPPCAError):
    """A size or a quality that cannot be reached."""


class MissingExtraError(CPPCAError, ImportError):
    """A feature whose optional dependency is not installed."""


def describe(error: Exception) -> str:
    """Any failure as one message for a user."""
    if isinstance(error, CPPCAError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory; try fewer --jobs."
    if isinstance(error, OSError):
        return f"{error}. Check the disk and the paths."
    return f"cppca failed with {error!r}. Run the command on this file alone for the details."


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which is not installed. "
            f"In the cppca source folder, run: pip install '.[{extra}]'"
        ) from error
