"""The command line, run as a user runs it."""

import json
import logging
import os
import pty
import re
import resource
import shlex
import signal
import subprocess
import sys
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cppca

COMMAND = [sys.executable, "-m", "cppca"]
RAW = shlex.split("--columns 90 --bands 40 --dtype int16 --interleave bil --bits-per-sample 1")


def test_a_round_trip_reports_consistent_figures(run, tmp_path):
    encoded = run("encode", "scène 1.hdr", "s.cppca", "--subrate", "0.4", "--json")
    assert encoded["n_bytes"] == (tmp_path / "s.cppca").stat().st_size
    assert run("info", "s.cppca", "--verify", "--json")["shape"] == [72, 90, 40]
    decoded = run("decode", "s.cppca", "out.tif", "--json")
    measured = run("compare", "scène 1.hdr", "out.tif", "--json")
    assert measured == run("compare", "scène 1.hdr", "s.cppca", "--report", "r.html", "--json")
    assert decoded["measured"]
    for figure in (encoded["expected_snr"], decoded["estimated_snr"]):
        assert figure == pytest.approx(measured["snr"], abs=0.01)


def printed(output):
    return dict(re.split(r"  +", line, maxsplit=1) for line in output.decode().splitlines())


def test_encode_says_what_the_file_guarantees(call, small):
    def encode(*flags):
        return printed(call("encode", "scène 1.hdr", "s.cppca", "--overwrite", *flags))

    lines = encode()
    assert ("bit for bit" in lines["Guarantee"], lines["Measured SNR"]) == (True, "exact")
    assert "--max-error" in lines["Note"]
    assert printed(call("decode", "s.cppca", "out.npy"))["Coding"] == "lossless"
    assert np.array_equal(np.load("out.npy"), small)
    assert "within" in encode("--max-error", "noise")["Guarantee"]
    Path("bounds.csv").write_text("\n".join(f"{400 + band},{band % 4}" for band in range(40)))
    assert encode("--max-error", "bounds.csv")["Largest error"] == "3"
    assert np.array_equal(np.abs(cppca.decode("s.cppca") - small).max((0, 1)), np.arange(40) % 4)
    lines = encode("--snr", "35")
    comparison = cppca.compare(small, "s.cppca")
    assert ("no bound" in lines["Guarantee"], "from the cube" in lines["Axes"]) == (True, True)
    assert lines["Measured SNR"].startswith(f"{comparison.snr:.2f} dB")
    assert lines["Worst band"].startswith(f"{comparison.worst_bands[0].band} (")
    assert "exact" not in str(lines)
    assert encode("--subrate", "0.25", "--design", "sums")["Measurements"].startswith("10 a pixel")
    assert printed(call("info", "s.cppca"))["Design"] == "sums"


def test_an_estimate_is_not_called_a_measurement(call, small):
    measurements = cppca.project(small, subrate=0.3, n_partitions=16)
    arrays = {name: getattr(measurements, name) for name in ("values", "matrices", "assignment")}
    np.savez("own.npz", **arrays)
    for command in (("encode", "own.npz", "s.cppca"), ("decode", "s.cppca", "out.npy")):
        assert {"Estimated SNR", "Measured SNR"} & printed(call(*command)).keys() == {
            "Estimated SNR"
        }


def test_each_stream_of_a_file_is_listed_and_can_be_taken_out(call, small):
    Path("two.cppca").write_bytes(cppca.encode(small[:9]) + cppca.encode(small[9:], max_error=1))
    assert "63 × 90 × 40" in printed(call("info", "two.cppca"))["Stream 1"]
    call("decode", "two.cppca", "out.npy", fails="--stream")
    call("decode", "two.cppca", "out.npy", "--stream", "0")
    assert np.array_equal(np.load("out.npy"), small[:9])


def test_the_demo_draws_a_picture_and_can_run_twice(call, tmp_path):
    figures = call("demo", "--json")
    assert figures["snr"] > figures["decoders"]["classic"]["snr"] > 20
    assert b"cppca-demo-2" in call("demo")
    assert (tmp_path / "cppca-demo" / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_learn_export_and_sweep_write_their_files(call, tmp_path):
    call("encode", "scène 1.hdr", "s.cppca")
    call("learn", "s.cppca", "scène 1.hdr", "--output", "site.prior")
    assert call("info", "site.prior", "--json")["pixels"] == 2 * 72 * 90
    call("export", "sensor.npz", "--bands", "40", "--subrate", "0.25", "--prior", "site.prior")
    with np.load(tmp_path / "sensor.npz") as archive:
        assert archive["fixed_matrices"].shape == (128, 40, 10)
    assert b"optimal L" in call(
        "sweep", "scène 1.hdr", "--design", "smooth", "--seeds", "1", "--subrates", "0.2,0.3"
    )
    assert len(json.loads((tmp_path / "sweep.json").read_text())["cubes"][0]["points"]) == 2
    assert (tmp_path / "sweep.png").exists()


def test_a_piped_stream_that_loses_its_first_packet_is_salvaged(run, tmp_path, small, snr):
    data = run("stream", "-", "-", *RAW, input=small.transpose(0, 2, 1).tobytes())
    (tmp_path / "down.cppca").write_bytes(data[1500:])
    run("decode", "down.cppca", "out.npy", fails="rows 0 to 15 are lost")
    run("info", "down.cppca", "--verify", fails="--salvage")
    assert run("decode", "down.cppca", "out.npy", "--salvage", "--json")["lost_rows"] == [[0, 16]]
    assert snr(small[16:], np.load(tmp_path / "out.npy")[16:]) > 40


def test_raw_samples_and_a_file_of_weights_are_read(call, tmp_path, small):
    small.astype(">i2").tofile(tmp_path / "dump.bin")
    (tmp_path / "weights.txt").write_text("\ufeff" + "1,\r\n" * 40, "utf-8")
    layout = ["--shape", "72,90,40", "--dtype", ">i2", "--interleave", "bip"]
    call("encode", "dump.bin", "s.cppca", "--snr", "40", "--weights", "weights.txt", *layout)
    assert call("compare", "dump.bin", "s.cppca", "--json", *layout)["snr"] > 39.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["encode", "missing.hdr", "s.cppca"], "does not exist"),
        (["encode", "scène 1.hdr", "s.cppca", "--subrate", "2"], "subrate is 2"),
        (["encode", "scène 1.hdr", "scène 1.img", "--overwrite"], "harm the input"),
        (["encode", "scène 1.hdr", "s.cppca", "--max-error", "-1"], "not negative"),
        (["encode", "scène 1.hdr", "s.cppca", "--max-error", "nois"], "'noise'"),
        (["encode", "scène 1.hdr", "s.cppca", "--max-error", "1", "--snr", "40"], "snr"),
        (["encode", "scène 1.hdr"], "--into"),
        (["encode", "--into", "archive"], "at least one"),
        (["decode", "s.cppca", "--into", "out", "--format", "jpg"], "no format"),
        (["encode", "scène 1.hdr", "out.hdr"], "name with .cppca"),
        (["encode", "scène 1.hdr", "nowhere/s.cppca"], "does not exist"),
        (["encode", "scène 1.hdr", "s.cppca", "--prior", "scène 1.hdr"], "not a valid prior"),
        (["decode", "scène 1.hdr", "out.hdr"], "not a cppca stream"),
        (["decode", "missing.cppca", "out.hdr"], "missing.cppca"),
        (["decode", "missing.cppca", "out.hdr", "--rows", "7"], "100:200"),
        (["stream", "scène 1.hdr", "s.cppca", *RAW], "No line"),
    ],
)
def test_bad_input_gets_one_error_and_changes_no_file(call, tmp_path, arguments, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    call(*arguments, fails=message)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_output_is_replaced_only_on_request(call, tmp_path):
    (tmp_path / "s.cppca").write_text("precious")
    call("encode", "scène 1.hdr", "s.cppca", fails="--overwrite")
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


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signals_during_a_write_leave_no_partial_folder(start, tmp_path, small, how):
    cppca.encode_file(np.tile(small, (8, 4, 1)), tmp_path / "s.cppca", subrate=0.3)
    process = start("decode", "s.cppca", "out.hdr", "--method", "adaptive")
    while not list(tmp_path.glob(".*.partial")):
        assert process.poll() is None
        time.sleep(0.002)
    for _ in range(3):
        process.send_signal(how)
        time.sleep(0.002)
    assert process.wait() in (128 + how, -how)
    assert b"Traceback" not in process.stderr.read()
    assert [path.name for path in tmp_path.iterdir()] == ["s.cppca"]


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "ascii"])
def test_redirected_output_takes_any_encoding(tmp_path, small, encoding):
    cppca.encode_file(small, tmp_path / "s.cppca")
    program = """
from cppca.cli import main
for name in main.commands:
    main([name, "--help"], standalone_mode=False)
main(["decode", "s.cppca", "\u5149 \xe8\udcff.npy"])
"""
    done = subprocess.run(
        [sys.executable, "-c", program.encode("ascii", "backslashreplace")],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": encoding},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert b"Wrote" in done.stdout
    assert encoding == "ascii" or b"round(alpha K" in b" ".join(done.stdout.split())


def test_main_runs_in_any_thread_and_leaves_the_process_as_it_was(call):
    def state():
        logger = logging.getLogger("cppca")
        return signal.getsignal(signal.SIGTERM), logger.level, logger.handlers[:], dict(os.environ)

    before = state()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call, "encode", "scène 1.hdr", "s.cppca").result()
    assert call("info", "s.cppca", "--json")["shape"] == [72, 90, 40]
    assert state() == before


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


def test_help_begins_with_what_loses_nothing_and_ends_with_research(call):
    assert re.search(rb"cppca encode \S+ \S+\n", call("--help"))
    listed = call("encode", "--help").split(b"\nOptions:")[1]
    assert listed.index(b"--into") < listed.index(b"\nFor research:") < listed.index(b"--subrate")
    assert b"--method" in call("decode", "--help").split(b"\nFor research:")[1]
