"""Options that several commands share."""

from collections.abc import Callable
from contextlib import suppress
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
max_error = click.option(
    "--max-error",
    metavar="E|noise|FILE",
    help="No sample is off by more than E, in stored units; by more than its band's noise; or by "
    "more than its band's number in FILE.",
)
stream = click.option(
    "--stream", type=int, metavar="N", help="Which stream of a file that holds several, from 0."
)
seeding = _together(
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
_FILE_OR_WORD = {"max_error": "noise", "weights": "equal", "prior": "self", "model": None}


def design(usual: str, default: str | None = None) -> Decorator:
    return click.option(
        "--design",
        default=default,
        metavar="NAME",
        help="The matrices: uniform, the paper's; smooth, which sees more of a spectrum; or sums, "
        f"which needs no multiplier.  [default: {usual}]",
    )


def prior(text: str) -> Decorator:
    return click.option("--prior", metavar="FILE", help=text)


def weights(text: str, metavar: str = "FILE") -> Decorator:
    return click.option("--weights", metavar=metavar, help=text)


def take_reading(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `reading` options, and return those that were given."""
    return {name: value for name in _READING if (value := options.pop(name)) is not None}


def open_input(path: Path, options: dict[str, Any]) -> Any:
    """The input as the `reading` options describe it. Without any, its path says enough."""
    given = take_reading(options)
    return cppca.read(path, **given) if given else path


def read_files(options: dict[str, Any]) -> list[Path]:
    """Turn options that name files into what the library takes. Returns those files."""
    files = []
    for name, word in _FILE_OR_WORD.items():
        if (text := options.get(name)) in (None, word):
            continue
        if name == "max_error":
            with suppress(ValueError):
                options[name] = _number(text)
                continue
        if name in ("max_error", "weights"):
            from cppca.formats.spectra import read_numbers

            if not Path(text).exists():
                number = "a number, " if name == "max_error" else ""
                raise click.BadParameter(
                    f"{text} does not exist; give {number}'{word}' or a file of one number a band",
                    param_hint=f"--{name.replace('_', '-')}",
                )
            options[name] = read_numbers(text)
        else:
            options[name] = Path(text).absolute()
        files.append(Path(text))
    return files
