"""encode, decode and info of many files, through the command line."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import cppca
from cppca import files
from cppca.batches import running
from cppca.batches.conversions import Conversion, suffix_of
from cppca.cli import main

NAMES = ["a.hdr", "b é.tif", "c.v2.npy"]
STREAMS = [f"archive/{Path(name).stem}.cppca" for name in NAMES]
ENCODE = ["encode", *NAMES, "--into", "archive"]


@pytest.fixture(autouse=True)
def cubes(tmp_path, monkeypatch, small):
    monkeypatch.chdir(tmp_path)
    cubes = [small[start : start + 20, :24, :12] for start in (0, 20, 40)]
    for name, cube in zip(NAMES, cubes, strict=True):
        cppca.write(name, cube)
    return cubes


def call(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def statuses(*arguments):
    done = call(*arguments, "--json")
    summary = json.loads(done.stdout)
    found = [file["status"] for file in summary["files"]]
    assert all(summary[name] == found.count(name) for name in ("done", "skipped", "failed"))
    assert done.exit_code == ("failed" in found)
    return found


def contents(folder="."):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def cut(path):
    os.truncate(path, Path(path).stat().st_size // 2)


@pytest.mark.parametrize("ending", ["hdr", "tif", "nc", "zarr", "npy"])
def test_an_archive_comes_back_and_is_not_made_twice(cubes, ending):
    decode = ["decode", *STREAMS, "--into", "deep/out", "--format", ending]
    assert statuses(*ENCODE) == statuses("info", *STREAMS, "--verify") == ["done"] * 3
    assert statuses(*decode) == ["done"] * 3
    for name, cube in zip(NAMES, cubes, strict=True):
        assert np.array_equal(cppca.read(f"deep/out/{Path(name).stem}.{ending}"), cube)
    before = contents()
    assert statuses(*ENCODE) == statuses(*decode) == ["skipped"] * 3
    assert contents() == before


def test_large_files_give_the_bytes_of_single_commands_under_one_bar(monkeypatch):
    monkeypatch.setattr(running, "_WHOLE_SAMPLES", 10_000)
    cppca.write(NAMES[1], np.tile(cppca.read(NAMES[0]), (3, 1, 1)), overwrite=True)
    reports, sources = [], [Path(name).absolute() for name in NAMES]
    archive = Conversion(Path("archive").absolute(), ".cppca", {"max_error": 2})
    resources = running.Resources(2, progress=lambda *report: reports.append(report))
    outcomes = list(archive.run(sources, resources))
    assert [outcome.source for outcome in outcomes] == [sources[0], sources[2], sources[1]]
    for outcome in outcomes:
        assert outcome.output.read_bytes() == cppca.encode(outcome.source, max_error=2)
    assert reports == sorted(reports)
    assert {(task, total) for task, _, total in reports} == {("Encoding", reports[-1][1])}


def test_a_format_goes_by_its_ending_or_its_name():
    names = ["ENVI", "geotiff", "netcdf", ".zarr", "npy"]
    assert list(map(suffix_of, names)) == [".hdr", ".tif", ".nc", ".zarr", ".npy"]


def test_a_bad_file_is_named_and_the_rest_go_on():
    cut("a.img")
    done = call(*ENCODE, "missing.hdr")
    assert done.exit_code == 1
    assert [line.split(":")[0] for line in done.stderr.splitlines() if "Error" in line] == [
        "Error in a.hdr",
        "Error in missing.hdr",
    ]
    cut(STREAMS[1])
    assert statuses("info", *STREAMS, "--verify") == ["failed", "failed", "done"]
    assert statuses("decode", *STREAMS, "--into", "out") == ["failed", "failed", "done"]


@pytest.mark.parametrize("second", ["other/a.npy", "A.npy", "a.img", "a.hdr", "archive/x.cppca"])
def test_a_clash_of_names_is_refused_before_any_work(second):
    done = call(*ENCODE, second, "--overwrite")
    assert (done.exit_code, second in done.stderr) == (1, True)
    assert not Path("archive").exists()


@pytest.mark.parametrize("journal", ["kept", "lost"])
def test_an_output_of_another_input_or_other_options_is_never_taken_for_done(cubes, journal):
    Path("bounds.txt").write_text("2\n" * 12)
    command = [*ENCODE, "--max-error", "bounds.txt"]
    statuses(*command)
    if journal == "lost":
        Path("archive/.cppca-journal").write_text('["a.cppca", "cut sh')
    before = {name: Path(name).read_bytes() for name in STREAMS}
    assert statuses(*ENCODE) == ["failed"] * 3
    date = Path("a.img").stat().st_mtime_ns
    cppca.write("a.hdr", cubes[1], overwrite=True)
    os.utime("a.img", ns=(date, date))
    assert statuses(*command) == ["failed", "skipped", "skipped"]
    Path("bounds.txt").write_text("3\n" * 12)
    assert statuses(*command) == ["failed"] * 3
    assert {name: Path(name).read_bytes() for name in STREAMS} == before
    assert statuses(*command, "--overwrite") == ["done"] * 3


def test_a_rerun_mends_its_damaged_outputs_but_keeps_a_changed_one(cubes):
    decode = ["decode", *STREAMS, "--into", "out"]
    statuses(*ENCODE), statuses(*decode)
    cut(STREAMS[0])
    shutil.copy(STREAMS[2], STREAMS[1])
    assert statuses(*ENCODE) == ["done", "failed", "skipped"]
    Path(STREAMS[1]).unlink()
    assert statuses(*ENCODE) == ["skipped", "done", "skipped"]
    cut("out/a.img")
    with Path("out/c.v2.hdr").open("a") as header:
        header.write("my note = keep\n")
    assert statuses(*decode) == ["done", "skipped", "failed"]
    assert np.array_equal(cppca.read("out/a.hdr"), cubes[0])


@pytest.mark.parametrize(
    "arguments",
    [
        ["encode", "a.hdr", "d.hdr"],
        ["encode", "a.img", "d.img"],
        ["encode", "a.hdr", "d.img"],
        ["encode", "a.hdr", "d.hdr", "c.v2.npy"],
        ["encode", "a.cppca", "d.cppca"],
        ["decode", "a.cppca", "d.cppca"],
    ],
)
def test_a_pattern_without_into_replaces_nothing(cubes, arguments):
    cppca.write("d.hdr", cubes[1])
    for stem in "ad":
        cppca.encode_file(f"{stem}.hdr", f"{stem}.cppca")
    before = contents()
    done = call(*arguments, "--overwrite")
    assert (done.exit_code != 0, "--into" in done.stderr) == (True, True)
    assert contents() == before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_is_taken_up_again_and_leaves_only_whole_files(start, how):
    names = [shutil.copy(NAMES[2], f"copy{number}.npy") for number in range(30)]
    process = start("encode", *names, "--into", "archive")
    while not list(Path().glob("archive/*.cppca")):
        assert process.poll() is None
        time.sleep(0.002)
    process.send_signal(how)
    process.wait()
    made = list(Path().glob("archive/*.cppca"))
    found = statuses("encode", *names, "--into", "archive")
    assert (found.count("skipped"), found.count("done")) == (len(made), 30 - len(made))
    assert len(list(Path("archive").glob("[!.]*"))) == 30
    assert [path.name for path in Path("archive").glob(".*")] == [".cppca-journal"]


def test_a_pair_that_a_kill_left_half_in_place_is_made_again(cubes, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.02)
    statuses(*ENCODE), statuses("decode", *STREAMS, "--into", "out")
    Path("out/a.hdr").unlink()
    files.lock_of(Path("out/a.hdr")).mkdir(), files.scratch_for(Path("out/a.hdr")).mkdir()
    assert statuses("decode", *STREAMS, "--into", "out") == ["done", "skipped", "skipped"]
    assert np.array_equal(cppca.read("out/a.hdr"), cubes[0])
    assert [path.name for path in Path("out").glob(".*")] == [".cppca-journal"]


def test_a_changed_header_is_another_input():
    statuses(*ENCODE)
    with Path("a.hdr").open("a") as header:
        header.write("data ignore value = 7\n")
    assert statuses(*ENCODE) == ["failed", "skipped", "skipped"]
