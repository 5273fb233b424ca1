"""learn and export: commands for the people who run a sensor."""

from itertools import chain
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import options, printing
from cppca.cli.options import FILE, option
from cppca.files import check_output


@click.command()
@click.argument("sources", metavar="INPUT...", type=FILE, nargs=-1, required=True)
@option("-o, --output", "The prior to write, such as site.prior.", FILE, required=True)
@options.cube_to_file
def learn(
    sources: tuple[Path, ...], output: Path, overwrite: bool, as_json: bool, **given: Any
) -> None:
    """Learn a prior from earlier streams or cubes.

    A sensor that is given the prior measures its leading axes, so similar scenes come back
    better at the same subrate. Streams are enough, and decoding never needs the prior.

    \b
    Example:
      cppca learn monday.cppca tuesday.cppca --output site.prior
      cppca encode friday.hdr friday.cppca --subrate 0.2 --prior site.prior
    """
    layout = options.take_reading(given)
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
@click.argument("output", type=FILE)
@options.bands
@option("--subrate R", "The share of measurements to keep.", float, required=True)
@option("--bits", "Width of the fixed-point matrices.", int, default=16)
@options.design("uniform", default="uniform")
@option("--prior FILE", "A prior from `cppca learn` to follow.")
@options.seeding
@option("--weights FILE", "Protect weak bands with a file of one weight a band.")
@options.writing
def export(
    output: Path, bands: int, bits: int, overwrite: bool, as_json: bool, **given: Any
) -> None:
    """Write a sensor's matrices and partition pattern to a .npz.

    The matrices come in floating and in fixed point, and for sums as index tables too. Add an
    array `values` of your measurements to the file, and encode, decode and learn accept it.

    \b
    Example:
      cppca export sensor.npz --bands 224 --subrate 0.2
    """
    protect = options.read_files(given)
    sensor = cppca.make_sensor(bands, **given)
    cppca.export_sensor(sensor, output, bits=bits, overwrite=overwrite, protect=protect)
    lines = {
        "Wrote": output,
        "Matrices": f"{sensor.n_partitions} of {bands} × {sensor.n_measurements}",
        "Partition": f"(column + {sensor.shift} × row) mod {sensor.n_partitions}",
    }
    figures = {
        "partitions": sensor.n_partitions,
        "measurements": sensor.n_measurements,
        "row_shift": sensor.shift,
    }
    printing.show(figures, lines, as_json)
