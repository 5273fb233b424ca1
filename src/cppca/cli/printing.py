"""Figures as text or JSON, and progress bars."""

import codecs
import io
import json
import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import click

_IN_ASCII = {"×": "x", "−": "-", "α": "alpha", "±": "+/-", "≥": ">=", "≤": "<=", "σ": "sigma"}


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    letters = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(letter) or ascii(letter)[1:-1] for letter in letters), error.end


@contextmanager
def any_encoding() -> Iterator[None]:
    """Spell out what the output's encoding lacks, as when it is redirected on Windows."""
    codecs.register_error("cppca", _spell)
    streams = [item for item in (sys.stdout, sys.stderr) if isinstance(item, io.TextIOWrapper)]
    before = [stream.errors for stream in streams]
    for stream in streams:
        stream.reconfigure(errors="cppca")
    try:
        yield
    finally:
        for stream, errors in zip(streams, before, strict=True):
            with suppress(OSError):  # This flushes, and the reader may have gone.
                stream.reconfigure(errors=errors)


def warn(text: str) -> None:
    """A line on the standard error, in place of any progress bar there."""
    click.echo(("\r\x1b[K" if sys.stderr.isatty() else "") + text, err=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            warn(record.getMessage())


@contextmanager
def notices() -> Iterator[None]:
    """Show what the library logs, such as that it is compiling, on the standard error."""
    logger, handler = logging.getLogger("cppca"), _Notices()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def to_json(figures: Any) -> str:
    """JSON has no infinity or NaN, so they become null."""
    plain = json.loads(json.dumps(figures), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)


def show(figures: Any, lines: dict[str, Any], as_json: bool) -> None:
    """The figures as JSON, or a table of the lines that have something to say."""
    lines = {name: text for name, text in lines.items() if text}
    width = max(map(len, lines)) + 2
    table = "\n".join(f"{name:{width}}{text}" for name, text in lines.items())
    click.echo(to_json(figures) if as_json else table)


def decibels(value: float, exact: bool = False) -> str:
    """An SNR counts valid samples only, so it takes `exact` to say that every sample is equal."""
    if value == math.inf:
        return "exact" if exact else "no error in the valid samples"
    return f"{value:.2f} dB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(n_bytes: int, bits_per_sample: float, ratio: float) -> str:
    return f"{n_bytes:,} bytes, {bits_per_sample:.3f} bits per sample, ratio {ratio:.1f}:1"


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None] | None]:
    """At a terminal, a callback that draws a bar for any task that takes over half a second."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    bar: Any = None

    def draw(task: str, done: int, total: int) -> None:
        nonlocal bar
        if bar is None or bar.desc != task:
            shown.close()
            bar = tqdm(desc=task, total=total, delay=0.5, leave=False, bar_format=layout)
            shown.enter_context(bar)
        bar.update(done - bar.n)

    with ExitStack() as shown:
        yield draw
