"""Streams at an address: on a server of our own, and in fsspec's memory."""

import io
import pickle
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import xarray
from click.testing import CliRunner

import cppca
from cppca.cli import main


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        path = Path(self.translate_path(self.path))
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (asked and self.server.has_ranges and path.is_file()):
            self.server.sent += path.stat().st_size if path.is_file() else 0
            return super().do_GET()
        data = path.read_bytes()[int(asked[1]) : int(asked[2]) + 1]
        self.server.sent += len(data)
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.has_ranges, server.sent = True, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_window_fetches_little_or_else_the_file_once(server, has_ranges):
    cube = np.random.default_rng(0).integers(0, 256, (1280, 128, 8), np.uint8)
    size, server.has_ranges = cppca.encode_file(cube, "s.cppca").n_bytes, has_ranges
    address = f"{server.url}/s.cppca?signature=a/b.c"
    assert np.array_equal(cppca.decode(address, rows=(700, 702)), cube[700:702])
    assert server.sent < 0.07 * size if has_ranges else server.sent == size


def test_every_reader_of_streams_takes_an_address(server, small):
    Path("deep/er").mkdir(parents=True)
    cppca.write("a b.npy", cube := small[:20, :30, :8])
    cppca.encode_file("a b.npy", "deep/er/a b.cppca")
    address = f"{server.url}/deep/er/a%20b.cppca"
    assert cppca.info(address, verify=True) == cppca.info("deep/er/a b.cppca", verify=True)
    assert np.array_equal(pickle.loads(pickle.dumps(cppca.read(address))), cube)
    with xarray.open_dataset(address) as dataset:
        assert np.array_equal(dataset.cube, cube)
    for arguments in (
        ["info", address],
        ["decode", address, "out.hdr"],
        ["quicklook", address, "out.png"],
        ["decode", address, "--into", "one"],
        ["compare", "a b.npy", address],
        ["encode", address, "again.cppca"],
        ["detect", address, "scores.hdr"],
        ["fit", address, "a.model"],
        ["learn", address, "-o", "a.prior"],
    ):
        done = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert done.exit_code == 0, done.output
    for name in ("out.hdr", "one/a b.npy", "again.cppca"):
        assert np.array_equal(cppca.read(name), cube)


def test_a_quicklook_of_a_real_scene_fetches_little(server, scene):
    cube = scene("pavia_university")
    size = cppca.encode_file(cube, "s.cppca").n_bytes
    picture = cppca.quicklook(f"{server.url}/s.cppca")
    assert server.sent < 0.01 * size
    assert np.abs(picture - cppca.quicklook(cube).astype(int)).mean() < 12


def test_an_address_that_cannot_work_gets_one_error(server, small):
    with pytest.raises(cppca.FileError, match=r"missing.cppca: FileNotFound"):
        cppca.decode(f"{server.url}/missing.cppca")
    with pytest.raises(cppca.InputError, match="Only a stream"):
        cppca.read(f"{server.url}/scene.tif")
    with pytest.raises(cppca.InputError, match="Only a stream"):
        cppca.write("memory://scene.hdr", small)
    done = CliRunner().invoke(main, ["decode", "a.cppca", "--into", "memory://folder"])
    assert (done.exit_code, "Only a stream" in done.stderr) == (1, True)
    with pytest.raises(cppca.FileError, match="nonesuch"):
        cppca.info("nonesuch://scene.cppca")


def test_a_stream_is_written_to_an_address_or_after_what_a_file_holds(small, tmp_path):
    cube, address = small[:9], f"memory://{tmp_path.name}/s.cppca"
    cppca.encode_file(cube, address)
    with pytest.raises(cppca.FileError, match="overwrite"):
        cppca.encode_file(cube, address)
    assert np.array_equal(cppca.decode(address), cube)

    class Pipe(io.RawIOBase):
        data = b"before"

        def write(self, data):
            self.data += data[:1000]
            return len(data[:1000])

    cppca.encode_file(cube, pipe := Pipe(), subrate=0.5)
    assert pipe.data == b"before" + cppca.encode(cube, subrate=0.5)
    with pytest.raises(cppca.InputError, match="'wb'"):
        cppca.encode_file(cube, io.StringIO())


def test_lines_are_recorded_at_an_address(small, tmp_path):
    address = f"memory://{tmp_path.name}/pass.cppca"
    layout = ["--columns", "90", "--bands", "40", "--dtype", "int16", "--interleave", "bip"]
    done = CliRunner().invoke(main, ["stream", "-", address, *layout], small[:20].tobytes())
    assert done.exit_code == 0, done.output
    assert np.array_equal(cppca.decode(address), small[:20])
