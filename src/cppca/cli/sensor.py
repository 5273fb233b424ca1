"""learn, stream and export: commands for the people who run a sensor."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

import cppca
from cppca.cli import options, printing
from cppca.cli.options import FILE
from cppca.files import atomic_output, check_output, reading


def _prior_files(given: dict[str, Any]) -> list[Path]:
    return [Path(given["prior"])] if given["prior"] else []


@click.command()
@click.argument("sources", metavar="INPUT...", type=FILE, nargs=-1, required=True)
@click.option(
    "--output", "-o", type=FILE, required=True, help="The prior to write, such as site.prior."
)
@options.reading
@options.jobs
@options.overwrite
@options.as_json
def learn(
    sources: tuple[Path, ...], output: Path, overwrite: bool, as_json: bool, **given: Any
) -> None:
    """Learn a prior from earlier streams or cubes.

    A sensor that is given the prior measures its leading axes, and gains 2 to 3 dB on similar
    scenes. Streams are enough, and decoding never needs the prior.

    \b
    Example:
      cppca learn monday.cppca tuesday.cppca --output site.prior
      cppca encode friday.hdr friday.cppca --subrate 0.2 --prior site.prior
    """
    layout = options.take_reading(given)
    inputs = [cppca.read(path, **layout) for path in sources]
    check_output(
        output, overwrite=overwrite, protect=[file for cube in inputs for file in cube.files]
    )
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
@click.argument("source", metavar="INPUT", type=FILE)
@click.argument("output", type=FILE)
@click.option("--columns", type=int, required=True, help="Pixels in a line.")
@click.option("--bands", type=int, required=True, help="Bands in a pixel.")
@click.option(
    "--dtype", required=True, metavar="TYPE", help="The sample type, such as uint16 or '>i2'."
)
@click.option(
    "--interleave",
    type=click.Choice(["bil", "bip"], case_sensitive=False),
    required=True,
    help="bil if a line comes band after band; bip if pixel after pixel.",
)
@click.option(
    "--bits-per-sample",
    type=float,
    metavar="B",
    help="A budget that is never exceeded, headers' allowance apart.",
)
@click.option(
    "--subrate",
    type=float,
    metavar="R",
    help="The share of measurements to keep.  [default with a budget: 1]",
)
@click.option("--step", type=float, help="The quantiser's step, in place of a budget.")
@options.seeding
@options.nodata
@options.overwrite
def stream(
    source: Path,
    output: Path,
    columns: int,
    bands: int,
    dtype: str,
    interleave: str,
    nodata: float | None,
    overwrite: bool,
    **given: Any,
) -> None:
    """Encode raw lines as they arrive, in one pass.

    INPUT and OUTPUT may be - for a pipe, to which bytes go every 16 lines or so. A file appears
    only when the input has ended.

    \b
    Example:
      camera | cppca stream - - --columns 614 --bands 224 --dtype int16 \\
          --interleave bil --bits-per-sample 0.5 | downlink
    """
    import numpy as np

    metadata = cppca.Metadata(nodata=nodata, interleave=interleave)
    encoder = cppca.StreamEncoder(columns, bands, dtype, metadata=metadata, **given)
    line_size = columns * bands * np.dtype(dtype).itemsize
    with ExitStack() as stack:
        lines, sink = sys.stdin.buffer, sys.stdout.buffer
        if str(source) != "-":
            with reading(source):
                lines = stack.enter_context(source.open("rb"))
        if str(output) != "-":
            protect = [source, *_prior_files(given)]
            temporary = stack.enter_context(
                atomic_output(output, overwrite=overwrite, protect=protect)
            )
            sink = stack.enter_context(temporary.open("wb"))
        elif sink.isatty():
            raise click.UsageError("The stream is binary; send it to a file or a pipe.")
        while len(data := lines.read(line_size)) == line_size:
            line = np.frombuffer(data, dtype)
            line = (
                line.reshape(bands, columns).T
                if interleave == "bil"
                else line.reshape(columns, bands)
            )
            sink.write(encoder.push(line))
            sink.flush()
        sink.write(encoder.finish())
        sink.flush()
    if data:
        raise click.ClickException(
            f"The input ended {len(data):,} bytes into a line of {line_size:,}. The stream holds "
            "every whole line; check --columns, --bands and --dtype."
        )


@click.command()
@click.argument("output", type=FILE)
@click.option("--bands", type=int, required=True, help="Bands in a pixel.")
@click.option(
    "--subrate", type=float, required=True, metavar="R", help="The share of measurements to keep."
)
@click.option(
    "--bits", type=int, default=16, show_default=True, help="Width of the fixed-point matrices."
)
@options.seeding
@options.overwrite
@options.as_json
def export(
    output: Path, bands: int, bits: int, overwrite: bool, as_json: bool, **given: Any
) -> None:
    """Write a sensor's matrices and partition pattern to a .npz.

    The matrices come in floating and in fixed point. Add an array `values` of your measurements
    to the file, and encode, decode and learn accept it.

    \b
    Example:
      cppca export sensor.npz --bands 224 --subrate 0.2
    """
    sensor = cppca.make_sensor(bands, **given)
    cppca.export_sensor(sensor, output, bits=bits, overwrite=overwrite, protect=_prior_files(given))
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
