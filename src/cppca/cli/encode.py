"""encode: cubes to streams."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import many, options, printing
from cppca.cli.options import STREAM, option
from cppca.files import check_output, clear_leftovers

_SMALLER = {
    "lossless": "For a smaller file, give --max-error, --snr or --bits-per-sample.",
    "bounded": "For a smaller file, raise --max-error, or give --snr or --bits-per-sample instead.",
}
_NO_BOUND = "A lossy file can hide weak features. To bound every sample, give only --max-error."
_MET_EXACTLY = "A lossless file meets the target at no more cost."


@click.command(cls=options.Sectioned)
@click.argument("paths", metavar="INPUT OUTPUT | INPUT... --into FOLDER", type=STREAM, nargs=-1)
@options.max_error
@option("--snr DB", "The quality to reach, such as 40.", float)
@option("--bits-per-sample B", "The whole file is at most this large.", float)
@option("--subrate R", "The share of measurements that a compressive sensor keeps, up to 1.", float)
@options.design("smooth, at a subrate")
@option("--prior FILE", "At a subrate: a prior from `cppca learn`, or 'self' for the cube's own.")
@options.seeding
@option("--weights equal|FILE", "If lossy, protect weak bands: 'equal', or a weight for each band.")
@options.detector
@many.into
@options.reading
@options.jobs
@options.scheduler
@options.writing
def encode(paths: tuple[Path, ...], into: Path | None, **given: Any) -> None:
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
        wording = many.Wording("Encoded", _figures, _remarks, _totals)
        return many.convert(paths, into, ".cppca", given, wording)
    (source, output), as_json = many.one_pair(paths), given.pop("as_json")
    from cppca.decoding.sources import earlier_loss
    from cppca.inputs.open import is_cppca, open_input

    cube = open_input(source, **options.take_reading(given))
    check_output(output, overwrite=True, protect=[*cube.content.files, *protected])
    if not is_cppca(output) and output.exists() and output.stat().st_size:
        raise many.looks_like_input(output)
    with printing.progress_bars() as progress:
        result = cppca.encode_file(cube, output, progress=progress, **given)
    clear_leftovers([] if given["overwrite"] else [output])
    lines = {"Wrote": output, **_lines(result, given)}
    if earlier := earlier_loss(cube.as_uncoded()):
        lines["Input"] = f"Already coded ({earlier}); the figures above do not count that loss."
    printing.show(_figures(result), lines, as_json)


def _remarks(result: "cppca.Encoded") -> list[str]:
    junk = [_junk(result)] if result.junk_bands else []
    return junk + [f"Left out: {item}" for item in result.left_out]


def _junk(result: "cppca.Encoded") -> str:
    runs = groupby(enumerate(result.junk_bands), lambda pair: pair[1] - pair[0])
    ends = ([band for _, band in run] for _, run in runs)
    listed = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in ends)
    return listed and f"Bands {listed} are loud noise, so they are coded apart, as if flagged bad."


def _figures(result: "cppca.Encoded") -> dict[str, Any]:
    return asdict(result) | {"lossy": not result.exact}


def _lines(result: "cppca.Encoded", given: dict[str, Any]) -> dict[str, str]:
    lines = {
        "Size": printing.size(result.n_bytes, result.bits_per_sample, result.ratio),
        "Guarantee": result.guarantee,
    }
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
    lines["Junk bands"] = _junk(result)
    lines["Detector"] = "Its tables of gain and dark level are in the stream." * result.tables
    lines["Left out"] = "; ".join(result.left_out)
    lines["Note"] = _SMALLER.get(result.mode, _NO_BOUND if result.max_error else "")
    if result.mode == "lossless" and (given["snr"] or given["bits_per_sample"] or given["subrate"]):
        lines["Note"] = _MET_EXACTLY
    return lines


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
