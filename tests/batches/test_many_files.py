"""encode, decode and info of many files, through the command line."""

import hashlib
import json
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner

import cppca
from cppca import files
from cppca.batches import conversions, running
from cppca.batches.conversions import Conversion, suffix_of
from cppca.batches.products import Products
from cppca.cli import main
from cppca.encoding.recipe import digest_files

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
    assert all(
        summary[name] == found.count(name) for name in ("done", "skipped", "failed", "ignored")
    )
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
    outcomes = list(archive.run(Products(sources, ["cube"], {}), resources))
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


@pytest.mark.parametrize("second", ["archive/x.cppca"])
def test_a_clash_that_no_name_resolves_is_refused_before_any_work(second):
    done = call(*ENCODE, second, "--overwrite")
    assert (done.exit_code, second in done.stderr) == (1, True)
    assert not Path("archive").exists()


def test_an_output_of_another_input_or_other_options_is_never_taken_for_done(cubes):
    Path("bounds.txt").write_text("2\n" * 12)
    command = [*ENCODE, "--max-error", "bounds.txt"]
    statuses(*command)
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
    decode = ["decode", *STREAMS, "--into", "out", "--format", "hdr"]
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
    assert len(list(Path("archive").iterdir())) == 30


def test_a_pair_that_a_kill_left_half_in_place_is_made_again(cubes, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.02)
    statuses(*ENCODE), statuses("decode", "archive", "--into", "out")
    Path("out/a.hdr").unlink()
    files.lock_of(Path("out/a.hdr")).mkdir(), files.scratch_for(Path("out/a.hdr")).mkdir()
    assert statuses("decode", "archive", "--into", "out") == ["done", "skipped", "skipped"]
    assert np.array_equal(cppca.read("out/a.hdr"), cubes[0])
    assert [path.name for path in Path("out").glob(".*")] == [".cppca-journal"]


def test_a_rerun_knows_its_streams_without_encoding_them(monkeypatch):
    """Another processor would give other bytes."""
    statuses(*ENCODE, "--snr", "30")
    monkeypatch.delattr(conversions, "encode_file")
    assert statuses(*ENCODE, "--snr", "30") == ["skipped"] * 3
    assert sorted(Path("archive").iterdir()) == list(map(Path, STREAMS))


def test_a_changed_header_is_another_input():
    statuses(*ENCODE)
    with Path("a.hdr").open("a") as header:
        header.write("data ignore value = 7\n")
    assert statuses(*ENCODE) == ["failed", "skipped", "skipped"]


def test_with_no_journal_a_decoded_file_is_made_again_and_compared():
    decode = ["decode", "archive", "--into", "out", "--format", "npy"]
    statuses(*ENCODE, "--snr", "30"), statuses(*decode)
    Path("out/.cppca-journal").write_text('["a.npy", "cut sh')
    np.save("out/c.v2.npy", np.load("out/c.v2.npy") + 1)
    assert statuses(*decode) == ["skipped", "skipped", "failed"]


def tree(folder):
    paths = (path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))
    return {path for path in paths if ".zarr/" not in path and ".cppca-" not in path}


@pytest.mark.parametrize("arguments", ["in", "in/*", "in/*/*"])
def test_a_tree_of_mixed_products_goes_in_is_verified_and_comes_back(cubes, arguments):
    products = ["2023/x.tif", "2024/x.tif", "2024/x.nc", "2024/x.dat", "2024/y.zarr", "2024/z.hdr"]
    for number, name in enumerate(products):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        cppca.write(f"in/{name}", cubes[0] + number)
    Path("in/2024/z.img").rename("in/2024/z")
    wanted = tree("in")
    Path("in/2023/notes.txt").write_text("Cloudy.")
    np.save("in/2023/wavelengths.npy", np.arange(12))
    found = statuses("encode", *map(str, Path().glob(arguments)), "--into", "archive")
    assert found == ["done"] * 6 + ["ignored"] * 2
    assert statuses("info", "archive", "--verify") == ["done"] * 6
    assert statuses("decode", "archive", "--into", "out") == ["done"] * 6
    assert tree("out") == wanted
    for number, name in enumerate(products):
        assert np.array_equal(cppca.read(f"out/{name}"), cubes[0] + number)


def test_a_walk_stacks_numbered_images_and_avoids_its_outputs_and_loops(cubes):
    Path("bands").mkdir(), Path("bands/loop").symlink_to("..")
    for band in range(3):
        cppca.write(f"bands/b{band}.tif", cubes[0][..., band : band + 1])
    assert statuses("encode", ".", "--into", "archive") == ["done"] * 4
    assert np.array_equal(cppca.decode("archive/bands.cppca"), cubes[0][..., :3])
    cppca.write("a.nc", cubes[1])
    assert sorted(statuses("encode", ".", "--into", "archive")) == ["done"] + ["skipped"] * 4
    assert cppca.info("archive/a.nc.cppca")["source"] == "a.nc"


def test_streams_of_one_source_keep_their_own_names_and_none_leaves_the_folder(cubes):
    for name in ("one", "two"):
        cppca.encode_file("c.v2.npy", f"{name}.cppca")
    cube = cppca.read("c.v2.npy")
    cube.files = (SimpleNamespace(name="../escaped.npy", suffix=".npy"),)
    Path("three.cppca").write_bytes(cppca.encode(cube))
    statuses("decode", "one.cppca", "two.cppca", "three.cppca", "--into", "out")
    assert {"c.v2.npy", "two.npy"} < tree("out")
    assert not Path("escaped.npy").exists()


def test_a_path_that_goes_up_is_mirrored_inside_the_folder(cubes, monkeypatch):
    for folder in ("here/mine", "there"):
        Path(folder).mkdir(parents=True)
        cppca.write(f"{folder}/x.npy", cubes[0])
    monkeypatch.chdir("here")
    statuses("encode", "mine", "../there", "--into", "archive")
    assert {"here/mine/x.cppca", "there/x.cppca"} < tree("archive")


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_side_files_are_no_products_and_a_tree_may_hold_its_own_streams(cubes):
    Path("in").mkdir()
    cppca.write("in/x.hdr", cubes[0]), cppca.write("in/y.tif", cubes[1])
    for name in ("x.sta", "x.txt", "y.tif.aux.xml", "y.png", ".hidden"):
        Path("in", name).write_text("<PAMDataset/>")
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open("in/y.tif", "r+") as dataset:
        dataset.build_overviews([2])
    assert Path("in/y.tif.ovr").exists()
    assert [s for s in statuses("encode", "in", "--into", "in") if s != "ignored"] == ["done"] * 2
    assert sorted(Path("in").glob("*.cppca")) == [Path("in/x.cppca"), Path("in/y.cppca")]
    assert statuses("encode", "in", "--into", "in").count("skipped") == 2


def test_an_archive_of_release_2_is_still_known_by_its_journal(cubes):
    Path("archive").mkdir()
    Path("archive/c.v2.cppca").write_bytes(cppca.encode(cubes[2]))  # It records no source.
    command = ["encode", "c.v2.npy", "--into", "archive"]
    assert statuses(*command) == ["failed"]
    source, stream = (digest_files([Path(name)]) for name in ("c.v2.npy", "archive/c.v2.cppca"))
    options = hashlib.sha256(b'{"seed": 0}').hexdigest()
    Path("archive/.cppca-journal").write_text(json.dumps(["c.v2.cppca", source, options, stream]))
    assert statuses(*command) == ["skipped"]
