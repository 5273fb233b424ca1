"""detect, fit and learn: commands that answer a question without decoding the cube."""

from itertools import chain
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import options, printing
from cppca.cli.options import FILE, STREAM, option
from cppca.files import atomic_output, check_output

# `fit` says how many components hold this share of the variance.
_MOST_VARIANCE = 0.999


@click.command(cls=options.Sectioned)
@click.argument("source", type=STREAM)
@click.argument("output", type=FILE)
@option("--target", "What it adds to a spectrum: one number a band, as text, CSV or .npy.", FILE)
@option("--subtract-mean", "Subtract the scene's mean from a material's own spectrum.", bool)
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
@click.argument("source", type=STREAM)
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


@click.command()
@click.argument("sources", metavar="INPUT...", type=STREAM, nargs=-1, required=True)
@option("-o, --output", "The prior to write, such as site.prior.", FILE, required=True)
@options.cube_to_file
def learn(sources: tuple[Path, ...], output: Path, as_json: bool, **given: Any) -> None:
    """Learn a prior from earlier streams or cubes.

    A sensor that is given the prior measures its leading axes, so similar scenes come back
    better at the same subrate. Streams are enough, and decoding never needs the prior.

    \b
    Example:
      cppca learn monday.cppca tuesday.cppca --output site.prior
      cppca encode friday.hdr friday.cppca --subrate 0.2 --prior site.prior
    """
    layout, overwrite = options.take_reading(given), given.pop("overwrite")
    inputs = [cppca.read(path, **layout) for path in sources]
    check_output(output, overwrite=overwrite, protect=chain(*(cube.files for cube in inputs)))
    with printing.progress_bars() as progress:
        prior = cppca.learn_prior(inputs, progress=progress, **given)
    cppca.save_prior(prior, output, overwrite=overwrite)
    figures = {"bands": prior.n_bands, "pixels": prior.n_pixels, "bytes": output.stat().st_size}
    lines = {
        "Wrote": f"{output} ({figures['bytes']:,} bytes)",
        "Learned from": f"{prior.n_pixels:,} pixels of {prior.n_bands} bands",
    }
    printing.show(figures, lines, as_json)
