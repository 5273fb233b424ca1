"""detect, fit, learn, demo and sweep: commands that study a scene or a decoder."""

from itertools import chain
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import options, printing
from cppca.cli.options import FILE, STREAM, numbers, option, parsed
from cppca.files import atomic_output, atomic_outputs, check_output, writing

# `fit` says how many components hold this share of the variance.
_MOST_VARIANCE = 0.999
_DEMO_TITLES = {"classic": "The paper's decoder", "wiener": "Our decoder"}


@click.command()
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

    spectrum = None if target is None else read_numbers(target)
    opened = options.open_input(source, given, verify=True)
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
    opened = options.open_input(source, given)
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


@click.command()
@option("-o, --output FOLDER", "Where to write.  [default: cppca-demo, numbered if taken]", FILE)
@option("--subrate R", "The share of measurements to keep.", float, default=0.2)
@options.writing
def demo(output: Path | None, subrate: float, overwrite: bool, as_json: bool) -> None:
    """Try the paper's decoder and ours on a synthetic scene.

    It writes the scene as ENVI, its stream, and a picture of both results, so you have files to
    try the other commands on.
    """
    from cppca.evaluation import plots

    scene, folder, number = cppca.synthetic_scene(), output or Path("cppca-demo"), 1
    while output is None and not overwrite and folder.exists():
        folder = Path(f"cppca-demo-{(number := number + 1)}")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    stream, picture = folder / "scene.cppca", folder / "demo.png"
    with atomic_outputs([picture], overwrite=overwrite) as (temporary,):
        size = cppca.encode_file(scene, stream, subrate=subrate, overwrite=overwrite)
        cppca.write(folder / "scene.hdr", scene, overwrite=overwrite)
        # The paper's decoder gets the sensor that it was made for, and no quantising.
        paper = cppca.project(scene, subrate=subrate, design="uniform", n_partitions=20)
        qualities = {
            method: cppca.compare(scene, cppca.DecodedCube(source, method=method))
            for method, source in (("classic", paper), ("wiener", stream))
        }
        titled = {_DEMO_TITLES[method]: result for method, result in qualities.items()}
        temporary.write_bytes(plots.png(plots.decoders(titled)))
    lines = {
        "Scene": f"{folder / 'scene.hdr'} ({' × '.join(map(str, scene.shape))}, synthetic)",
        "Stream": f"{stream} ({size.n_measurements} random projections a pixel)",
        "Size": printing.size(size.n_bytes, size.bits_per_sample, size.ratio),
    }
    for title, result in titled.items():
        snr, angle = printing.decibels(result.snr, result.exact), result.spectral_angle
        lines[title] = f"SNR {snr}, RMSE {result.rmse:.4g}, spectral angle {angle:.2g} degrees"
    lines["Note"] = "The paper's decoder has as many measurements, from its own uniform matrices."
    lines["Picture"] = str(picture)
    each = {method: result.figures() for method, result in qualities.items()}
    figures = vars(size) | each["wiener"] | {"decoders": each, "picture": str(picture)}
    printing.show(figures, lines, as_json)


@click.command()
@click.argument("sources", metavar="CUBE...", type=STREAM, nargs=-1, required=True)
@option("-o, --output NAME", "Write NAME.json and the plot NAME.png.", FILE, default="sweep")
@option("--subrates LIST", "Those to try.", parsed(numbers, "0.2,0.3"), default="0.2,0.3,0.4,0.5")
@option("--seeds", "How many seeds to average over.", int, "n_seeds", default=3)
@options.design("uniform", default="uniform")
@options.cube_to_file
def sweep(sources: tuple[Path, ...], output: Path, as_json: bool, **given: Any) -> None:
    """Redo the experiment of Li and Fowler, and print its tables.

    For each cube and subrate it finds the classic decoder's best number of components L by
    trying 1 to 30, fits α in L = round(α K / ln N), and scores that rule with the paper's
    per-pixel SNR. Extra rows give L chosen by validation, and the wiener decoder.

    \b
    Example:
      cppca sweep cuprite.hdr moffett.hdr --output tables
    """
    from cppca.evaluation import plots
    from cppca.evaluation.experiment import sweep_figures

    layout, stems = options.take_reading(given), [path.stem for path in sources]
    cubes = {
        path.stem if stems.count(path.stem) == 1 else str(path): cppca.read(path, **layout)
        for path in sources
    }
    stem = output.with_suffix("") if output.suffix in (".json", ".png") else output
    paths = [Path(f"{stem}{suffix}") for suffix in (".png", ".json")]
    inputs = [file for cube in cubes.values() for file in cube.files]
    outputs = atomic_outputs(paths, overwrite=given.pop("overwrite"), protect=inputs)
    with outputs as (plot, data), printing.progress_bars() as progress:
        results = cppca.sweep(cubes, progress=progress, **given)
        text = printing.to_json(sweep_figures(results))
        data.write_text(text + "\n")
        plot.write_bytes(plots.png(plots.sweep_curves(results)))
    wrote = f"Wrote {paths[1]} and {paths[0]}"
    click.echo(text if as_json else f"{cppca.sweep_tables(results)}\n\n{wrote}")
