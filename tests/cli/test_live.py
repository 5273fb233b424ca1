"""A live recording is kept, however it ends."""

import io
import resource
import shlex
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import cppca

LAYOUT = shlex.split("--columns 90 --bands 40 --dtype int16 --interleave bip")


@pytest.fixture
def recording(start, tmp_path, small):
    """A command that was sent 40 lines and a half, has written some, and waits for more."""

    def recording(**options):
        process = start("stream", "-", "s.cppca", *LAYOUT, **options)
        process.stdin.write(small[:40].tobytes() + small[40, :45].tobytes())
        process.stdin.flush()
        while not (tmp_path / "s.cppca").exists():
            assert process.poll() is None
            time.sleep(0.01)
        return process

    return recording


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_closes_the_stream_with_every_whole_line(recording, tmp_path, small, how):
    process = recording()
    process.send_signal(how)
    assert process.wait() == 128 + how
    assert b"s.cppca holds 40 lines, and is closed" in process.stderr.read()
    assert [path.name for path in tmp_path.iterdir()] == ["s.cppca"]
    assert np.array_equal(small[:40], cppca.decode(tmp_path / "s.cppca"))


def test_what_was_written_before_a_kill_is_salvaged(recording, tmp_path, small):
    process = recording()
    process.kill()
    process.wait()
    salvaged = cppca.decode(tmp_path / "s.cppca", salvage=True)
    assert np.array_equal(small[: len(salvaged)], salvaged)


def test_under_nohup_a_recording_goes_on(recording, tmp_path, small):
    process = recording(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    process.send_signal(signal.SIGHUP)
    output, _ = process.communicate(small[40, 45:].tobytes() + small[41:].tobytes())
    assert (process.returncode, b"72 lines" in output) == (0, True)


def test_a_full_disk_keeps_what_was_written(run, small):
    n_bytes = run("stream", "scène 1.img", "whole.cppca", *LAYOUT, "--json")["n_bytes"]

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes * 3 // 4,) * 2)

    command = ["stream", "-", "s.cppca", *LAYOUT]
    run(*command, input=small.tobytes(), preexec_fn=limit, fails="lines, but has no end")
    salvaged = cppca.decode("s.cppca", salvage=True)
    assert len(salvaged) >= 32
    assert np.array_equal(small[: len(salvaged)], salvaged)


def test_an_input_that_fails_closes_the_stream(call, small):
    class Unplugged(io.BytesIO):
        def read1(self, size):
            if not (data := super().read1(size)):
                raise OSError(5, "Input/output error")
            return data

    call("stream", "-", "s.cppca", *LAYOUT, input=Unplugged(small[:21].tobytes()), fails="21 lines")
    assert len(cppca.decode("s.cppca")) == 21


def test_an_old_file_goes_only_on_request_and_only_for_a_recording(call, small):
    Path("s.cppca").write_text("precious")
    command = ["stream", "-", "s.cppca", *LAYOUT]
    call(*command, input=small.tobytes(), fails="--overwrite")
    call(*command, "--overwrite", input=b"", fails="No line was recorded")
    call(*command, "--overwrite", input=b"short", fails="No line was recorded")
    assert Path("s.cppca").read_text() == "precious"
    call(*command, "--overwrite", input=small[:3].tobytes() + b"half", fails="holds 3 lines")
    assert np.shape(cppca.decode("s.cppca")) == (3, 90, 40)


def test_the_options_reach_the_encoder(call, small):
    flags = ["--max-error", "3", "--latency", "4", "--packet-bytes", "900"]
    encoder = cppca.StreamEncoder(
        90,
        40,
        "int16",
        max_error=3,
        latency=4,
        packet_bytes=900,
        metadata=cppca.Metadata(interleave="bip"),
    )
    data = call("stream", "-", "-", *LAYOUT, *flags, input=small[:10].tobytes())
    assert data == encoder.push(small[:10]) + encoder.finish()
    flags = ["--subrate", "0.3", "--step", "4", "--prior", "self", "--design", "uniform"]
    assert (
        call("stream", "-", "s.cppca", *LAYOUT, *flags, "--json", input=small.tobytes())["n_lines"]
        == 72
    )
    assert cppca.compare(small, "s.cppca").snr > 30


def test_a_sensors_sums_are_streamed_with_a_model_from_the_ground(run, tmp_path, small, snr):
    run("export", "sensor.npz", "--bands", "40", "--subrate", "0.3")
    cppca.fit(small).save(tmp_path / "site.model")
    with np.load(tmp_path / "sensor.npz") as sensor:
        rows, columns = np.indices(small.shape[:2])
        partitions = (columns + sensor["row_shift"] * rows) % sensor["n_partitions"]
        matrices = sensor["fixed_matrices"].astype(np.int64)[partitions]
    np.einsum("rcb,rcbk->rck", small, matrices).astype(">i8").tofile(tmp_path / "sums.raw")
    options = shlex.split(
        "--sensor sensor.npz --columns 90 --dtype >i8 --step 8 --model site.model"
    )
    facts = run("stream", "sums.raw", "s.cppca", *options, "--json")
    assert facts["bits_per_sample"] == 8 * (tmp_path / "s.cppca").stat().st_size / small.size
    assert snr(small, cppca.decode(tmp_path / "s.cppca")) > 35
    run("stream", "sums.raw", "t.cppca", *options, "--subrate", "1", fails="--subrate cannot")
    run("stream", "sums.raw", "t.cppca", *options[2:], fails="--bands")
