"""encode and decode: cubes to streams, and back."""

import math
import re
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import options, printing
from cppca.cli.options import FILE, STREAM, numbers, option, parsed
from cppca.files import check_output, clear_leftovers

_SMALLER = {
    "lossless": "For a smaller file, give --max-error, --snr or --bits-per-sample.",
    "bounded": "For a smaller file, raise --max-error, or give --snr or --bits-per-sample instead.",
}
_NO_BOUND = "A lossy file can hide weak features. To bound every sample, give only --max-error."
_MET_EXACTLY = "A lossless file meets the target at no more cost."
_JUNK = "Bands {} are loud noise, so they are coded apart, as if flagged bad."
_INTO_HINT = "For several inputs or a folder of them, add --into FOLDER."
_LIKE_INPUT = (
    f"looks like a second input, so it is not replaced. {_INTO_HINT} "
    "If it is the output, use another name, or delete it first."
)
_INTO = option(
    "--into FOLDER",
    "Take every argument as an input, or a folder of them, and write the outputs here in a like "
    "tree. Run again, it skips those that are done.",
    FILE,
)
_Paths = tuple[Path, ...]


@click.command(cls=options.Sectioned)
@click.argument("paths", metavar="INPUT OUTPUT | INPUT... --into FOLDER", type=STREAM, nargs=-1)
@options.max_error
@option("--snr DB", "The quality to reach, such as 40.", float)
@option("--bits-per-sample B", "The whole file is at most this large.", float)
@option("--weights equal|FILE", "If lossy, protect weak bands: 'equal', or a weight for each band.")
@_INTO
@options.jobs
@options.scheduler
@options.writing
@options.reading
@options.detector
@option("--subrate R", "The share of measurements that a compressive sensor keeps, up to 1.", float)
@options.design("smooth, at a subrate")
@option("--prior FILE", "At a subrate: a prior from `cppca learn`, or 'self' for the cube's own.")
@options.seeding
def encode(paths: _Paths, into: Path | None, **given: Any) -> None:
    """Compress a cube to a .cppca stream.

    With no target, every sample comes back bit for bit. For a smaller file, give a bound on every
    sample, a quality, a size or a subrate; a subrate may go with a quality or a size. No-data,
    NaN, wavelengths and map position are kept in every mode.

    INPUT is ENVI, GeoTIFF, HDF5, NetCDF, MATLAB, Zarr, .npy, .npz, or raw samples. It may also be
    a .npz of your own measurements, which with no target lose at most 0.25 dB.

    \b
    Examples:
      cppca encode scene.hdr scene.cppca
      cppca encode scene.hdr scene.cppca --max-error noise
      cppca encode scene.tif scene.cppca --bits-per-sample 0.5
      cppca encode products --into archive
      cppca encode scene.hdr scene.cppca --subrate 0.2
    """
    protected = options.read_files(given)
    if into:
        return _convert_many(paths, into, ".cppca", given)
    (source, output), as_json = _one_pair(paths), given.pop("as_json")
    from cppca.decoding.sources import earlier_loss
    from cppca.inputs.open import kind_of

    cube = options.open_input(source, given)
    check_output(output, overwrite=True, protect=[*cube.content.files, *protected])
    if kind_of(output) == "cube" and Path(output).is_file() and output.stat().st_size:
        raise click.ClickException(f"{output} {_LIKE_INPUT}")
    with printing.progress_bars() as progress:
        result = cppca.encode_file(cube, output, progress=progress, **given)
    clear_leftovers([] if given["overwrite"] else [output])
    figures, lines = _tell_encoded(given, result)
    if earlier := earlier_loss(cube.as_uncoded()):
        lines["Input"] = f"Already coded ({earlier}); the figures above do not count that loss."
    printing.show(figures, {"Wrote": output} | lines, as_json)


def _runs(numbers: tuple[int, ...]) -> str:
    """Such as "3, 7 to 9"."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _tell_encoded(given: dict[str, Any], result: "cppca.Encoded") -> tuple[Any, Any]:
    size = printing.size(result.n_bytes, result.bits_per_sample, result.ratio)
    lines: dict[str, Any] = {"Size": size, "Guarantee": result.guarantee}
    if result.mode == "transform":
        lines["Axes"] = "learned from the cube, and stored in the stream"
    elif result.mode == "compressive":
        learned = ", the first along axes learned from the cube" * (given["prior"] == "self")
        lines["Measurements"] = f"{result.n_measurements} a pixel, of {result.n_bands} bands"
        lines["Measurements"] += learned
    # Measurements come without their cube, so their error is not known.
    name = "Estimated SNR" if result.max_error is None else "Measured SNR"
    lines[name] = printing.decibels(result.expected_snr, result.exact)
    if result.max_error:
        if (ordinary := printing.decibels(result.ordinary_snr)) != lines[name]:
            lines[name] += f"; {ordinary} without fill, outliers, junk and flagged bands"
        lines["Largest error"] = f"{result.max_error:.4g}"
        if result.worst_band is not None:
            lines["Worst band"] = f"{result.worst_band} ({result.worst_band_snr:.1f} dB)"
    lines["Junk bands"] = result.junk_bands and _JUNK.format(_runs(result.junk_bands))
    lines["Detector"] = "Its tables of gain and dark level are in the stream." * result.tables
    lines["Left out"] = "; ".join(result.left_out)
    lines["Note"] = _SMALLER.get(result.mode, _NO_BOUND if result.max_error else "")
    if result.mode == "lossless" and (given["snr"] or given["bits_per_sample"] or given["subrate"]):
        lines["Note"] = _MET_EXACTLY
    return vars(result) | {"lossy": not result.exact}, lines


def _totals(results: list["cppca.Encoded"]) -> dict[str, str]:
    n_bytes = sum(result.n_bytes for result in results)
    n_samples = sum(8 * result.n_bytes / result.bits_per_sample for result in results)
    stored = sum(result.n_bytes * result.ratio for result in results)
    lines = {"Size": printing.size(n_bytes, 8 * n_bytes / n_samples, stored / n_bytes)}
    if len(guarantees := {result.guarantee for result in results}) == 1:
        lines["Guarantee"] = guarantees.pop()
    exact = all(result.exact for result in results)
    lines["Lowest SNR"] = printing.decibels(min(result.expected_snr for result in results), exact)
    return lines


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
@option("--rows A:B", "Only rows A to B − 1.", parsed(_span, "100:200"))
@option("--columns A:B", "Only these columns.", parsed(_span, "100:200"))
@option("--bands LIST", "Only these bands, as in 29,19,9 or 0:5,20:30.", parsed(_bands, "0:5,9"))
@option("--bbox W,S,E,N", "Only this box, in map units or degrees.", parsed(numbers, "9,52,10,53"))
@option("--wavelengths A:B,...", "Only these ranges of nm.", parsed(_wavelengths, "450:900"))
@option("--components N", "Write the first N principal-component images in place of the cube.", int)
@option("--error-map", "Also write each pixel's estimated RMS error to this file.", FILE)
@option("--salvage", "Recover a damaged stream's intact parts; lost pixels become no-data.", bool)
@options.stream
@_INTO
@option("--format ENDING", "With --into: hdr, tif, nc, zarr or npy.  [default: the source's]")
@options.jobs
@options.scheduler
@options.writing
@option("--method NAME", "wiener; adaptive, slower and better; or classic.", default="wiener")
@option("--n-components L", "For classic: a number, 'heuristic' (the default) or 'validate'.", _L)
@option("--model", "A model from `cppca fit`, in place of fitting one.", FILE)
@option("--device", "For adaptive: cpu or cuda.", default="cpu")
def decode(paths: _Paths, into: Path | None, format: str | None, **given: Any) -> None:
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
        from cppca.batches.conversions import suffix_of

        if given["error_map"]:
            raise click.UsageError("--error-map names one file, so it cannot go with --into.")
        # In a file of several streams, the name that comes first may be another's.
        format = format or (None if given["stream"] is None else "hdr")
        return _convert_many(paths, into, format and suffix_of(format), given)
    if format:
        raise click.UsageError("--format goes with --into; OUTPUT's name chooses its format.")
    (source, output), as_json = _one_pair(paths), given.pop("as_json")
    for path in filter(None, (output, given["error_map"])):
        check_output(path, overwrite=True, protect=protected, folder=path.is_dir())
    with printing.progress_bars() as progress:
        result = cppca.decode_file(source, output, progress=progress, **given)
    clear_leftovers([] if given["overwrite"] else [output])
    figures, lines = _tell_decoded(result)
    wrote = {"Wrote": f"{output} ({' × '.join(map(str, result.shape))})"}
    printing.show(figures | {"method": given["method"]}, wrote | lines, as_json)


def _tell_decoded(result: "cppca.Decoded") -> tuple[Any, Any]:
    names = ("shape", "coding", "measured", "caveat", "lost_pixels", "nodata", "damage", "left_out")
    figures, lines = {name: getattr(result, name) for name in names}, {"Coding": result.coding}
    figures["lost_rows"] = [[rows.start, rows.stop] for rows in result.lost_rows]
    if estimate := result.estimate:
        snr, *interval = [math.inf] * 3 if result.lossless else estimate
        figures |= {"estimated_snr": snr, "interval": interval}
    if estimate and not result.lossless:
        text = printing.decibels(estimate.snr)
        if not result.measured and estimate.low < estimate.high:
            text += f" ({estimate.low:.1f} to {estimate.high:.1f})"
        name = "Measured SNR" if result.measured else "Estimated SNR"
        lines[name] = ", ".join(filter(None, [text, result.caveat]))
    lost = f"{printing.count(result.lost_pixels, 'pixel')}, written as the no-data value"
    lines["Salvaged"] = result.damage and f"The stream is damaged: {result.damage}."
    lines["Lost"] = f"{lost} {result.nodata}" if result.lost_pixels else None
    return figures, lines | {"Left out": "; ".join(result.left_out)}


def _one_pair(paths: _Paths) -> tuple[Path, Path]:
    """The input and the output of a command without --into."""
    if len(paths) != 2:
        raise click.UsageError(f"Give one input and one output. {_INTO_HINT}")
    source, output = paths
    if output.is_dir() and output.suffix.lower() != ".zarr":
        raise click.UsageError(f"{output} is a folder; to write in it, put --into before it.")
    # A pattern such as *.img that matches two files looks just like an input and an output.
    if source.suffix.lower() == output.suffix.lower() and Path(output).exists():
        raise click.ClickException(f"{output} {_LIKE_INPUT}")
    return source, output


def _convert_many(sources: _Paths, into: Path, suffix: str | None, given: Any) -> None:
    """Turn each source into a file with this suffix, as the options that were `given` say."""
    from cppca.batches.conversions import Conversion
    from cppca.batches.products import Products

    if not sources:
        raise click.UsageError("Give at least one input.")
    layout, overwrite = options.take_reading(given), given.pop("overwrite")
    running = {name: given.pop(name) for name in ("jobs", "scheduler", "as_json")}
    conversion = Conversion(into.absolute(), suffix, given, overwrite, layout)
    products = Products(sources, ["cube" if suffix == ".cppca" else "stream"], layout, into)
    report = partial(printing.report, partial(conversion.run, products), products, running)
    if suffix == ".cppca":
        return report("Encoded", partial(_tell_encoded, given), _totals)
    report("Decoded", _tell_decoded)
