"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

import cppca

FILE = click.Path(path_type=Path, readable=False)
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda done, add: add(done), reversed(decorators), command)


def parsed(convert: Callable[[str], Any], example: str) -> Callable[..., Any]:
    """A callback that converts an option's text, or shows an example."""

    def callback(_context: click.Context, _option: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else convert(text)
        except ValueError:
            raise click.BadParameter(
                f"{text!r} is not understood; write it like {example}"
            ) from None

    return callback


def span(text: str) -> slice:
    start, stop = (int(end) if end.strip() else None for end in text.split(":"))
    return slice(start, stop)


def _number(text: str) -> float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)


overwrite = click.option("--overwrite", is_flag=True, help="Replace outputs that exist.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
jobs = click.option(
    "--jobs", type=int, metavar="N", help="Threads to use.  [default: one a core, up to 8]"
)
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers."
)
nodata = click.option(
    "--nodata",
    metavar="VALUE",
    callback=parsed(_number, "-9999"),
    help="The no-data value, if the input does not declare it.",
)
seeding = _together(
    click.option(
        "--prior",
        metavar="FILE",
        help="A prior from `cppca learn` to follow; for encode, 'self' learns from the cube.",
    ),
    click.option(
        "--seed", type=int, default=0, show_default=True, help="Seed of the random matrices."
    ),
    click.option(
        "--partitions",
        "n_partitions",
        type=int,
        metavar="J",
        help="Number of different matrices.  [default: by subrate]",
    ),
)
reading = _together(
    click.option(
        "--variable", metavar="NAME", help="Which array to read from a file that holds several."
    ),
    click.option("--axes", metavar="ORDER", help="The order of its axes, such as bands,rows,cols."),
    click.option(
        "--shape",
        metavar="R,C,B",
        callback=parsed(
            lambda text: tuple(map(int, text.replace("x", ",").split(","))), "512,614,224"
        ),
        help="Rows, columns and bands of a file with no header.",
    ),
    click.option("--dtype", metavar="TYPE", help="Its sample type, such as uint16 or '>i2'."),
    click.option(
        "--interleave",
        type=click.Choice(["bsq", "bil", "bip"], case_sensitive=False),
        help="Its interleave.",
    ),
    nodata,
)
_READING = ("variable", "axes", "shape", "dtype", "interleave", "nodata")


def take_reading(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `reading` options, and return those that were given."""
    return {name: value for name in _READING if (value := options.pop(name)) is not None}


def open_input(path: Path, options: dict[str, Any]) -> Any:
    """The input as the `reading` options describe it. Without any, its path says enough."""
    given = take_reading(options)
    return cppca.read(path, **given) if given else path


def files_named(options: dict[str, Any]) -> list[Path]:
    """The files that options name, which no output may replace."""
    return [Path(options["prior"])] if options.get("prior") not in (None, "self") else []
