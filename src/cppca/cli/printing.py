"""Figures as text or JSON, and progress bars."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

# Beyond the precision of a double.
_EXACT = 313


def to_json(figures: Any) -> str:
    """JSON has no infinity or NaN, so they become null; an infinite SNR means exact."""
    plain = json.loads(json.dumps(figures), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)


def show(figures: Any, lines: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(to_json(figures))
        return
    width = max(map(len, lines)) + 2
    click.echo("\n".join(f"{name:{width}}{text}" for name, text in lines.items()))


def decibels(value: float) -> str:
    return "exact" if value >= _EXACT else f"{value:.2f} dB"


def size(n_bytes: int, bits_per_sample: float, ratio: float) -> str:
    return f"{n_bytes:,} bytes, {bits_per_sample:.3f} bits per sample, ratio {ratio:.1f}:1"


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None] | None]:
    """At a terminal, a callback that draws a bar for any task that takes over half a second."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    bars: dict[str, Any] = {}
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"

    def draw(task: str, done: int, total: int) -> None:
        if task not in bars:
            close()
            bars[task] = tqdm(desc=task, total=total, delay=0.5, leave=False, bar_format=layout)
        bars[task].update(done - bars[task].n)

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    try:
        yield draw
    finally:
        close()
