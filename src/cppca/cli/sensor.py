"""stream and export: commands for the people who run a sensor."""

import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import cppca
from cppca.cli import options, printing, signals
from cppca.cli.options import FILE, STREAM, option
from cppca.files import growing_output, reading, write_all

if TYPE_CHECKING:
    from cppca.encoding.lines.recording import RawLines, Recording

# The options that need a pixel's samples, which a sensor that measures them does not give.
_OF_SAMPLES = "max_error subrate design prior seed n_partitions weights dark gain"


@click.command()
@click.argument("source", metavar="INPUT", type=FILE)
@click.argument("output", type=STREAM)
@option("--columns", "Pixels in a line.", int, required=True)
@option("--bands", "Bands in a pixel.  [required without --sensor]", int)
@option("--dtype TYPE", "The sample type, such as uint16 or '>i2'.", required=True)
@option(
    "--interleave",
    "bil if a line comes band after band; bip if pixel after pixel.  "
    "[required, but bip by default with --sensor]",
    click.Choice(["bil", "bip"], case_sensitive=False),
)
@option(
    "--sensor",
    "The input is this `cppca export` sensor's values: floats, or the integer sums of its "
    "fixed-point matrices.",
    FILE,
)
@options.max_error
@option("--bits-per-sample B", "A budget, exceeded only by a fixed allowance for headers.", float)
@option("--step", "A steady quality in place of a budget: the quantiser's step.", float)
@option("--subrate R", "With a budget or a step, the share of measurements to keep.", float)
@option("--model", "With a budget or a step: a model from `cppca fit`, in place of learning.", FILE)
@options.design("smooth, at a subrate")
@option("--prior FILE", "At a subrate: a `cppca learn` prior, or 'self' to follow earlier lines.")
@options.seeding
@option("--weights FILE", "In a lossy stream, protect weak bands with a file of one weight a band.")
@option("--latency LINES", "The most lines held before they come out.  [default: about 16]", int)
@option(
    "--packet-bytes N",
    "The largest packet. Smaller ones lose less to a bad link, and cost a little more.",
    int,
)
@options.detector
@options.nodata
@options.writing
def stream(source: Path, output: Path, overwrite: bool, as_json: bool, **given: Any) -> None:
    """Encode raw lines as they arrive, in one pass.

    With no target nothing is lost. INPUT and OUTPUT may be - for a pipe. The output grows as
    lines are coded. Ctrl-C, `kill` or an error closes the stream and keeps it; after `kill -9`,
    `decode --salvage` recovers what was written.

    \b
    Example:
      camera | cppca stream - - --columns 614 --bands 224 --dtype int16 \\
          --interleave bil --max-error 8 --packet-bytes 4096 | downlink
    """
    piped, received = str(output) == "-", list[int]()
    if piped and sys.stdout.isatty():
        raise click.UsageError("The stream is binary; send it to a file or a pipe.")
    if piped and as_json:
        raise click.UsageError("The stream takes the standard output; leave out --json.")

    def stop(number: int) -> None:
        if received and piped:  # Asked again: whatever reads the pipe may have stalled.
            signals.leave(number)
        received.append(number)

    with ExitStack() as stack:
        with reading(source):
            lines: Any = stack.enter_context(click.open_file(source, "rb"))
        stack.enter_context(signals.on_stop(stop))
        from cppca.encoding.lines.recording import record

        protect = [source, *options.read_files(given), *filter(None, [given["sensor"]])]
        encoder, raw = _encoder(**given)
        file = growing_output(output, overwrite=overwrite, protect=protect)
        write = _to_stdout if piped else stack.enter_context(file)
        recording = record(lines, raw, encoder, write, lambda: bool(received))
        if isinstance(recording.error, BrokenPipeError):
            raise recording.error
        held = _held(recording, "The stream" if piped else str(output))
        if recording.error or received:
            with suppress(OSError):  # After SIGHUP there may be no terminal to tell.
                cause = f"Stopped by {signal.Signals(received[0]).name}. " if received else ""
                click.echo(cause + held, err=True)
        if recording.error:
            raise recording.error
        if received:
            signals.leave(received[0])
    if recording.left_over:
        raise click.ClickException(
            f"The input ended {recording.left_over:,} bytes into a line of {raw.line_bytes:,}; "
            f"check --columns, --{'sensor' if given['sensor'] else 'bands'} and --dtype. {held}"
        )
    if not recording.n_lines:
        raise click.ClickException(f"The input is empty; check what sends it. {held}")
    if not piped:
        bits = 8 * recording.n_bytes / (recording.n_lines * raw.n_columns * encoder.sensor.n_bands)
        ratio = recording.n_lines * raw.line_bytes / recording.n_bytes
        size = {"n_bytes": recording.n_bytes, "bits_per_sample": bits, "ratio": ratio}
        text = {
            "Wrote": f"{output} ({printing.count(recording.n_lines, 'line')})",
            "Size": printing.size(recording.n_bytes, bits, ratio),
            "Guarantee": encoder.guarantee,
        }
        facts = {"n_lines": recording.n_lines, **size, "guarantee": encoder.guarantee}
        printing.show(facts, text, as_json)


def _encoder(columns: int, dtype: str, **given: Any) -> tuple["cppca.StreamEncoder", "RawLines"]:
    """The encoder, and how its lines arrive."""
    from cppca.encoding.lines.recording import RawLines

    bands, interleave, sensor = given.pop("bands"), given.pop("interleave"), given.pop("sensor")
    metadata = cppca.Metadata(nodata=given.pop("nodata"), interleave=interleave)
    if sensor is None:
        if bands is None or interleave is None:
            raise click.UsageError(f"Missing option '--{'interleave' if bands else 'bands'}'.")
        encoder = cppca.StreamEncoder(columns, bands, dtype, metadata=metadata, **given)
        return encoder, RawLines(columns, bands, dtype, interleave)
    given["seed"] = given["seed"] or None
    for name in _OF_SAMPLES.split():
        if given.pop(name) is not None:
            flag = name.removeprefix("n_").replace("_", "-")
            raise click.UsageError(f"--{flag} cannot apply to a --sensor's values; leave it out.")
    encoder = cppca.StreamEncoder.from_sensor(sensor, columns, metadata=metadata, **given)
    if bands not in (None, encoder.sensor.n_bands):
        raise click.UsageError(f"{sensor} has {encoder.sensor.n_bands} bands; leave out --bands.")
    return encoder, RawLines(columns, encoder.sensor.n_measurements, dtype, interleave or "bip")


def _to_stdout(data: bytes) -> None:
    write_all(sys.stdout.buffer, data)
    sys.stdout.buffer.flush()


def _held(recording: "Recording", name: str) -> str:
    if not recording.n_lines:
        return "No line was recorded."
    held = f"{name} holds {printing.count(recording.n_lines, 'line')}"
    if recording.closed:
        return f"{held}, and is closed."
    return f"{held}, but has no end; recover them with `cppca decode --salvage`."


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
def export(output: Path, bands: int, bits: int, as_json: bool, **given: Any) -> None:
    """Write a sensor's matrices and partition pattern to a .npz.

    The matrices come in floating and in fixed point, and for sums as index tables too. Add an
    array `values` of your measurements to the file, and encode, decode and learn accept it.

    \b
    Example:
      cppca export sensor.npz --bands 224 --subrate 0.2
    """
    protect, overwrite = options.read_files(given), given.pop("overwrite")
    sensor = cppca.make_sensor(bands, **given)
    cppca.export_sensor(sensor, output, bits=bits, overwrite=overwrite, protect=protect)
    count, depth, shift = sensor.n_partitions, sensor.n_measurements, sensor.shift
    lines = {
        "Wrote": output,
        "Matrices": f"{count} of {bands} × {depth}",
        "Partition": f"(column + {shift} × row) mod {count}",
    }
    printing.show({"partitions": count, "measurements": depth, "row_shift": shift}, lines, as_json)
