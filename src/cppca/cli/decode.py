"""decode: streams to cubes."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import cppca
from cppca.cli import many, options, printing
from cppca.cli.options import FILE, parsed, span
from cppca.files import check_output

if TYPE_CHECKING:
    from cppca.decoding.outputs import Decoded


def _bands(text: str) -> Any:
    return span(text) if ":" in text else [int(band) for band in text.split(",")]


def _components(text: str) -> Any:
    return text if text in ("heuristic", "validate") else int(text)


@click.command()
@click.argument("paths", metavar="STREAM OUTPUT | STREAM... --into FOLDER", type=FILE, nargs=-1)
@click.option(
    "--method",
    default="wiener",
    show_default=True,
    metavar="NAME",
    help="For a lossy stream: wiener; adaptive, slower and better at a subrate; or classic, "
    "the paper's.",
)
@click.option(
    "--n-components",
    metavar="L",
    callback=parsed(_components, "12, heuristic or validate"),
    help="For classic: a number, 'heuristic' (the default) or 'validate'.",
)
@click.option("--model", type=FILE, help="A model from `cppca fit`, in place of fitting one.")
@click.option(
    "--rows", metavar="A:B", callback=parsed(span, "100:200"), help="Only rows A to B − 1."
)
@click.option(
    "--columns", metavar="A:B", callback=parsed(span, "100:200"), help="Only these columns."
)
@click.option(
    "--bands",
    metavar="A:B|I,J,K",
    callback=parsed(_bands, "10:20 or 29,19,9"),
    help="Only these bands.",
)
@click.option(
    "--components",
    type=int,
    metavar="N",
    help="Write the first N principal-component images in place of the cube.",
)
@click.option(
    "--error-map", type=FILE, help="Also write each pixel's estimated RMS error to this file."
)
@click.option(
    "--salvage",
    is_flag=True,
    help="Recover what is intact of a damaged stream; lost pixels become no-data.",
)
@options.stream
@many.into
@click.option(
    "--format",
    "format_name",
    metavar="ENDING",
    help="With --into, the outputs' format: hdr (ENVI), tif, nc, zarr or npy.  [default: hdr]",
)
@click.option("--device", default="cpu", show_default=True, help="For adaptive: cpu or cuda.")
@options.jobs
@options.scheduler
@options.overwrite
@options.as_json
def decode(
    paths: tuple[Path, ...], into: Path | None, format_name: str | None, as_json: bool, **given: Any
) -> None:
    """Recover a cube from a stream, and say how good it is.

    The name of OUTPUT chooses the format: .hdr (ENVI), .tif, .nc, .zarr or .npy. STREAM may also
    be a .npz of your own measurements.

    \b
    Examples:
      cppca decode scene.cppca out.hdr --error-map errors.tif
      cppca decode scene.cppca part.tif --rows 100:200 --bands 29,19,9
      cppca decode scene.cppca pcs.tif --components 3
      cppca decode archive/*.cppca --into restored --format tif
    """
    protected = options.read_files(given)
    if into:
        return _decode_many(paths, into, format_name or "hdr", as_json, given)
    if format_name:
        raise click.UsageError("--format goes with --into; OUTPUT's name chooses its format.")
    source, output = many.one_pair(paths)
    for path in filter(None, (output, given["error_map"])):
        check_output(path, overwrite=True, protect=protected, folder=path.is_dir())
    with printing.progress_bars() as progress:
        result = cppca.decode_file(source, output, progress=progress, **given)
    lines = {"Wrote": f"{output} ({' × '.join(map(str, result.shape))})"}
    if result.coding:
        lines["Coding"] = result.coding
    lines |= _quality(result, given["method"]) | _losses(result)
    printing.show(_figures(result) | {"method": given["method"]}, lines, as_json)


def _decode_many(
    paths: tuple[Path, ...], into: Path, format_name: str, as_json: bool, given: dict[str, Any]
) -> None:
    from cppca.batches.conversions import Decoding, suffix_of

    if given["error_map"]:
        raise click.UsageError("--error-map names one file, so it cannot go with --into.")
    running, overwrite = many.take_running(given), given.pop("overwrite")
    many.report(
        Decoding(into.absolute(), suffix_of(format_name), given, overwrite).run,
        paths,
        running,
        done="Decoded",
        figures=_figures,
        remarks=lambda result: [f"{name}: {text}" for name, text in _losses(result).items()],
        as_json=as_json,
    )


def _quality(result: "Decoded", method: str) -> dict[str, str]:
    estimate = result.estimate
    if estimate is None or result.coding == "lossless":
        return {}
    text = printing.decibels(estimate.snr)
    if result.measured:
        name, text = "Measured SNR", f"{text}, by the encoder, over the whole cube"
    else:
        name = "Estimated SNR"
        text += f" ({estimate.low:.1f} to {estimate.high:.1f})" * (estimate.low < estimate.high)
    return {name: text if method == "wiener" else f"{text}, for wiener"}


def _losses(result: "Decoded") -> dict[str, str]:
    lines = {}
    if result.damage:
        lines["Salvaged"] = f"The stream is damaged: {result.damage}."
    if result.lost_pixels:
        pixels = printing.count(result.lost_pixels, "pixel")
        lines["Lost"] = f"{pixels}, written as the no-data value {result.nodata}"
    if result.left_out:
        lines["Left out"] = "; ".join(result.left_out)
    return lines


def _figures(result: "Decoded") -> dict[str, Any]:
    figures: dict[str, Any] = {"shape": result.shape, "coding": result.coding}
    if estimate := result.estimate:
        figures |= {"estimated_snr": estimate.snr, "interval": [estimate.low, estimate.high]}
    return figures | {
        "measured": result.measured,
        "lost_rows": [[rows.start, rows.stop] for rows in result.lost_rows],
        "lost_pixels": result.lost_pixels,
        "damage": result.damage,
        "left_out": result.left_out,
    }
