"""The GPU path, on a strict array namespace that rounds products as TF32 does."""

import sys
from types import SimpleNamespace

import array_api_strict as xp
import numpy as np
import pytest

import cppca
from cppca.recovery.adaptive import device


@pytest.fixture
def gpu(monkeypatch):
    """Stands in for CuPy 14 with TF32 on. Gives the precisions of the products made on it."""
    array, seen = type(xp.asarray(0)), set()
    exact = array.__matmul__

    def rounded(factor):
        seen.add(factor.dtype)
        if factor.dtype != xp.float32:
            return factor
        values = np.from_dlpack(factor.to_device(xp.Device("CPU_DEVICE")))
        fractions, exponents = np.frexp(values)
        return xp.asarray(
            np.ldexp(np.round(fractions * 2048) / 2048, exponents), device=factor.device
        )

    monkeypatch.setattr(array, "__matmul__", lambda a, b: exact(rounded(a), rounded(b)))
    cuda = SimpleNamespace(is_available=lambda: True, Device=lambda: xp.Device("device1"))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="14.0.1", cuda=cuda))
    monkeypatch.setitem(sys.modules, "array_api_compat.cupy", xp)
    host = xp.Device("CPU_DEVICE")
    monkeypatch.setattr(
        device.array_api_compat,
        "to_device",
        lambda t, _: t.to_device(host) if isinstance(t, array) else t,
    )
    return seen


@pytest.fixture(scope="module")
def cube():
    """Two materials that vary smoothly, far over their noise, with some columns repeated."""
    rng = np.random.default_rng(0)
    shares = rng.normal(size=(36, 36, 10)).cumsum(axis=0).cumsum(axis=1) * 0.4 ** np.arange(10)
    spectra = rng.normal(size=(2, 10, 24))
    cube = np.concatenate([shares[:, :20] @ spectra[0], 30 + shares[:, 20:] @ spectra[1]], axis=1)
    cube += 0.02 * rng.normal(size=cube.shape)
    cube[:, 1::4] = cube[:, ::4]
    return cube


@pytest.mark.parametrize("case", ["image", "stream", "samples", "few measurements"])
def test_a_gpu_with_tf32_does_as_well_as_the_cpu(gpu, cube, snr, case):
    cube = cube.reshape(-1, 24) if case == "samples" else cube
    source = cppca.project(cube, subrate=0.1 if case == "few measurements" else 0.5)
    source = cppca.encode(source) if case == "stream" else source
    on_cpu, on_gpu = (
        snr(cube, cppca.reconstruct(source, method="adaptive", device=name))
        for name in ("cpu", "cuda")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.1)
    assert on_gpu > snr(cube, cppca.reconstruct(source)) + 0.5
    assert gpu == {xp.float64}


def test_an_unknown_device_is_refused(cube):
    with pytest.raises(cppca.InputError, match="'cpu' or 'cuda'"):
        cppca.reconstruct(cppca.project(cube), method="adaptive", device="gpu")


def test_cuda_says_what_is_missing(monkeypatch):
    for library in ("cupy", "torch"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(cppca.MissingExtraError, match="CuPy or PyTorch"):
        device.find_device("cuda")
    without_gpu = SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: False))
    monkeypatch.setitem(sys.modules, "torch", without_gpu)
    with pytest.raises(cppca.InputError, match="no GPU was found by torch"):
        device.find_device("cuda")
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="13.6.0"))
    with pytest.raises(cppca.MissingExtraError, match=r"13\.6\.0 is too old\. Install CuPy 14"):
        device.find_device("cuda")
