"""Time and peak memory of the command line, and of the same work from Python."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import FULL_SHAPE, full_scene, scene, table, timed

import cppca
from cppca.formats.registry import create

CPPCA = str(Path(sys.executable).with_name("cppca"))
# A small parent, since a child's peak memory starts from that of the process that made it.
PROBE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak / 1e6 * (1 if sys.platform == "darwin" else 1024))
"""


def run(*command, repeats=3):
    """The best seconds, and the most megabytes."""
    probe = [sys.executable, "-c", PROBE, *map(str, command)]
    seconds, peaks = np.array(
        [subprocess.check_output(probe).split() for _ in range(repeats)], float
    ).T
    return seconds.min(), peaks.max()


def scaling(folder):
    n_rows, *rest = FULL_SHAPE
    metadata = cppca.Metadata(interleave="bil")
    with create(
        folder / "large.hdr", shape=(10 * n_rows, *rest), dtype="int16", metadata=metadata
    ) as writer:
        for part in range(10):
            writer.write_rows(part * n_rows, full_scene(seed=part))
    cppca.write(folder / "small.hdr", scene("jasper_ridge"), metadata=metadata)
    rows = {}
    for size in ("small", "bil", "large"):
        cube, stream, out = (folder / name for name in (f"{size}.hdr", "s.cppca", "out.hdr"))
        for label, *command in (
            ("`encode`, no options", "encode", cube, stream),
            ("`decode` of that", "decode", stream, out),
            ("`encode --subrate 0.2`", "encode", cube, stream, "--subrate", 0.2),
            ("`decode` of that ", "decode", stream, out),
            ("`encode --bits-per-sample 0.5`", "encode", cube, stream, "--bits-per-sample", 0.5),
            ("`decode` of that  ", "decode", stream, out),
            ("`compare`", "compare", cube, out),
        ):
            rows.setdefault(label, []).append(run(CPPCA, *command, "--overwrite", repeats=2))
    for name in ("large.img", "out.img"):
        (folder / name).unlink()
    lines = [
        [
            label.strip(),
            *("{:.2f} s, {:.0f} MB".format(*r) for r in results),
            f"{results[2][0] / results[1][0]:.1f}×",
        ]
        for label, results in rows.items()
    ]
    return table(["Command", "Small", "Full", "Large, 1.4 GB", "Large over full"], lines)


def both(python, *command):
    seconds = run(CPPCA, *command, "--overwrite", repeats=2)[0]
    return f"{timed(python, repeats=3)[0]:.2f} / {seconds:.2f}"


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
    plain, out, prior = folder / "bip.hdr", folder / "out.hdr", folder / "site.prior"
    cppca.save_prior(cppca.learn_prior(stream), prior)
    round_trip("A prior from a file", plain, out, prior=prior)
    round_trip("Equal weights", plain, out, weights="equal")
    round_trip("`--prior self`", plain, out, prior="self")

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
    ours, numpy = (
        run(*c, repeats=15)[0] for c in ((CPPCA, "--help"), (sys.executable, "-c", "import numpy"))
    )
    start = f"`cppca --help` takes {ours:.3f} s, {ours / numpy:.1f}× as long as importing NumPy."
    with tempfile.TemporaryDirectory() as name:
        folder, cube = Path(name), full_scene()
        for interleave in ("bsq", "bil", "bip"):
            cppca.write(
                folder / f"{interleave}.hdr", cube, metadata=cppca.Metadata(interleave=interleave)
            )
        return {"features": features(folder, cube), "scaling": scaling(folder), "start": start}
