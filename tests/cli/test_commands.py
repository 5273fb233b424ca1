"""The command line, run as a user runs it."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import termios
import time

import numpy as np
import pytest

import cppca

COMMAND = [sys.executable, "-m", "cppca"]
RAW = [
    "--columns",
    "90",
    "--bands",
    "40",
    "--dtype",
    "int16",
    "--interleave",
    "bil",
    "--bits-per-sample",
    "1",
]


@pytest.fixture
def run(tmp_path, small):
    """Run in a folder that holds `scène 1.hdr`. A failure must be one clear error."""
    cppca.write(tmp_path / "scène 1.hdr", small)

    def run(*arguments, fails=None, **options):
        done = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, capture_output=True, **options)
        errors = done.stderr.decode()
        assert "Traceback" not in errors
        assert (
            (done.returncode != 0 and fails in errors)
            if fails
            else (done.returncode, errors) == (0, "")
        )
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    return run


def test_a_round_trip_reports_consistent_figures(run, tmp_path):
    encoded = run("encode", "scène 1.hdr", "s.cppca", "--subrate", "0.4", "--json")
    assert encoded["n_bytes"] == (tmp_path / "s.cppca").stat().st_size
    assert run("info", "s.cppca", "--verify", "--json")["shape"] == [72, 90, 40]
    decoded = run("decode", "s.cppca", "out.tif", "--json")
    measured = run("compare", "scène 1.hdr", "out.tif", "--json")
    assert measured == run("compare", "scène 1.hdr", "s.cppca", "--report", "r.html", "--json")
    assert decoded["interval"][0] < measured["snr"] < decoded["interval"][1]
    assert encoded["expected_snr"] == pytest.approx(measured["snr"], abs=0.3)
    assert b"lossy" in run("encode", "scène 1.hdr", "s.cppca", "--overwrite", "--prior", "self")


def test_the_demo_draws_a_picture_and_can_run_twice(run, tmp_path):
    assert run("demo", "--json")["snr"] > 35
    assert b"cppca-demo-2" in run("demo")
    assert (tmp_path / "cppca-demo" / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_learn_export_and_sweep_write_their_files(run, tmp_path):
    run("encode", "scène 1.hdr", "s.cppca")
    run("learn", "s.cppca", "scène 1.hdr", "--output", "site.prior")
    assert run("info", "site.prior", "--json")["pixels"] == 2 * 72 * 90
    run("export", "sensor.npz", "--bands", "40", "--subrate", "0.25", "--prior", "site.prior")
    with np.load(tmp_path / "sensor.npz") as archive:
        assert archive["fixed_matrices"].shape == (128, 40, 10)
    assert b"optimal L" in run("sweep", "scène 1.hdr", "--seeds", "1", "--subrates", "0.2,0.3")
    assert len(json.loads((tmp_path / "sweep.json").read_text())["cubes"][0]["points"]) == 2
    assert (tmp_path / "sweep.png").exists()


def test_a_piped_stream_that_loses_its_first_packet_is_salvaged(run, tmp_path, small, snr):
    data = run("stream", "-", "-", *RAW, input=small.transpose(0, 2, 1).tobytes())
    (tmp_path / "down.cppca").write_bytes(data[1500:])
    run("decode", "down.cppca", "out.npy", fails="rows 0 to 15 are lost")
    run("info", "down.cppca", "--verify", fails="--salvage")
    assert run("decode", "down.cppca", "out.npy", "--salvage", "--json")["lost_rows"] == [[0, 16]]
    assert snr(small[16:], np.load(tmp_path / "out.npy")[16:]) > 40


def test_raw_samples_and_a_file_of_weights_are_read(run, tmp_path, small):
    small.astype(">i2").tofile(tmp_path / "dump.bin")
    (tmp_path / "weights.txt").write_text("\ufeff" + "1,\r\n" * 40, "utf-8")
    layout = ["--shape", "72,90,40", "--dtype", ">i2", "--interleave", "bip"]
    run("encode", "dump.bin", "s.cppca", "--weights", "weights.txt", *layout)
    assert run("compare", "dump.bin", "s.cppca", "--json", *layout)["snr"] > 39.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["encode", "missing.hdr", "s.cppca"], "does not exist"),
        (["encode", "scène 1.hdr", "s.cppca", "--subrate", "2"], "subrate is 2"),
        (["encode", "scène 1.hdr", "scène 1.img", "--overwrite"], "harm the input"),
        (["encode", "scène 1.hdr", "out.hdr"], "name with .cppca"),
        (["encode", "scène 1.hdr", "nowhere/s.cppca"], "does not exist"),
        (["encode", "scène 1.hdr", "s.cppca", "--prior", "scène 1.hdr"], "not a valid prior"),
        (["decode", "scène 1.hdr", "out.hdr"], "not a cppca stream"),
        (["decode", "missing.cppca", "out.hdr"], "missing.cppca"),
        (["decode", "missing.cppca", "out.hdr", "--rows", "7"], "100:200"),
        (["stream", "scène 1.hdr", "s.cppca", *RAW], "No line"),
    ],
)
def test_bad_input_gets_one_error_and_changes_no_file(run, tmp_path, arguments, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    run(*arguments, fails=message)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_output_is_replaced_only_on_request(run, tmp_path):
    (tmp_path / "s.cppca").write_text("precious")
    run("encode", "scène 1.hdr", "s.cppca", fails="--overwrite")
    assert (tmp_path / "s.cppca").read_text() == "precious"


@pytest.mark.parametrize(
    "name", ["out.cppca", "out.hdr", "out.tif", "out.nc", "out.zarr", "out.npy"]
)
def test_a_full_disk_leaves_nothing_behind(run, tmp_path, small, name):
    cppca.encode_file(small, tmp_path / "s.cppca")
    before = set(tmp_path.iterdir())

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    command = ("encode", "scène 1.hdr") if name == "out.cppca" else ("decode", "s.cppca")
    run(*command, name, fails="Cannot write", preexec_fn=limit)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_a_write_leaves_no_output(tmp_path, small, how):
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path}

    def listen():  # A test runner in the background passes on an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        [*COMMAND, "stream", "-", "s.cppca", *RAW], preexec_fn=listen, **pipes
    ) as process:
        process.stdin.write(small.tobytes())
        process.stdin.flush()
        while not list(tmp_path.glob("*/*")):
            time.sleep(0.01)
        process.send_signal(how)
        assert process.wait() != 0
        assert b"Traceback" not in process.stderr.read()
    left = [path.name for path in tmp_path.iterdir()]
    assert all(name.endswith(".partial") for name in left) if how == signal.SIGKILL else not left


def test_a_closed_pipe_ends_quietly(small):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "stream", "-", "-", *RAW]
    done = subprocess.run(command, input=small.tobytes(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode != 0, done.stderr) == (True, b"")


def test_a_terminal_gets_a_progress_bar():
    program = """
import time
from cppca.cli.printing import progress_bars
with progress_bars() as progress:
    progress("Encoding", 1, 4), time.sleep(0.6), progress("Encoding", 2, 4)
"""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run([sys.executable, "-c", program], stderr=terminal, check=True)
    assert b"Encoding  50%" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


def test_help_loads_no_numerical_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cppca", "encode", "--help"], capture_output=True
    )
    assert b"Examples:" in done.stdout
    assert b"numpy" not in done.stderr
