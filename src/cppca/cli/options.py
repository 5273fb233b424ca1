"""Options that several commands share, and how any option is declared."""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import click

from cppca.addresses import locate_stream
from cppca.files import locate

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_READING = ("variable", "axes", "shape", "dtype", "interleave", "nodata", "bad_bands")
_RESEARCH = "subrate design prior seed n_partitions method n_components model device"


class Sectioned(click.Command):
    """Its --help has the options for research in a group of their own."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        given = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        records: Any = {each.name: each.get_help_record(ctx) for each in given}
        research = [records.pop(name) for name in _RESEARCH.split() if name in records]
        for title, section in {"Options": records.values(), "For research": research}.items():
            with formatter.section(title):
                formatter.write_dl(section)


class _Location(click.Path):
    """A path. An address is left to `find`, which may refuse it."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        super().__init__(path_type=Path, readable=False)
        self._find = find

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return self._find(value) if "://" in str(value) else super().convert(value, param, ctx)


FILE, STREAM = _Location(locate), _Location(locate_stream)


def option(usage: str, text: str, kind: Any = None, name: str = "", **settings: Any) -> Decorator:
    """An option, from its line in --help, such as "--jobs N". One of the `kind` bool is a flag."""
    flags = [word.rstrip(",") for word in usage.split() if word.startswith("-")]
    metavar = " ".join(usage.split()[len(flags) :]) or None
    settings |= {"is_flag": True} if kind is bool else {"type": kind}
    settings.setdefault("show_default", settings.get("default") is not None)
    return click.option(*flags, *filter(None, [name]), metavar=metavar, help=text, **settings)


def together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda done, add: add(done), reversed(decorators), command)


def parsed(convert: Callable[[str], Any], example: str) -> Callable[[str], Any]:
    """A kind of option that converts its text, or else shows an example."""

    def parse(text: str) -> Any:
        with suppress(ValueError):
            return convert(text)
        raise click.BadParameter(f"{text!r} is not understood; write it like {example}")

    return parse


def _number(text: str) -> float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def numbers(text: str) -> list[float]:
    return [float(item) for item in text.split(",")]


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.replace("x", ",").split(",")))


overwrite = option("--overwrite", "Replace outputs that exist.", bool)
as_json = option("--json", "Print the figures as JSON.", bool, "as_json")
jobs = option("--jobs N", "Threads to use.  [default: one a core, up to 8]", int)
scheduler = option("--scheduler ADDRESS", "Run on this Dask scheduler's workers.")
bands = option("--bands", "Bands in a pixel.", int, required=True)
stream = option("--stream N", "Which stream of a file that holds several, from 0.", int)
nodata = option("--nodata VALUE", "The no-data value, if not declared.", parsed(_number, "-9999"))
max_error = option(
    "--max-error E|P%|noise|FILE",
    "No sample is off by more than E, in stored units; by P% of its own magnitude; by the noise "
    "at its level; or by its band's number in FILE.",
)
detector = together(
    option("--dark FILE", "For raw counts: the detector's dark levels, (columns, bands).", FILE),
    option("--gain FILE", "Its gains, such that counts = gain × light + dark.", FILE),
)
seeding = together(
    option("--seed", "Seed of the random matrices.", int, default=0),
    option("--partitions J", "Number of matrices.  [default: by subrate]", int, "n_partitions"),
)
reading = together(
    option("--variable NAME", "Which array to read from a file that holds several."),
    option("--axes ORDER", "The order of its axes, such as bands,rows,cols."),
    option("--shape R,C,B", "Rows, columns and bands of raw data.", parsed(_shape, "512,614,224")),
    option("--dtype TYPE", "Its sample type, such as uint16 or '>i2'."),
    option("--interleave", "Its interleave.", click.Choice(["bsq", "bil", "bip"], False)),
    nodata,
    option("--bad-bands LIST", "Bands to flag as bad: numbers, or ranges such as 0:5,1340-1445nm."),
)
#: The last options of any command that writes a file, and of one that also reads a cube.
writing = together(overwrite, as_json)
cube_to_file = together(reading, jobs, writing)
_FILE_OR_WORD = {"max_error": "noise", "weights": "equal", "prior": "self"}


def design(usual: str, default: str | None = None) -> Decorator:
    text = (
        "The matrices: uniform, the paper's; smooth, which sees more of a spectrum; or sums, "
        f"which needs no multiplier.  [default: {usual}]"
    )
    return option("--design NAME", text, default=default, show_default=False)


def take_reading(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `reading` options, and return those that were given."""
    return {name: value for name in _READING if (value := options.pop(name, None)) is not None}


def open_input(source: Path, options: dict[str, Any], verify: bool = False) -> Any:
    """Open a cube or a stream, and remove the options that say how."""
    from cppca.inputs.open import open_input

    how = {name: options.pop(name) for name in ("salvage", "stream") if name in options}
    return open_input(source, verify=verify, **how, **take_reading(options))


def read_files(options: dict[str, Any]) -> list[Path]:
    """Turn options that name files into what the library takes. Returns those files."""
    from cppca.formats.spectra import read_numbers

    with suppress(ValueError):
        if options.get("max_error"):
            options["max_error"] = _number(options["max_error"])
    files = []
    for name in (*_FILE_OR_WORD, "model", "dark", "gain"):
        text, word = options.get(name), _FILE_OR_WORD.get(name)
        if not isinstance(text, str | Path) or text == word or str(text).endswith("%"):
            continue
        holds_numbers = name in ("max_error", "weights")
        if holds_numbers and not Path(text).exists():
            number = "a number, a percentage, " if name == "max_error" else ""
            raise click.BadParameter(
                f"{text} does not exist; give {number}'{word}' or a file of one number a band",
                param_hint=f"--{name.replace('_', '-')}",
            )
        options[name] = read_numbers(text) if holds_numbers else Path(text).absolute()
        files.append(Path(text))
    return files
