"""decode: streams to cubes."""

import math
import re
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import many, options, printing
from cppca.cli.options import FILE, STREAM, numbers, option, parsed
from cppca.files import check_output, clear_leftovers


def _span(text: str) -> slice:
    start, stop = (int(end) if end.strip() else None for end in text.split(":"))
    return slice(start, stop)


def _bands(text: str) -> Any:
    return [_span(item) if ":" in item else int(item) for item in text.split(",")]


def _wavelengths(text: str) -> list[list[float]]:
    items = text.split(",") if re.search("[-:]", text) else [text]
    return [numbers(re.sub("[-:]", ",", item).removesuffix("nm")) for item in items]


_L = parsed(lambda text: text if text in ("heuristic", "validate") else int(text), "12 or validate")


@click.command(cls=options.Sectioned)
@click.argument("paths", metavar="STREAM OUTPUT | STREAM... --into FOLDER", type=STREAM, nargs=-1)
@option("--method NAME", "wiener; adaptive, slower and better; or classic.", default="wiener")
@option("--n-components L", "For classic: a number, 'heuristic' (the default) or 'validate'.", _L)
@option("--model", "A model from `cppca fit`, in place of fitting one.", FILE)
@option("--rows A:B", "Only rows A to B − 1.", parsed(_span, "100:200"))
@option("--columns A:B", "Only these columns.", parsed(_span, "100:200"))
@option("--bands LIST", "Only these bands, as in 29,19,9 or 0:5,20:30.", parsed(_bands, "0:5,9"))
@option("--bbox W,S,E,N", "Only this box, in map units or degrees.", parsed(numbers, "9,52,10,53"))
@option("--wavelengths A:B,...", "Only these ranges of nm.", parsed(_wavelengths, "450:900"))
@option("--components N", "Write the first N principal-component images in place of the cube.", int)
@option("--error-map", "Also write each pixel's estimated RMS error to this file.", FILE)
@option("--salvage", "Recover a damaged stream's intact parts; lost pixels become no-data.", bool)
@options.stream
@many.into
@option("--format ENDING", "With --into: hdr, tif, nc, zarr or npy.  [default: the source's]")
@option("--device", "For adaptive: cpu or cuda.", default="cpu")
@options.jobs
@options.scheduler
@options.writing
def decode(paths: tuple[Path, ...], into: Path | None, format: str | None, **given: Any) -> None:
    """Recover a cube from a stream, and say how good it is.

    The name of OUTPUT chooses the format: .hdr (ENVI), .tif, .nc, .zarr or .npy. STREAM may also
    be an address, such as https:// or s3://, or a .npz of your own measurements.

    \b
    Examples:
      cppca decode scene.cppca out.hdr --error-map errors.tif
      cppca decode scene.cppca part.tif --rows 100:200 --bands 29,19,9
      cppca decode scene.cppca pcs.tif --components 3
      cppca decode archive --into restored
    """
    protected = options.read_files(given)
    if into:
        from cppca.batches.products import suffix_of

        if given["error_map"]:
            raise click.UsageError("--error-map names one file, so it cannot go with --into.")
        wording = many.Wording("Decoded", _figures, _remarks)
        return many.convert(paths, into, format and suffix_of(format), given, wording)
    if format:
        raise click.UsageError("--format goes with --into; OUTPUT's name chooses its format.")
    (source, output), as_json = many.one_pair(paths), given.pop("as_json")
    for path in filter(None, (output, given["error_map"])):
        check_output(path, overwrite=True, protect=protected, folder=path.is_dir())
    with printing.progress_bars() as progress:
        result = cppca.decode_file(source, output, progress=progress, **given)
    clear_leftovers([] if given["overwrite"] else [output])
    lines = {"Wrote": f"{output} ({' × '.join(map(str, result.shape))})"}
    lines |= {"Coding": str(result.coding), **_quality(result), **_losses(result)}
    printing.show(_figures(result) | {"method": given["method"]}, lines, as_json)


def _remarks(result: "cppca.Decoded") -> list[str]:
    return [f"{name}: {text}" for name, text in _losses(result).items() if text]


def _quality(result: "cppca.Decoded") -> dict[str, str]:
    estimate = result.estimate
    if estimate is None or result.lossless:
        return {}
    text = printing.decibels(estimate.snr)
    if not result.measured and estimate.low < estimate.high:
        text += f" ({estimate.low:.1f} to {estimate.high:.1f})"
    name = "Measured SNR" if result.measured else "Estimated SNR"
    return {name: ", ".join(filter(None, [text, result.caveat]))}


def _losses(result: "cppca.Decoded") -> dict[str, Any]:
    lost = f"{printing.count(result.lost_pixels, 'pixel')}, written as the no-data value"
    return {
        "Salvaged": result.damage and f"The stream is damaged: {result.damage}.",
        "Lost": result.lost_pixels and f"{lost} {result.nodata}",
        "Left out": "; ".join(result.left_out),
    }


def _figures(result: "cppca.Decoded") -> dict[str, Any]:
    names = ("shape", "coding", "measured", "caveat", "lost_pixels", "nodata", "damage", "left_out")
    figures = {name: getattr(result, name) for name in names}
    if estimate := result.estimate:
        snr, *interval = [math.inf] * 3 if result.lossless else estimate
        figures |= {"estimated_snr": snr, "interval": interval}
    return figures | {"lost_rows": [[rows.start, rows.stop] for rows in result.lost_rows]}
