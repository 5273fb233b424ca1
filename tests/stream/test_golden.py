import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cppca

GOLDEN = Path(__file__).parents[1] / "golden"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
with np.load(GOLDEN / "originals.npz") as archive:
    ORIGINALS = dict(archive)
with np.load(GOLDEN / "decoded.npz") as archive:
    DECODED = dict(archive)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_version_1_stream_opens_whole(name):
    cube, original = cppca.read(GOLDEN / f"{name}.cppca"), ORIGINALS[name]
    assert cube.metadata == cppca.Metadata.from_json(
        json.dumps(EXPECTED[name]["metadata"]), bands=cube.shape[2]
    )
    result = cppca.compare(np.ma.masked_where(original.astype(float) == -9999, original), cube)
    assert (result.n_lost, result.n_invented) == (0, 0)
    assert result.snr > EXPECTED[name]["snr"] - 0.5


@pytest.mark.parametrize("name", EXPECTED)
def test_a_version_1_stream_decodes_to_the_samples_that_its_release_gave(name):
    path, pinned, original = GOLDEN / f"{name}.cppca", DECODED[name], ORIGINALS[name]
    decoded = cppca.decode(path)
    assert (decoded.shape, decoded.dtype) == (pinned.shape, pinned.dtype)
    valid = np.isfinite(original) & (original.astype(float) != -9999)
    assert np.array_equal(decoded[~valid], pinned[~valid], equal_nan=True)
    drift, error = (
        np.std(cube[valid] - pinned[valid].astype(float)) for cube in (decoded, original)
    )
    # With fewer measurements than bands the samples are estimates, which a release may improve.
    assert drift <= error * (0.05 if cppca.info(path)["subrate"] == 1 else 0.25)


def test_a_version_1_prior_opens_whole():
    prior = cppca.load_prior(GOLDEN / "site.prior")
    assert np.array_equal(prior.axes, ORIGINALS["prior_axes"])
    assert np.array_equal(prior.variances, ORIGINALS["prior_variances"])
    assert (prior.n_pixels, prior.wavelengths[-1]) == (900, 2500)


def test_every_processor_and_thread_count_reads_the_same_integers(tmp_path):
    program = """
import hashlib, sys
import numpy, cppca
from cppca.stream.v1.setup import SymbolReader
digest, run = hashlib.sha256(), SymbolReader._run
def recorded(*arguments):
    digest.update((values := run(*arguments)).tobytes())
    return values
SymbolReader._run = recorded
numpy.save(sys.argv[2], cppca.reconstruct(sys.argv[1], jobs=1))
print(digest.hexdigest())
"""
    stream = GOLDEN / "blind.cppca"
    intel = platform.machine().lower() in ("x86_64", "amd64")
    cores = ("Nehalem", "Sandybridge", "Haswell") if intel else ("ARMV8", "CORTEXA57")
    digests = set()
    for threads, core in enumerate(cores, start=1):
        settings = {"OPENBLAS_CORETYPE": core, "OPENBLAS_NUM_THREADS": str(threads)}
        command = [sys.executable, "-c", program, stream, tmp_path / "out.npy"]
        digests.add(subprocess.check_output(command, env=os.environ | settings))
        assert np.allclose(np.load(tmp_path / "out.npy"), cppca.reconstruct(stream), atol=0.05)
    assert len(digests) == 1
