"""Many inputs to one command: which arguments are what, and the summary."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from cppca.cli import options, printing

into = options.option(
    "--into FOLDER",
    "Take every argument as an input, or a folder of them, and write the outputs here in a like "
    "tree. Run again, it skips those that are done.",
    options.FILE,
)
_Paths = Sequence[Path]
_Given = dict[str, Any]
_INTO_HINT = "For several inputs or a folder of them, add --into FOLDER."
_OTHERWISE = {
    "skipped": ("Skipped", ", already done and intact"),
    "ignored": ("Left alone", ", of other kinds"),
    "failed": ("Failed", ""),
}


def one_pair(paths: _Paths) -> tuple[Path, Path]:
    """The input and the output of a command without --into."""
    if len(paths) != 2:
        raise click.UsageError(f"Give one input and one output. {_INTO_HINT}")
    source, output = paths
    if output.is_dir() and output.suffix.lower() != ".zarr":
        raise click.UsageError(f"{output} is a folder; to write in it, put --into before it.")
    # A pattern such as *.img that matches two files looks just like an input and an output.
    if source.suffix.lower() == output.suffix.lower() and output.exists():
        raise looks_like_input(output)
    return source, output


def looks_like_input(output: Path) -> click.ClickException:
    return click.ClickException(
        f"{output} looks like a second input, so it is not replaced. {_INTO_HINT} "
        "If it is the output, use another name, or delete it first."
    )


class Wording(NamedTuple):
    """How a command's results are shown."""

    done: str
    #: One file's result for JSON, and what to say of it in text.
    figures: Callable[[Any], dict[str, Any]]
    remarks: Callable[[Any], list[str]]
    #: Lines that sum up all the results.
    totals: Callable[[list[Any]], dict[str, str]] = lambda _: {}


def convert(sources: _Paths, into: Path, suffix: str | None, given: _Given, words: Wording) -> None:
    """Turn each source into a file with this suffix, as the options that were `given` say."""
    from cppca.batches.conversions import Conversion
    from cppca.batches.products import find_products

    if not sources:
        raise click.UsageError("Give at least one input.")
    layout, overwrite = options.take_reading(given), given.pop("overwrite")
    running = {name: given.pop(name) for name in ("jobs", "scheduler", "as_json")}
    conversion = Conversion(into.absolute(), suffix, given, overwrite, layout)
    kinds = ["cube" if suffix == ".cppca" else "stream"]
    found = find_products([path.absolute() for path in sources], kinds, layout, into)
    report(partial(conversion.run, found[0]), sources, found, words, running)


def report(run: Any, arguments: _Paths, found: Any, wording: Wording, given: _Given) -> None:
    """Run over what `find_products` has `found`, name each failure as it happens, and sum up."""
    from cppca.batches.running import Resources

    (products, others), as_json = found, given["as_json"]
    outcomes = {other.source: other for other in others}
    # Files are shown as the arguments spell them, or the folders that hold them.
    spelled = {path.absolute(): path for path in arguments}

    def shown(path: Any) -> Any:
        above = [p for p in (path, *path.parents) if p in spelled] if isinstance(path, Path) else []
        return spelled[above[0]] / path.relative_to(above[0]) if above else path

    resources = partial(Resources, given["jobs"], given["scheduler"])
    with printing.progress_bars() as progress, closing(run(resources(progress))) as results:
        for outcome in results:
            outcomes[outcome.source] = outcome
            if outcome.error:
                printing.warn(f"Error in {shown(outcome.source)}: {outcome.error}")
    files = []
    for path in (*products, *(other.source for other in others)):
        outcome, source = outcomes[path], shown(path)
        facts = {"input": str(source), "status": outcome.status, "error": outcome.error}
        facts |= {"output": str(outcome.output)} if outcome.output else {}
        files.append(facts | (wording.figures(outcome.result) if outcome.result else {}))
        remarks = wording.remarks(outcome.result) if outcome.result else []
        for remark in () if as_json else remarks + ["left alone"] * (outcome.status == "ignored"):
            click.echo(f"{source}: {remark}")
    statuses = [outcome.status for outcome in outcomes.values()]
    counts = {status: statuses.count(status) for status in ("done", *_OTHERWISE)}
    lines = {wording.done: printing.count(counts["done"], "file")}
    for status, (title, why) in _OTHERWISE.items():
        lines[title] = printing.count(counts[status], "file") + why if counts[status] else ""
    if made := [outcome.result for outcome in outcomes.values() if outcome.result]:
        lines |= wording.totals(made)
    printing.show(counts | {"files": files}, lines, as_json)
    if counts["failed"]:
        raise click.exceptions.Exit(1)
