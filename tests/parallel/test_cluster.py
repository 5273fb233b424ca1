"""The Dask path, on two real worker processes."""

import json
import os
import signal
import subprocess
import sys
import time

import dask.array
import numpy as np
import pytest
from distributed import Client, LocalCluster

import cppca
from cppca.files import atomic_outputs
from cppca.parallel import start_workers

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(host="127.0.0.1", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A cube on disk, and what the local path makes of it."""
    cube, path = cppca.synthetic_scene(600, 150, 24), tmp_path_factory.mktemp("cube") / "cube.hdr"
    cppca.write(path, cube)
    data = cppca.encode(path, subrate=0.4)
    return np.asarray(cube), path, data, cppca.decode(data)


def test_workers_make_the_same_stream_from_a_file_or_an_array(client, job):
    values, path, data, _ = job
    assert cppca.encode(path, subrate=0.4, scheduler=client) == data
    local = cppca.encode(values, bits_per_sample=0.5)
    assert cppca.encode(values, bits_per_sample=0.5, scheduler=client) == local


def test_dask_arrays_go_in_and_come_out(client, job):
    values, _, data, decoded = job
    lazy = dask.array.from_array(values, (130, 100, 10))
    local = cppca.encode(lazy, snr=35)
    assert cppca.encode(lazy, snr=35, scheduler=client) == local
    assert 35 < cppca.compare(values, local).snr < 35.6
    assert np.array_equal(client.compute(cppca.DecodedCube(data).to_dask()).result(), decoded)
    assert np.array_equal(cppca.decode(data, scheduler=client), decoded)


@pytest.mark.parametrize("name", ["out.zarr", "out.hdr", "out.tif"])
def test_the_commands_take_a_scheduler(client, job, tmp_path, name):
    (tmp_path / "in.cppca").write_bytes(job[2])
    command = ["decode", "in.cppca", name, "--scheduler", client.scheduler.address]
    subprocess.run([sys.executable, "-m", "cppca", *command], cwd=tmp_path, check=True)
    assert np.array_equal(cppca.read(tmp_path / name), job[3])


def test_the_workers_share_many_files(client, job, tmp_path, start):
    names = [f"part{number}.npy" for number in range(4)]
    for name, part in zip(names, np.split(job[0][:80], 4), strict=True):
        np.save(tmp_path / name, part)
    flags = ["--into", "archive", "--json", "--scheduler", client.scheduler.address]

    def n_tasks():
        return client.run(lambda dask_worker: dask_worker.state.executed_count)

    before = n_tasks()
    summary = json.loads(start("encode", *names, "missing.npy", *flags).communicate()[0])
    assert (summary["done"], summary["failed"]) == (4, 1)
    assert sum(n_tasks().values()) - sum(before.values()) >= 5
    assert (tmp_path / "archive" / "part1.cppca").read_bytes() == cppca.encode(tmp_path / names[1])


def test_no_task_writes_into_an_output_that_was_abandoned(client, tmp_path):
    def write(folder, number):
        time.sleep(0.3 * bool(number))
        folder.mkdir(parents=True, exist_ok=True)

    def interrupted():
        with (
            atomic_outputs([tmp_path / "out.zarr"], folder=True) as (folder,),
            start_workers(1, client.scheduler.address) as workers,
        ):
            results = workers.spread(write, folder, range(20))
            next(results)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    time.sleep(0.5)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_leaves_no_partial_folder(client, job, tmp_path, start):
    cppca.encode_file(np.tile(job[0], (4, 1, 1)), tmp_path / "in.cppca")
    process = start("decode", "in.cppca", "out.zarr", "--scheduler", client.scheduler.address)
    while not list(tmp_path.glob(".*.partial/*/cube/0*")):
        assert process.poll() is None
        time.sleep(0.002)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 128 + signal.SIGINT
    time.sleep(0.5)
    assert [path.name for path in tmp_path.iterdir()] == ["in.cppca"]


def test_a_worker_lost_mid_run_loses_nothing(client, job, tmp_path):
    _, path, data, decoded = job

    def killer():
        client.wait_for_workers(2)
        victims = list(client.run(os.getpid).values())[:1]
        return victims, lambda *_: victims and os.kill(victims.pop(), signal.SIGKILL)

    victims, kill = killer()
    assert cppca.encode(path, subrate=0.4, scheduler=client, progress=kill) == data
    assert not victims
    victims, kill = killer()
    cppca.decode_file(data, tmp_path / "out.hdr", scheduler=client, progress=kill)
    assert not victims
    assert np.array_equal(cppca.read(tmp_path / "out.hdr"), decoded)
