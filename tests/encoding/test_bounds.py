"""Lossless and bounded streams, through every interface."""

import subprocess
import sys

import numpy as np
import pytest
import xarray

import cppca
from cppca.encoding.exact import design
from cppca.formats.arrays import as_cube


def by_lines(cube, **options):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, **options)
    return b"".join(map(encoder.push, cube)) + encoder.finish()


def largest_errors(cube, data, **options):
    return np.abs(cppca.decode(data, **options).astype(float) - cube).max(axis=(0, 1))


@pytest.mark.parametrize("encode", [cppca.encode, by_lines])
@pytest.mark.parametrize("bound", [None, 0, 3, 2.5, np.arange(40) % 5 * 4])
def test_the_bound_holds_and_is_used(small, encode, bound):
    for cube in (small, small / np.float32(0.9)):
        errors = largest_errors(cube, encode(cube, max_error=bound))
        assert (errors <= (0 if bound is None else bound)).all()
        assert errors.max() >= 0.75 * np.max(0 if bound is None else bound)


@pytest.mark.parametrize("encode", [cppca.encode, by_lines])
def test_each_band_can_be_bounded_by_its_noise(small, encode):
    noise = np.where(np.arange(40) % 2, 400, 150)
    cube = small + np.random.default_rng(0).normal(size=small.shape) * noise
    assert largest_errors(cube, encode(cube, max_error="noise")) == pytest.approx(noise, rel=0.25)


@pytest.mark.parametrize("method", ["classic", "adaptive"])
def test_every_method_keeps_the_guarantee(small, method):
    assert largest_errors(small, cppca.encode(small, max_error=2), method=method).max() == 2


def test_everything_downstream_takes_a_bounded_stream(small, tmp_path):
    cppca.encode_file(small, path := tmp_path / "s.cppca", max_error=2)
    whole, pixels = cppca.decode(path), small.reshape(-1, 40)
    window = cppca.decode(path, rows=(20, 50), columns=(5, 9), bands=[7, 2])
    assert np.array_equal(window, whole[20:50, 5:9][..., [7, 2]])
    assert np.array_equal(cppca.reconstruct(path), whole)
    assert np.array_equal(cppca.DecodedCube(path).to_dask().compute(), whole)
    with xarray.open_dataset(path) as dataset:
        assert np.array_equal(dataset.cube[60:], whole[60:])
    variances = np.linalg.eigvalsh(np.cov(pixels.T))[::-1][:5]
    assert cppca.principal_components(path).variances[:5] == pytest.approx(variances, rel=0.02)
    assert cppca.learn_prior(path).variances[:5] == pytest.approx(variances, rel=0.02)


@pytest.mark.parametrize("options", [{}, {"snr": 30}, {"subrate": 0.3}])
def test_companions_travel_exactly_and_a_mask_marks_samples(small, snr, options):
    rows, columns = np.indices(small.shape[:2])
    values = np.where((rows < 9)[..., None], np.random.default_rng(0).permutation(small), small)
    arrays = {
        "mask": cppca.Companion((rows >= 9).astype("u1"), ("rows", "cols"), {"validity": "mask"}),
        "latitude": cppca.Companion(
            50 - rows / 97 + columns / 913, ("rows", "cols"), {"units": "°"}
        ),
        "table": cppca.Companion(np.arange(70000, dtype=">i4")[::-1], ("entry",)),
    }
    cube = as_cube(values)
    cube.companions = arrays
    decoded = cppca.DecodedCube(cppca.encode(cube, **options))
    assert list(decoded.companions) == list(arrays)
    for name, companion in decoded.companions.items():
        assert (companion.dims, companion.attributes) == (
            arrays[name].dims,
            arrays[name].attributes,
        )
        assert np.array_equal(companion.values[:], arrays[name].values)
        assert np.array_equal(companion.values[5:7], arrays[name].values[5:7])
    assert np.array_equal(decoded[:9], values[:9])
    assert snr(small[9:], decoded[9:]) > 29.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": -1}, "not negative"),
        ({"max_error": float("nan")}, "not negative"),
        ({"max_error": "tiny"}, "'noise'"),
        ({"max_error": True}, "max_error is True"),
        ({"max_error": [1, 2]}, "2 numbers for 40 bands"),
        ({"max_error": 1, "snr": 30}, "choose one"),
        ({"max_error": 0, "subrate": 0.5}, "choose one"),
        ({"max_error": 1, "bits_per_sample": 1}, "choose one"),
        ({"design": "best"}, "smooth"),
    ],
)
def test_nonsense_is_refused(small, options, message):
    with pytest.raises(cppca.InputError, match=message):
        cppca.encode(small, **options)


def test_measurements_take_no_bound(small):
    with pytest.raises(cppca.InputError, match="measurements do not"):
        cppca.encode(cppca.project(small), max_error=1)


def test_sensing_and_recovery_never_load_the_compiler():
    program = """
import sys, cppca
m = cppca.project(cppca.synthetic_scene(30, 30, 20), subrate=0.3)
for method in ("classic", "wiener", "adaptive"):
    cppca.reconstruct(m, method=method)
print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.parametrize("max_error", [0, 20])
def test_fill_far_from_the_scene_costs_next_to_nothing(max_error):
    cube = np.asarray(cppca.synthetic_scene(96, 160, 120, seed=1))
    filled = cube.copy()
    filled[:, 100:] = cube.max(axis=(0, 1))
    sizes = [len(cppca.encode(part, max_error=max_error)) for part in (filled, cube[:, :100])]
    assert sizes[0] < 1.02 * sizes[1]


@pytest.mark.parametrize("max_error", [0, 2])
def test_running_the_coder_on_part_of_the_sample_costs_next_to_nothing(monkeypatch, max_error):
    cube = np.asarray(cppca.synthetic_scene(112, 100, 150, seed=2))
    usual = cppca.encode(cube, max_error=max_error)
    monkeypatch.setattr(design, "_RUN_PIXELS", cube.size)
    thorough = cppca.encode(cube, max_error=max_error)
    assert usual != thorough
    assert len(usual) < 1.005 * len(thorough)
