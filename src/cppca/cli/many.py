"""Many inputs to one command: which arguments are what, and the summary."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cppca.cli import printing
from cppca.cli.options import FILE

if TYPE_CHECKING:
    from cppca.batches.running import Outcome

into = click.option(
    "--into",
    type=FILE,
    metavar="FOLDER",
    help="Take every argument as an input, and write the outputs here. "
    "Run again, it skips those that are done.",
)
INTO_HINT = "For several inputs, add --into FOLDER."


def one_pair(paths: Sequence[Path]) -> tuple[Path, Path]:
    """The input and the output of a command without --into."""
    if len(paths) != 2:
        raise click.UsageError(f"Give one input and one output. {INTO_HINT}")
    source, output = paths
    # A pattern such as *.img that matches two files looks just like an input and an output.
    if source.suffix.lower() == output.suffix.lower() and output.exists():
        raise looks_like_input(output)
    return source, output


def looks_like_input(output: Path) -> click.ClickException:
    return click.ClickException(
        f"{output} looks like a second input, so it is not replaced. {INTO_HINT} "
        "If it is the output, use another name, or delete it first."
    )


def take_running(options: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the options that say where the work is done."""
    return {name: options.pop(name) for name in ("jobs", "scheduler")}


def report(
    run: Callable[..., Iterator["Outcome"]],
    sources: Sequence[Path],
    running: dict[str, Any],
    *,
    done: str,
    figures: Callable[[Any], dict[str, Any]],
    remarks: Callable[[Any], list[str]],
    totals: Callable[[list[Any]], dict[str, str]] = lambda _: {},
    as_json: bool,
) -> None:
    """Run over `sources`, name each failure as it happens, and sum up.

    `figures` and `remarks` describe one file's result, for JSON and for text; `totals` sums up all.
    """
    if not sources:
        raise click.UsageError("Give at least one input.")
    named = {source.absolute(): source for source in sources}
    absolute, outcomes = [source.absolute() for source in sources], {}
    with (
        printing.progress_bars() as progress,
        closing(run(absolute, progress=progress, **running)) as results,  # type: ignore[type-var]
    ):
        for outcome in results:
            outcomes[outcome.source] = outcome
            if outcome.error:
                printing.warn(f"Error in {named[outcome.source]}: {outcome.error}")
    counts = Counter(outcome.status for outcome in outcomes.values())
    files = []
    for path, source in named.items():
        outcome = outcomes[path]
        facts = {"input": str(source), "status": outcome.status, "error": outcome.error}
        if outcome.output:
            facts["output"] = os.fspath(outcome.output)
        files.append(facts | (figures(outcome.result) if outcome.result else {}))
        for remark in remarks(outcome.result) if outcome.result and not as_json else ():
            click.echo(f"{source}: {remark}")
    lines = {done: printing.count(counts["done"], "file")}
    if counts["skipped"]:
        lines["Skipped"] = f"{printing.count(counts['skipped'], 'file')}, already done and intact"
    if counts["failed"]:
        lines["Failed"] = printing.count(counts["failed"], "file")
    if made := [outcome.result for outcome in outcomes.values() if outcome.result]:
        lines |= totals(made)
    numbers = {status: counts[status] for status in ("done", "skipped", "failed")}
    printing.show(numbers | {"files": files}, lines, as_json)
    if counts["failed"]:
        raise click.exceptions.Exit(1)
