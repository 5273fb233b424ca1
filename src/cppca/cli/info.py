"""info: describe and check files."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import many, options, printing
from cppca.cli.options import FILE


@click.command()
@click.argument("sources", metavar="FILE...", type=FILE, nargs=-1, required=True)
@click.option(
    "--verify",
    is_flag=True,
    help="Check every byte of a stream; damage is an error that says what is lost.",
)
@options.stream
@options.reading
@options.jobs
@options.scheduler
@options.as_json
def info(sources: tuple[Path, ...], as_json: bool, **given: Any) -> None:
    """Describe a stream, a prior or a cube, or check many.

    \b
    Examples:
      cppca info scene.cppca
      cppca info archive/*.cppca --verify
    """
    running = many.take_running(given)
    if len(sources) == 1:
        facts = cppca.info(options.open_input(sources[0], given), jobs=running["jobs"], **given)
        return printing.show(facts, _lines(facts), as_json)
    from cppca.batches.inspections import Inspection
    from cppca.batches.running import run_all

    layout = options.take_reading(given)
    many.report(
        partial(run_all, "Checking", Inspection(given, layout)),
        sources,
        running,
        done="Verified" if given["verify"] else "Described",
        figures=dict,
        remarks=lambda facts: [] if given["verify"] else [_in_brief(facts)],
        as_json=as_json,
    )


def _text(name: str, value: Any) -> str:
    if isinstance(value, list):
        joint = {"shape": " × ", "wavelength_range_nm": " to "}.get(name, ", ")
        return joint.join(_text("", item) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name.endswith("snr"):
        return printing.decibels(value)
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _lines(facts: dict[str, Any]) -> dict[str, str]:
    if streams := facts.get("streams"):
        return {
            "Kind": f"{len(streams)} streams in one file; choose one with --stream N",
            **{f"Stream {number}": _in_brief(each) for number, each in enumerate(streams)},
        }
    return {
        name.replace("_", " ")
        .capitalize()
        .replace("Snr", "Measured SNR")
        .replace("snr", "SNR"): _text(name, value)
        for name, value in facts.items()
        if value not in (None, []) and not (name.endswith("snr") and value == math.inf)
    }


def _in_brief(facts: dict[str, Any]) -> str:
    if "streams" in facts:
        return f"{len(facts['streams'])} streams"
    names = ("kind", "shape", "dtype", "coding", "damage")
    return ", ".join(_text(name, facts[name]) for name in names if facts.get(name))
