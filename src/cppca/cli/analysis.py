"""detect and fit: commands that answer a question without decoding the cube."""

from pathlib import Path
from typing import Any

import click

from cppca.cli import options, printing
from cppca.cli.options import FILE


@click.command()
@click.argument("source", type=FILE)
@click.argument("output", type=FILE)
@click.option(
    "--target",
    type=FILE,
    help="What the target adds to a spectrum: one number a band, as text, CSV or .npy.",
)
@click.option(
    "--subtract-mean",
    is_flag=True,
    help="The target is a material's own spectrum, so subtract the scene's mean from it.",
)
@click.option(
    "--pixel-noise/--no-pixel-noise",
    default=None,
    help="Divide a target's score by each pixel's own noise.  [default: for lossy sources]",
)
@click.option(
    "--model", type=FILE, help="A background from `cppca fit`.  [default: the source's own]"
)
@click.option("--salvage", is_flag=True, help="Score what is intact of a damaged stream.")
@options.reading
@options.jobs
@options.overwrite
@options.as_json
def detect(source: Path, output: Path, target: Path | None, as_json: bool, **given: Any) -> None:
    """Map a target with the matched filter, or anomalies with RX.

    SOURCE is a stream, measurements or a cube; a stream scores better than the cube decoded from
    it. OUTPUT gets one band of scores at the source's place on the map, with NaN for no-data.
    With --target they are standard deviations of the background. Without, they are squared
    Mahalanobis distances.

    \b
    Example:
      cppca detect scene.cppca scores.tif --target methane.txt
    """
    from cppca.decoding.detection import detect_file
    from cppca.formats.spreadsheets import read_numbers

    spectrum = None if target is None else read_numbers(target)
    opened = options.open_input(source, given)
    with printing.progress_bars() as progress:
        found = detect_file(opened, output, spectrum, progress=progress, **given)
    row, column = found.highest_pixel
    lines = {
        "Wrote": f"{output} ({found.shape[0]:,} × {found.shape[1]:,})",
        "Detector": "RX" if target is None else "matched filter, in standard deviations",
        "Scored": f"{found.n_scored:,} pixels",
        "Highest": f"{found.highest:.4g} at row {row}, column {column}",
    }
    printing.show(vars(found), lines, as_json)
