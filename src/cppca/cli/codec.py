"""encode, decode and info."""

from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import options, printing
from cppca.cli.options import FILE, parsed, span
from cppca.files import check_output, reading


def _weights(text: str | None, protected: list[Path]) -> Any:
    if text is None or text == "equal":
        return text
    protected.append(Path(text))
    with reading(text):
        words = Path(text).read_text("utf-8-sig").replace(",", " ").split()
        return [float(word) for word in words]


def _bands(text: str) -> Any:
    return span(text) if ":" in text else [int(band) for band in text.split(",")]


def _components(text: str) -> Any:
    return text if text in ("heuristic", "validate") else int(text)


@click.command()
@click.argument("source", metavar="INPUT", type=FILE)
@click.argument("output", type=FILE)
@click.option(
    "--bits-per-sample", type=float, metavar="B", help="The whole file is at most this large."
)
@click.option("--snr", type=float, metavar="DB", help="The quality to reach.  [default: 40]")
@click.option(
    "--subrate", type=float, metavar="R", help="The share of measurements to keep, up to 1."
)
@options.seeding
@click.option(
    "--weights",
    metavar="equal|FILE",
    help="Protect weak bands: 'equal', or a text file of one weight per band.",
)
@options.reading
@options.jobs
@options.scheduler
@options.overwrite
@options.as_json
def encode(source: Path, output: Path, as_json: bool, weights: str | None, **given: Any) -> None:
    """Compress a cube to a .cppca stream, with loss.

    INPUT is ENVI, GeoTIFF, HDF5, NetCDF, MATLAB, Zarr, .npy, .npz, raw samples, or a .npz of your
    own measurements. Ask for a size, a quality or a subrate; no-data, NaN and constant bands
    come back exactly, and so do wavelengths and map position.

    \b
    Examples:
      cppca encode scene.hdr scene.cppca
      cppca encode scene.tif scene.cppca --bits-per-sample 0.5 --prior self
      cppca encode scene.hdr scene.cppca --subrate 0.2
    """
    cube, protected = options.open_input(source, given), list[Path]()
    given["weights"] = _weights(weights, protected)
    check_output(output, overwrite=True, protect=protected)
    with printing.progress_bars() as progress:
        result = cppca.encode_file(cube, output, progress=progress, **given)
    lines = {
        "Wrote": output,
        "Size": printing.size(result.n_bytes, result.bits_per_sample, result.ratio),
        "Measurements": f"{result.n_measurements} a pixel, of {result.n_bands} bands",
        "Expected SNR": printing.decibels(result.expected_snr),
        "Note": "This format is lossy, with no bound on any one sample. Keep the original.",
    }
    printing.show(vars(result) | {"lossy": True}, lines, as_json)


@click.command()
@click.argument("source", metavar="STREAM", type=FILE)
@click.argument("output", type=FILE)
@click.option(
    "--method",
    default="wiener",
    show_default=True,
    metavar="NAME",
    help="wiener; adaptive, which is slower and better; or classic, the paper's.",
)
@click.option(
    "--n-components",
    metavar="L",
    callback=parsed(_components, "12, heuristic or validate"),
    help="For classic: a number, 'heuristic' (the default) or 'validate'.",
)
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
    help="Recover what is intact of a damaged stream; lost rows become no-data.",
)
@click.option("--device", default="cpu", show_default=True, help="For adaptive: cpu or cuda.")
@options.jobs
@options.scheduler
@options.overwrite
@options.as_json
def decode(source: Path, output: Path, as_json: bool, **given: Any) -> None:
    """Recover a cube from a stream, and estimate its SNR.

    The name of OUTPUT chooses the format: .hdr (ENVI), .tif, .nc, .zarr or .npy. STREAM may also
    be a .npz of your own measurements.

    \b
    Examples:
      cppca decode scene.cppca out.hdr --error-map errors.tif
      cppca decode scene.cppca part.tif --rows 100:200 --bands 29,19,9
      cppca decode scene.cppca pcs.tif --components 3
    """
    with printing.progress_bars() as progress:
        result = cppca.decode_file(source, output, progress=progress, **given)
    lines = {"Wrote": f"{output} ({' × '.join(map(str, result.shape))})"}
    figures: dict[str, Any] = {"shape": result.shape, "method": given["method"]}
    if estimate := result.estimate:
        interval = (
            f" ({estimate.low:.1f} to {estimate.high:.1f})" if estimate.low < estimate.high else ""
        )
        whose = "" if given["method"] == "wiener" else ", for wiener"
        lines["Estimated SNR"] = printing.decibels(estimate.snr) + interval + whose
        figures |= {"estimated_snr": estimate.snr, "interval": [estimate.low, estimate.high]}
    if result.damage:
        marked = f" Lost rows hold the no-data value {result.nodata}." if result.lost_rows else ""
        lines["Salvaged"] = f"The stream is damaged: {result.damage}.{marked}"
    figures |= {"lost_rows": [[r.start, r.stop] for r in result.lost_rows], "damage": result.damage}
    printing.show(figures, lines, as_json)


@click.command()
@click.argument("source", metavar="FILE", type=FILE)
@click.option(
    "--verify",
    is_flag=True,
    help="Check every byte of a stream; damage is an error that names the rows.",
)
@options.reading
@options.as_json
def info(source: Path, verify: bool, as_json: bool, **given: Any) -> None:
    """Describe a stream, a prior or a cube."""
    facts = cppca.info(options.open_input(source, given), verify=verify)

    def text(name: str, value: Any) -> str:
        if isinstance(value, list):
            return (" × " if name == "shape" else " to ").join(text("", item) for item in value)
        if isinstance(value, bool):
            return "yes" if value else "no"
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    lines = {
        n.replace("_", " ").capitalize(): text(n, v) for n, v in facts.items() if v is not None
    }
    printing.show(facts, lines, as_json)
