"""Time and peak memory of the command line, and of the same work from Python."""

import io
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from common import FULL_SHAPE, RATE_SCENES, full_scene, scene, table, timed

import cppca
from cppca.formats.registry import create
from cppca.stream.container.packets import OVERVIEW, find_packets

CPPCA = str(Path(sys.executable).with_name("cppca"))
# A small parent, since a child's peak memory starts from that of the process that made it.
PROBE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak / 1e6 * (1 if sys.platform == "darwin" else 1024))
"""


MODES = {
    "Lossless": [],
    "`--max-error 4`": ["--max-error", 4],
    "`--snr 40`": ["--snr", 40],
    "`--bits-per-sample 0.5`": ["--bits-per-sample", 0.5],
    "`--subrate 0.2`": ["--subrate", 0.2],
    "`--subrate 0.2`, at 0.5 bit": ["--subrate", 0.2, "--bits-per-sample", 0.5],
    "`--subrate 0.5`": ["--subrate", 0.5],
}


class CountedFile(io.FileIO):
    """Counts what is read, as an object store would bill it."""

    n_bytes = n_reads = 0

    def read(self, size=-1):
        data = super().read(size)
        self.n_bytes, self.n_reads = self.n_bytes + len(data), self.n_reads + 1
        return data


def run(*command, repeats=3, env=None):
    """The best seconds, and the most megabytes."""
    probe = [sys.executable, "-c", PROBE, *map(str, command)]
    seconds, peaks = np.array(
        [subprocess.check_output(probe, env=env).split() for _ in range(repeats)], float
    ).T
    return seconds.min(), peaks.max()


def write_large(path):
    """Ten full scenes one below the other, with a change of scene every 256 rows."""
    n_rows, *rest = FULL_SHAPE
    metadata = cppca.Metadata(interleave="bil")
    with create(path, shape=(10 * n_rows, *rest), dtype="int16", metadata=metadata) as writer:
        for part in range(10):
            names = [RATE_SCENES[(2 * part + half) % len(RATE_SCENES)] for half in (0, 1)]
            writer.write_rows(part * n_rows, full_scene(names, seed=part))


def window(stream):
    with CountedFile(stream) as file:
        cppca.decode(file, rows=(2500, 2510))
    size = stream.stat().st_size
    return (
        f"Rows 2,500 to 2,509 of the large cube at a bound of 4 are decoded from a file object "
        f"after {file.n_reads} reads of {file.n_bytes / 1e6:.1f} MB in all, "
        f"{file.n_bytes / size:.2%} of the {size / 1e6:.0f} MB stream. {quicklook(stream.parent)}"
    )


def quicklook(folder):
    size = cppca.encode_file(scene("pavia_university"), stream := folder / "pavia.cppca").n_bytes
    with CountedFile(stream) as file:
        overview = next(p for p in find_packets(file, verify=False) if p.kind == OVERVIEW)
    with CountedFile(stream) as file:
        cppca.quicklook(file)
    return (
        f"A quicklook of `pavia_university` reads {file.n_bytes / size:.2%} of its lossless "
        f"stream, of which the overview takes {overview.length / size:.2%}."
    )


def scaling(folder):
    write_large(folder / "large.hdr")
    stream, out, rows = folder / "s.cppca", folder / "out.hdr", {}
    for size, repeats in (("small", 3), ("bil", 2), ("large", 1)):
        cube = folder / f"{size}.hdr"
        commands = {}
        for mode, flags in MODES.items():
            commands[mode, "`encode`"] = "encode", cube, stream, *flags
            commands[mode, "`decode`"] = "decode", stream, out
            if mode == "`--subrate 0.2`":
                commands[mode, "`decode`, `adaptive`"] = "decode", stream, out, "--method=adaptive"
        commands["", "`compare`"] = "compare", cube, out
        for label, command in commands.items():
            rows.setdefault(label, []).append(run(CPPCA, *command, "--overwrite", repeats=repeats))
            if (size, *label) == ("large", "`--max-error 4`", "`encode`"):
                windowed = window(stream)
    for name in ("large.img", "out.img"):
        (folder / name).unlink()
    lines = [
        [
            *label,
            *("{:.2f} s, {:.0f} MB".format(*result) for result in results),
            f"{results[2][0] / results[1][0]:.1f}×",
        ]
        for label, results in rows.items()
    ]
    header = ["Mode", "Command", "Small", "Full", "Large, 1.4 GB", "Large over full"]
    return {"scaling": table(header, lines), "window": windowed}


def start(folder):
    """The first runs have an empty cache of compiled code, as after installing."""
    ours, numpy = (
        run(*c, repeats=15)[0] for c in ((CPPCA, "--help"), (sys.executable, "-c", "import numpy"))
    )
    cube, stream, rows = folder / "small.hdr", folder / "s.cppca", []
    for number, mode in enumerate(("Lossless", "`--bits-per-sample 0.5`", "`--subrate 0.2`")):
        env = os.environ | {"NUMBA_CACHE_DIR": str(folder / f"cache{number}")}
        commands = ("encode", cube, stream, *MODES[mode]), ("decode", stream, folder / "out.hdr")
        seconds = [
            run(CPPCA, *command, "--overwrite", repeats=repeats, env=env)[0]
            for command in commands
            for repeats in (1, 3)
        ]
        rows.append([mode, *(f"{value:.2f}" for value in seconds)])
    header = ["Seconds, 100 × 100 × 198", "First `encode`", "Later", "First `decode`", "Later"]
    sentence = f"`cppca --help` takes {ours:.3f} s, {ours / numpy:.1f}× as long as importing NumPy."
    return f"{sentence}\n\n{table(header, rows)}"


def fifty(folder):
    cubes, rows = [scene(name)[:50, :50] for name in RATE_SCENES], []
    paths = [folder / f"cube{number}.hdr" for number in range(50)]
    for number, path in enumerate(paths):
        cppca.write(path, np.roll(cubes[number % len(cubes)], number, axis=1))
    for mode in ("Lossless", "`--bits-per-sample 0.5`"):
        flags = [*MODES[mode], "--overwrite"]
        one = run(CPPCA, "encode", *paths, "--into", folder / "archive", *flags, repeats=2)[0]
        again = run(CPPCA, "encode", *paths, "--into", folder / "archive", *MODES[mode])[0]
        each = sum(
            run(CPPCA, "encode", path, folder / "s.cppca", *flags, repeats=1)[0] for path in paths
        )
        rows.append([mode, f"{each:.1f}", f"{one:.2f}", f"{each / one:.1f}×", f"{again:.2f}"])
    header = ["Seconds, fifty cubes of 50 × 50", "Fifty commands", "One", "Gain", "One, run again"]
    return table(header, rows)


def zarr_sizes():
    """Every byte of the store, its metadata included."""
    rows = []
    for name in RATE_SCENES:
        cube, row = scene(name), [f"`{name}`"]
        chunked = partial(zarr.create_array, data=cube, chunks=(50, 100, cube.shape[2]))
        row.append(f"{8 * chunked({}).nbytes_stored() / cube.size:.2f}")
        for bound in (0, 4):
            codec = cppca.ZarrCodec(max_error=bound)
            n_bytes = chunked({}, serializer=codec, compressors=None).nbytes_stored()
            ratio = n_bytes / len(cppca.encode(cube, max_error=bound))
            row.append(f"{8 * n_bytes / cube.size:.2f} ({ratio:.2f}×)")
        rows.append(row)
    header = ["Bits per sample (over one stream's)", "Zarr's default, zstd", "Lossless", "Bound 4"]
    return table(header, rows)


def both(python, *command):
    seconds = run(CPPCA, *command, "--overwrite", repeats=2)[0]  # The first may compile.
    return f"{timed(python, repeats=2)[0]:.2f} / {seconds:.2f}"


def features(folder, cube):
    stream, rows = folder / "s.cppca", []

    def round_trip(label, source, output, **options):
        flags = [word for name, value in options.items() for word in (f"--{name}", value)]
        encode = partial(
            cppca.encode_file, source, stream, bits_per_sample=0.5, overwrite=True, **options
        )
        there = both(encode, "encode", source, stream, "--bits-per-sample", 0.5, *flags)
        back = both(
            partial(cppca.decode_file, stream, output, overwrite=True), "decode", stream, output
        )
        rows.append([label, there, back])

    for interleave in ("bsq", "bil", "bip"):
        round_trip(f"ENVI, {interleave}", folder / f"{interleave}.hdr", folder / "out.hdr")
    for label, suffix in (
        ("GeoTIFF", ".tif"),
        ("NetCDF-4", ".nc"),
        ("Zarr", ".zarr"),
        ("NumPy", ".npy"),
    ):
        cppca.write(folder / f"in{suffix}", cube)
        round_trip(label, folder / f"in{suffix}", folder / f"out{suffix}")
    masked = np.where(np.random.default_rng(0).random(cube.shape, np.float32) < 0.001, -9999, cube)
    masked[:, :60] = masked[..., 100:110] = -9999
    cppca.write(folder / "masked.hdr", masked, metadata=cppca.Metadata(nodata=-9999))
    round_trip(
        "No-data: a border, 10 bands and 0.1% of samples", folder / "masked.hdr", folder / "out.hdr"
    )
    plain, out = folder / "bip.hdr", folder / "out.hdr"
    round_trip("Equal weights", plain, out, weights="equal")
    cppca.encode_file(plain, stream, bits_per_sample=0.5, overwrite=True)

    def line_by_line():
        encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, bits_per_sample=0.5)
        return [encoder.push(line) for line in cube], encoder.finish()

    layout = [
        "--columns",
        cube.shape[1],
        "--bands",
        cube.shape[2],
        "--dtype",
        "int16",
        "--interleave",
        "bip",
    ]
    streamed = both(
        line_by_line,
        "stream",
        folder / "bip.img",
        folder / "t.cppca",
        *layout,
        "--bits-per-sample",
        0.5,
    )
    rows.append(["Line by line", streamed, ""])
    for label, options, flags in (
        ("A window of 64 rows", {"rows": (200, 264)}, ["--rows", "200:264"]),
        ("Three components", {"components": 3}, ["--components", 3]),
    ):
        decode = partial(cppca.decode_file, stream, out, overwrite=True, **options)
        rows.append([label, "", both(decode, "decode", stream, out, *flags)])
    rows.append(
        [
            "`compare` with a stream",
            "",
            both(partial(cppca.compare, plain, stream), "compare", plain, stream),
        ]
    )
    return table(["Seconds, Python / command", "Encode", "Decode"], rows)


def tables():
    with tempfile.TemporaryDirectory() as name:
        folder, cube = Path(name), full_scene()
        for interleave in ("bsq", "bil", "bip"):
            metadata = cppca.Metadata(interleave=interleave)
            cppca.write(folder / f"{interleave}.hdr", cube, metadata=metadata)
        cppca.write(folder / "small.hdr", scene("jasper_ridge"))
        return {
            "features": features(folder, cube),
            **scaling(folder),
            "start": start(folder),
            "fifty": fifty(folder),
            "zarr": zarr_sizes(),
        }
