"""info, quicklook and compare: commands that look at files and change none."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import options, printing
from cppca.cli.options import FILE, STREAM, option
from cppca.files import atomic_output


@click.command()
@click.argument("sources", metavar="FILE|FOLDER...", type=STREAM, nargs=-1, required=True)
@option("--verify", "Check every byte of a stream. Damage is an error that names the loss.", bool)
@options.stream
@options.reading
@options.jobs
@options.scheduler
@options.as_json
def info(sources: tuple[Path, ...], verify: bool, stream: int | None, **given: Any) -> None:
    """Describe a stream, a prior or a cube, or all that a folder holds.

    \b
    Examples:
      cppca info scene.cppca
      cppca info archive --verify
    """
    from cppca.batches.products import Products
    from cppca.batches.running import Resources, run_all

    layout, kinds = options.take_reading(given), ["stream", "prior"] + ["cube"] * (not verify)
    describe = partial(_describe, layout, verify, stream)
    products = Products(sources, kinds, layout) if sources[1:] or sources[0].is_dir() else None
    if not products or (not sources[1:] and sources[0].absolute() in products.sources):
        facts = describe(sources[0], Resources(given["jobs"])).result
        return printing.show(facts, _lines(facts), given["as_json"])
    run = partial(run_all, "Checking", describe, products.sources)
    done = "Verified" if verify else "Described"
    printing.report(run, products, given, done, lambda f: (f, {} if verify else {"": _in_brief(f)}))


def _describe(layout: Any, verify: bool, stream: Any, source: Any, resources: Any, *_: Any) -> Any:
    """An action for `run_all`. `layout` holds the options of `read`."""
    from cppca.batches.running import Outcome

    opened = cppca.read(source, **layout) if layout else source
    facts = cppca.info(opened, verify=verify, stream=stream, jobs=resources.jobs)
    return Outcome(source, "done", result=facts)


@click.command()
@click.argument("source", type=STREAM)
@click.argument("output", type=FILE)
@option("--salvage", "Show what is intact of a damaged stream.", bool)
@options.stream
@options.reading
@options.writing
def quicklook(source: Path, output: Path, overwrite: bool, as_json: bool, **given: Any) -> None:
    """Draw a cube or a stream in colour, as a PNG in which no-data is transparent.

    \b
    Example:
      cppca quicklook scene.cppca scene.png
    """
    from cppca.cube.picture import to_png

    if output.suffix.lower() != ".png":
        raise click.ClickException(f"A quicklook is a PNG; name it {output.stem}.png.")
    opened = options.open_input(source, given)
    with atomic_output(output, overwrite=overwrite, protect=opened.content.files) as temporary:
        temporary.write_bytes(to_png(picture := cppca.quicklook(opened)))
    lines = {"Wrote": f"{output} ({picture.shape[0]} × {picture.shape[1]})"}
    printing.show({"shape": picture.shape}, lines, as_json)


@click.command()
@click.argument("original", type=STREAM)
@click.argument("decoded", type=STREAM)
@option("--report", "Also write an HTML page of images, band errors and spectra.", FILE)
@options.cube_to_file
def compare(original: Path, decoded: Path, as_json: bool, **given: Any) -> None:
    """Measure what a decoded cube lost, and name the worst bands.

    DECODED may be a .cppca stream. Only valid samples count. SNR is the variance about the mean
    spectrum over the squared error, so 3 dB more is half the squared error. Differences of
    position, wavelengths, scale and no-data come first. The options for reading apply to ORIGINAL.

    \b
    Example:
      cppca compare scene.hdr scene.cppca --report report.html
    """
    first, report = options.open_input(original, given), given.pop("report")
    with printing.progress_bars() as progress:
        if report:
            result = cppca.write_report(first, decoded, report, progress=progress, **given)
        else:
            result = cppca.compare(first, decoded, progress=progress, jobs=given["jobs"])
    printing.show(result.figures(), _quality_lines(result) | {"Report": report}, as_json)


def _quality_lines(result: "cppca.Comparison") -> dict[str, Any]:
    lost, invented = result.n_lost, result.n_invented
    exact = result.exact and not result.differences
    return {
        **{name.capitalize(): f"DIFFERENT: {how}" for name, how in result.differences.items()},
        "SNR": printing.decibels(result.snr, exact),
        "Per-pixel SNR": printing.decibels(result.pixel_snr, exact),
        "PSNR": printing.decibels(result.psnr, exact),
        "RMSE": f"{result.rmse:.4g}",
        "Maximum error": f"{result.max_error:.4g}",
        "Spectral angle": f"{result.spectral_angle:.3g} degrees",
        "Worst bands": ", ".join(
            f"{band} ({f'{nanometres:.0f} nm, ' if nanometres else ''}{snr:.1f} dB)"
            for band, snr, nanometres in result.worst_bands
        ),
        "Lost": lost and f"{lost:,} valid samples are no-data in the second cube",
        "Invented": invented and f"{invented:,} no-data samples are values in the second cube",
    }


def _text(name: str, value: Any) -> str:
    if isinstance(value, list):
        joint = {"shape": " × ", "wavelength_range_nm": " to ", "left_out": "; "}.get(name, ", ")
        return joint.join(_text(name, item) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name.endswith("snr"):
        return printing.decibels(value)
    if name == "crs" and '"' in value:  # WKT begins with its name.
        return str(value.split('"')[1])
    digits = 10 if name in ("bounds", "nodata", "bound") else 6
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _lines(facts: dict[str, Any]) -> dict[str, str]:
    if streams := facts.get("streams"):
        return {
            "Kind": f"{len(streams)} streams in one file; choose one with --stream N",
            **{f"Stream {number}": _in_brief(each) for number, each in enumerate(streams)},
        }
    if facts.get("input_coding"):
        facts = facts | {"input_coding": f"{facts['input_coding']}; errors below add to that loss"}
    lines = {}
    for name, value in (facts | {"error_bounds": None}).items():  # Those are for --json.
        if value not in (None, []) and not (name.endswith("snr") and value == math.inf):
            title = "measured snr" if name == "snr" else name.replace("_", " ")
            title = title.capitalize().replace("snr", "SNR").replace("Crs", "CRS")
            lines[title] = _text(name, value)
    return lines


def _in_brief(facts: dict[str, Any]) -> str:
    if "streams" in facts:
        return f"{len(facts['streams'])} streams"
    names = ("kind", "shape", "dtype", "coding", "crs", "source", "damage")
    return ", ".join(_text(name, facts[name]) for name in names if facts.get(name))
