"""Outputs that appear whole or not at all, or grow as a recording; never in place of an input."""

import io
import os
import secrets
import shutil
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TypeAlias

from cppca.addresses import Address, locate_stream
from cppca.errors import CPPCAError, FileError, InputError

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Iterable[PathLike]

# A lock is held for a few renames, so one that lasts this long was left by a killed writer.
_LOCK_SECONDS = 5.0
_EXISTS = "already exists; give --overwrite (overwrite=True in Python), or use another name."


def locate(path: PathLike) -> Path:
    if isinstance(found := locate_stream(path), Address):
        raise InputError(f"Only a stream can be at an address; give a path in place of {path}.")
    return found


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Report a failure to read `path` as a FileError."""
    try:
        yield
    except (CPPCAError, MemoryError):
        raise
    except Exception as error:  # Libraries raise every kind of error on a damaged file.
        raise FileError(
            f"Cannot read {path}: {_cause(error)}. "
            "Check that the file is there, is complete, and is of the format its name says."
        ) from error


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Report the system's refusal to write `path` as a FileError."""
    try:
        yield
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {_cause(error)}. "
            "Check that the folder is writable and that the disk has room."
        ) from error


def check_output(
    path: PathLike, *, overwrite: bool = False, protect: Paths = (), folder: bool = False
) -> None:
    """Refuse an output that cannot be made, or that would replace what it must not.

    `protect` lists the inputs. `folder` says that the output is a folder, not a file.
    """
    with writing(path):
        if isinstance(address := locate_stream(path), Address):
            if not overwrite and address.call("exists"):
                raise FileError(f"{path} {_EXISTS}")
            return
        target = _real(path)
        found = _status(target)
        for source in map(_real, protect):
            nested = source in target.parents or (folder and target in source.parents)
            if nested or (found and (other := _status(source)) and os.path.samestat(found, other)):
                raise FileError(f"Writing {path} would harm the input {source}; use another name.")
        if not target.parent.is_dir():
            raise FileError(f"The folder {target.parent} does not exist; create it first.")
        if not os.access(target.parent, os.W_OK):
            raise FileError(f"The folder {target.parent} is read-only; write somewhere else.")
        if not found:
            return
        if not (stat.S_ISDIR if folder else stat.S_ISREG)(found.st_mode):
            kind = "a folder" if folder else "an ordinary file"
            raise FileError(f"{path} exists and is not {kind}; use another name.")
        if not overwrite:
            raise FileError(f"{path} {_EXISTS}")


@contextmanager
def atomic_output(
    path: PathLike | IO[bytes], *, overwrite: bool = False, protect: Paths = ()
) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success, or is sent to an address or a file."""
    if not isinstance(path, str | os.PathLike):
        try:
            path.write(b"")
        except (AttributeError, OSError, TypeError, ValueError):
            raise InputError("Give a path, or a file that is open with mode 'wb'.") from None
        with writing("the file"), TemporaryDirectory() as folder:
            yield (temporary := Path(folder, "output"))
            with temporary.open("rb") as file:
                while data := file.read(io.DEFAULT_BUFFER_SIZE):
                    write_all(path, data)
    elif isinstance(address := locate_stream(path), Address):
        check_output(address, overwrite=overwrite)
        with writing(address), TemporaryDirectory() as folder:
            yield (temporary := Path(folder, "output"))
            address.call("put_file", str(temporary))
    else:
        with atomic_outputs([path], overwrite=overwrite, protect=protect) as (temporary,):
            yield temporary


@contextmanager
def atomic_outputs(
    paths: Sequence[PathLike], *, overwrite: bool = False, protect: Paths = (), folder: bool = False
) -> Iterator[list[Path]]:
    """Like `atomic_output`, for files that belong together.

    The last path is the one that readers open first, such as a header: its old version is
    the first to go and its new version the last to arrive.
    """
    check = partial(check_output, overwrite=overwrite, protect=tuple(protect), folder=folder)
    for path in paths:
        check(path)
    targets = [_real(path) for path in paths]
    scratch = scratch_for(targets[-1])
    temporaries = [scratch / f"{index}{Path(path).suffix}" for index, path in enumerate(paths)]
    try:
        with writing(paths[0]):
            scratch.mkdir()
            yield temporaries
            with _locked(targets[-1]):
                for path in paths:
                    check(path)  # Another writer may have finished first.
                _publish(list(zip(temporaries, targets, strict=True)), scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def growing_output(
    path: PathLike, *, overwrite: bool = False, protect: Paths = ()
) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that adds bytes to a file, which is kept whatever happens next.

    The file appears, or replaces an old one, with its first bytes.
    """
    inputs, file = tuple(protect), None
    check_output(path, overwrite=overwrite, protect=inputs)

    def append(data: bytes) -> None:
        nonlocal file
        with writing(path):
            if file is None and isinstance(address := locate_stream(path), Address):
                file = stack.enter_context(address.call("open", mode="wb"))
            if file is not None:
                return write_all(file, data)
            with atomic_output(path, overwrite=overwrite, protect=inputs) as temporary:
                temporary.write_bytes(data)
            file = stack.enter_context(_real(path).open("ab", buffering=0))

    with ExitStack() as stack:
        yield append


def write_all(file: IO[bytes], data: bytes) -> None:
    while data:  # A raw file, or a write that a signal interrupts, may take only a part.
        data = data[file.write(data) or len(data) :]


def scratch_for(output: Path) -> Path:
    """A new name for a folder in which to make an output."""
    return output.with_name(f"{lock_of(output).stem}-{secrets.token_hex(6)}.partial")


def lock_of(output: Path) -> Path:
    return output.with_name(f".cppca-{zlib.crc32(os.fsencode(output.name)):08x}.lock")


def clear_leftovers(outputs: Iterable[Path]) -> None:
    """Remove what killed writers left of outputs that have since been made."""
    locks = {lock_of(_real(output)) for output in outputs if isinstance(output, Path)}
    for folder in {lock.parent for lock in locks}:
        for left in folder.glob(".cppca-*"):
            if left.with_name(left.name[: len(".cppca-01234567")] + ".lock") in locks:
                shutil.rmtree(left, ignore_errors=True)


def _publish(moves: list[tuple[Path, Path]], scratch: Path) -> None:
    """Rename new files into place; if that is interrupted, put the old ones back."""
    if len(moves) > 1 or moves[0][0].is_dir():  # One rename cannot replace these.
        retired = [(old, scratch / f"old-{new.name}") for new, old in moves[::-1] if old.exists()]
        moves = retired + moves
    with ExitStack() as undo:
        for source, target in moves:
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Take turns with other writers of `path`. Making a folder is atomic on every file system."""
    lock, deadline = lock_of(path), time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(FileExistsError):
            lock.mkdir()
            break
        time.sleep(0.01)
    try:
        yield
    finally:
        shutil.rmtree(lock, ignore_errors=True)


def _status(path: Path) -> os.stat_result | None:
    """One look at a file, since another writer may move it between two."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.stat()
    return None


def _real(path: PathLike) -> Path:
    return Path(os.path.realpath(locate(path)))


def _cause(error: BaseException) -> str:
    error = error.__cause__ or error  # rasterio's own message only points to its cause.
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split()).rstrip(".")
