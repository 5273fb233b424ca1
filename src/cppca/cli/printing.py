"""Figures as text or JSON, for one file or for many; and progress bars."""

import codecs
import io
import json
import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeAlias

import click

_LOGGER = logging.getLogger("cppca")
_IN_ASCII = {"×": "x", "−": "-", "α": "alpha", "±": "+/-", "≥": ">=", "≤": "<=", "σ": "sigma"}
_OTHERWISE = {
    "skipped": ("Skipped", ", already done and intact"),
    "ignored": ("Left alone", ", of other kinds"),
    "failed": ("Failed", ""),
}
# Of a file's lines, those that are shown when it is one of many.
_REMARKS = ("", "Junk bands", "Salvaged", "Lost", "Left out")
#: Turns a result into its figures for JSON, and its lines of text by their titles.
Tell: TypeAlias = Callable[[Any], tuple[dict[str, Any], dict[str, Any]]]


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    letters = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(letter) or ascii(letter)[1:-1] for letter in letters), error.end


@contextmanager
def any_encoding() -> Iterator[None]:
    """Spell out what the output's encoding lacks, as when it is redirected on Windows."""
    codecs.register_error("cppca", _spell)
    before = {s: s.errors for s in (sys.stdout, sys.stderr) if isinstance(s, io.TextIOWrapper)}
    for stream in before:
        stream.reconfigure(errors="cppca")
    try:
        yield
    finally:
        for stream, errors in before.items():
            with suppress(OSError):  # This flushes, and the reader may have gone.
                stream.reconfigure(errors=errors)


@contextmanager
def notices() -> Iterator[None]:
    """Show what is logged, such as that cppca is compiling, in place of any progress bar."""
    handler, level = logging.StreamHandler(), _LOGGER.level
    handler.setFormatter(logging.Formatter("\r\x1b[K" * sys.stderr.isatty() + "%(message)s"))
    _LOGGER.addHandler(handler)
    _LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)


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
    """At a terminal, a callback that draws a bar once the work has taken half a second."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(delay=0.5, leave=False, miniters=1, bar_format=layout) as bar:

        def draw(task: str, done: int, total: int) -> None:
            bar.desc, bar.total = task, total
            bar.update(done - bar.n)

        yield draw


def report(run: Any, products: Any, given: Any, done: str, tell: Tell, totals: Any = None) -> None:
    """Run over some `Products`, name each failure as it happens, and sum up with any `totals`."""
    from cppca.batches.running import Outcome, Resources

    as_json, workers = given["as_json"], (given["jobs"], given["scheduler"])
    outcomes: Any = dict.fromkeys(products.sources)
    outcomes |= {path: Outcome(path, "ignored", error=why) for path, why in products.others.items()}
    with progress_bars() as progress, closing(run(Resources(*workers, progress))) as results:
        for outcome in results:
            outcomes[outcome.source] = outcome
            if outcome.error:
                _LOGGER.error("Error in %s: %s", products.spelled[outcome.source], outcome.error)
    files = []
    for path, status, output, result, error, _ in outcomes.values():
        facts = {"input": str(products.spelled[path]), "status": status, "error": error}
        facts |= {"output": str(output)} if output else {}
        figures, lines = tell(result) if result else ({}, {})
        lines |= {"": "left alone"} if status == "ignored" else {}
        files.append(facts | figures)
        for name in () if as_json else filter(lines.get, _REMARKS):
            click.echo(": ".join(filter(None, [facts["input"], name, lines[name]])))
    counts = {name: sum(file["status"] == name for file in files) for name in ("done", *_OTHERWISE)}
    lines = {done: count(counts["done"], "file")}
    for status, (title, why) in _OTHERWISE.items():
        lines[title] = count(counts[status], "file") + why if counts[status] else ""
    made = [outcome.result for outcome in outcomes.values() if outcome.result]
    show(counts | {"files": files}, lines | (totals(made) if totals and made else {}), as_json)
    if counts["failed"]:
        raise click.exceptions.Exit(1)
