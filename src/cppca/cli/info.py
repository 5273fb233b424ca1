"""info: describe and check files."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

from cppca.cli import many, options, printing
from cppca.cli.options import FILE, option


@click.command()
@click.argument("sources", metavar="FILE...", type=FILE, nargs=-1, required=True)
@option("--verify", "Check every byte of a stream. Damage is an error that names the loss.", bool)
@options.stream
@options.reading
@options.jobs
@options.scheduler
@options.as_json
def info(sources: tuple[Path, ...], scheduler: str | None, as_json: bool, **given: Any) -> None:
    """Describe a stream, a prior or a cube, or check many.

    \b
    Examples:
      cppca info scene.cppca
      cppca info archive/*.cppca --verify
    """
    from cppca.batches.running import Resources, describe_file, run_all

    layout, jobs = options.take_reading(given), given.pop("jobs")
    describe = partial(describe_file, given, layout)
    if len(sources) == 1:
        facts = describe(sources[0], Resources(jobs)).result
        return printing.show(facts, _lines(facts), as_json)
    wording = many.Wording("Described", dict, lambda facts: [_in_brief(facts)])
    if given["verify"]:
        wording = many.Wording("Verified", dict, lambda _: [])
    many.report(partial(run_all, "Checking", describe), sources, wording, jobs, scheduler, as_json)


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
    if facts.get("input_coding"):
        facts = facts | {"input_coding": f"{facts['input_coding']}; errors below add to that loss"}
    lines = {}
    for name, value in facts.items():
        if value not in (None, []) and not (name.endswith("snr") and value == math.inf):
            title = "measured snr" if name == "snr" else name.replace("_", " ")
            lines[title.capitalize().replace("snr", "SNR")] = _text(name, value)
    return lines


def _in_brief(facts: dict[str, Any]) -> str:
    if "streams" in facts:
        return f"{len(facts['streams'])} streams"
    names = ("kind", "shape", "dtype", "coding", "damage")
    return ", ".join(_text(name, facts[name]) for name in names if facts.get(name))
