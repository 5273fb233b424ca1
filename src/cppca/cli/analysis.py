"""detect and fit: commands that answer a question without decoding the cube."""

from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import options, printing
from cppca.cli.options import FILE, option
from cppca.files import atomic_output

# `fit` says how many components hold this share of the variance.
_MOST_VARIANCE = 0.999


@click.command()
@click.argument("source", type=FILE)
@click.argument("output", type=FILE)
@option(
    "--target", "What the target adds to a spectrum: one number a band, as text, CSV or .npy.", FILE
)
@option(
    "--subtract-mean",
    "The target is a material's own spectrum, so subtract the scene's mean from it.",
    bool,
)
@option(
    "--pixel-noise/--no-pixel-noise",
    "Divide a target's score by each pixel's own noise.  [default: for lossy sources]",
    default=None,
)
@option("--model", "A background from `cppca fit`.  [default: the source's own]", FILE)
@option("--salvage", "Score what is intact of a damaged stream.", bool)
@options.stream
@options.cube_to_file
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
    from cppca.formats.spectra import read_numbers
    from cppca.inputs.open import open_input

    spectrum = None if target is None else read_numbers(target)
    opening = {name: given.pop(name) for name in ("salvage", "stream")}
    opened = open_input(source, verify=True, **opening, **options.take_reading(given))
    with printing.progress_bars() as progress:
        found = cppca.detect_file(opened, output, spectrum, progress=progress, **given)
    row, column = found.highest_pixel
    lines = {
        "Wrote": f"{output} ({found.shape[0]:,} × {found.shape[1]:,})",
        "Detector": "RX" if target is None else "matched filter, in standard deviations",
        "Scored": f"{found.n_scored:,} pixels",
        "Highest": f"{found.highest:.4g} at row {row}, column {column}",
    }
    printing.show(vars(found), lines, as_json)


@click.command()
@click.argument("source", type=FILE)
@click.argument("model", type=FILE)
@options.cube_to_file
def fit(source: Path, model: Path, overwrite: bool, as_json: bool, **given: Any) -> None:
    """Fit a scene's mean and covariance, and keep them in the file MODEL.

    SOURCE is a stream, measurements or a cube. With the model, a few new spectra of a like scene
    decode as well as a whole scene does.

    \b
    Example:
      cppca fit scene.cppca scene.model
    """
    from cppca.inputs.open import open_input

    opened = open_input(source, **options.take_reading(given))
    with atomic_output(model, overwrite=overwrite, protect=opened.content.files) as temporary:
        fitted = cppca.fit(opened, **given)
        fitted.save(temporary, overwrite=True)
    sums = fitted.variances.cumsum()
    count = int(sums.searchsorted(_MOST_VARIANCE * sums[-1])) + 1
    figures = {"n_bands": fitted.n_bands, "n_pixels": fitted.n_pixels, "n_components": count}
    lines = {
        "Wrote": f"{model} ({fitted.n_bands} bands, from {fitted.n_pixels:,} pixels)",
        "Components": f"{count} hold {_MOST_VARIANCE:.1%} of the variance",
    }
    printing.show(figures, lines, as_json)
