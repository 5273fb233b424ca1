"""demo, compare and sweep: commands that judge quality."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import options, printing
from cppca.cli.options import FILE, STREAM, numbers, option, parsed
from cppca.files import atomic_outputs, writing

_DEMO_TITLES = {"classic": "The paper's decoder", "wiener": "Our decoder"}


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
        **{
            title: f"SNR {printing.decibels(result.snr, result.exact)}, RMSE {result.rmse:.4g}, "
            f"spectral angle {result.spectral_angle:.2g} degrees"
            for title, result in titled.items()
        },
        "Note": "The paper's decoder has as many measurements, from its own uniform matrices.",
        "Picture": picture,
    }
    each = {method: result.figures() for method, result in qualities.items()}
    figures = asdict(size) | each["wiener"] | {"decoders": each, "picture": str(picture)}
    printing.show(figures, lines, as_json)


@click.command(cls=options.Sectioned)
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
    from cppca.inputs.open import open_input

    first, report = open_input(original, **options.take_reading(given)), given.pop("report")
    with printing.progress_bars() as progress:
        if report:
            result = cppca.write_report(first, decoded, report, progress=progress, **given)
        else:
            result = cppca.compare(first, decoded, progress=progress, jobs=given["jobs"])
    printing.show(result.figures(), _quality_lines(result) | {"Report": report}, as_json)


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
