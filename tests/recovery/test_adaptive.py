import sys
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pytest

import cppca
from cppca.recovery.adaptive import runs
from cppca.recovery.adaptive.device import Device, find_device


def landscape(n_rows=48, n_columns=48, n_bands=32):
    """Twelve spectra with abundances that vary smoothly, and a little noise."""
    rng = np.random.default_rng(0)
    abundances = rng.normal(size=(n_rows + 16, n_columns + 16, 12))
    for axis in (0, 1, 0, 1):
        abundances = np.lib.stride_tricks.sliding_window_view(abundances, 5, axis).mean(axis=-1)
    spectra = rng.normal(size=(12, n_bands)) * 0.75 ** np.arange(12)[:, None]
    cube = abundances[:n_rows, :n_columns] @ spectra
    return 5 + cube + 0.002 * rng.normal(size=cube.shape)


def errors(cube, source):
    """Each pixel's squared error under `wiener` and under `adaptive`."""
    decoded = (cppca.reconstruct(source, method=method) for method in ("wiener", "adaptive"))
    return [np.nansum((spectra - cube) ** 2, axis=-1) for spectra in decoded]


def gain(cube, source):
    """dB over `wiener`."""
    wiener, adaptive = errors(cube, source)
    return 10 * np.log10(wiener.sum() / adaptive.sum())


def test_neighbours_reveal_what_a_pixel_did_not_measure():
    cube = landscape()
    assert gain(cube, cppca.project(cube, subrate=0.2)) > 6


def test_shuffled_pixels_lose_next_to_nothing():
    cube = np.random.default_rng(1).permutation(landscape().reshape(-1, 32)).reshape(48, 48, 32)
    assert gain(cube, cppca.project(cube, subrate=0.2)) > -0.2


def test_samples_of_several_materials_gain_without_a_layout():
    rng = np.random.default_rng(0)
    materials = [
        4 * rng.normal(size=32) + rng.normal(size=(1000, 3)) @ rng.normal(size=(3, 32))
        for _ in range(4)
    ]
    samples = rng.permutation(np.concatenate(materials)) + 0.05 * rng.normal(size=(4000, 32))
    assert gain(samples, cppca.project(samples, subrate=0.25)) > 3


def test_repeated_pixels_pool_their_measurements():
    cube = np.random.default_rng(0).normal(size=(40, 40, 32))
    cube[:, 1::4] = cube[:, ::4]
    wiener, adaptive = errors(cube, cppca.project(cube, subrate=0.6))
    assert adaptive[:, ::4].sum() < 0.08 * wiener[:, ::4].sum()
    assert adaptive[:, 2::4].sum() < 1.1 * wiener[:, 2::4].sum()


def test_a_corrupt_pixel_is_no_worse_and_spoils_no_neighbour():
    cube = landscape()
    cube[20, 20] += 20 * np.random.default_rng(1).normal(size=32)
    wiener, adaptive = errors(cube, cppca.project(cube, subrate=0.3))
    assert adaptive[20, 20] < 1.02 * wiener[20, 20]
    wiener[20, 20] = adaptive[20, 20] = 0
    assert adaptive[18:23, 18:23].sum() < wiener[18:23, 18:23].sum()


def test_runs_of_rows_leave_no_seam():
    cube = landscape(640, 64, 16)
    _, adaptive = errors(cube, cppca.project(cube, subrate=0.3))
    rows = adaptive.mean(axis=1)[2:-2]
    assert rows.max() < 1.6 * np.median(rows)


def test_tiles_leave_no_seam(monkeypatch):
    monkeypatch.setattr(runs, "_TILE_SAMPLES", 40 * 40 * 16)
    cube = landscape(80, 80, 16)
    _, adaptive = errors(cube, cppca.project(cube, subrate=0.3))
    assert adaptive[39:41].mean() < 1.15 * adaptive[2:-2].mean()
    assert adaptive[:, 39:41].mean() < 1.15 * adaptive[:, 2:-2].mean()


def test_missing_pixels_stay_missing_and_mislead_no_neighbour():
    cube = landscape()
    cube[np.random.default_rng(1).random((48, 48)) < 0.3] = np.nan
    measurements = cppca.project(cube, subrate=0.2)
    decoded = cppca.reconstruct(measurements, method="adaptive")
    np.testing.assert_array_equal(np.isnan(decoded), np.isnan(cube))
    assert gain(cube, measurements) > 4


def test_a_camera_with_noise_and_an_uneven_pattern_gains():
    cube, rng = landscape(), np.random.default_rng(1)
    matrices = rng.normal(size=(40, 32, 8))
    assignment = np.minimum(rng.geometric(0.08, (48, 48)), 40) - 1
    values = np.einsum("rcb,rcbk->rck", cube, matrices[assignment])
    values += 0.1 * rng.normal(size=values.shape)
    assert gain(cube, cppca.Measurements(values, matrices, assignment, noise_variance=0.01)) > 3


@pytest.mark.parametrize(("scale", "offset"), [(1e-20, 0), (1e20, 0), (1, 1e6)])
def test_units_do_not_matter(scale, offset):
    cube = landscape(32, 32)
    moved = cube * scale + offset
    expected = gain(cube, cppca.project(cube, subrate=0.2))
    assert gain(moved, cppca.project(moved, subrate=0.2)) == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 3, 32), {"subrate": 0.3}),
        ((10, 10, 32), {"subrate": 0.3}),
        ((1, 200, 32), {"subrate": 0.3}),
        ((200, 1, 32), {"subrate": 0.3}),
        ((30, 30, 4), {"subrate": 0.5}),
        ((30, 30, 32), {"subrate": 0.01}),
        ((30, 30, 32), {"subrate": 0.3, "n_partitions": 1}),
        ((30, 30, 32), {"subrate": 0.3, "n_partitions": 6}),
    ],
)
def test_small_problems_are_about_as_good_as_wiener(shape, options):
    cube = landscape(*shape)
    assert gain(cube, cppca.project(cube, **options)) > -0.3


@pytest.mark.parametrize(("rank", "subrate"), [(0, 0.3), (3, 0.5), (32, 1.0)])
def test_what_the_measurements_determine_comes_back_exactly(rank, subrate):
    rng = np.random.default_rng(0)
    cube = np.arange(32) + rng.normal(size=(30, 30, rank)) @ rng.normal(size=(rank, 32))
    decoded = cppca.reconstruct(cppca.project(cube, subrate=subrate), method="adaptive")
    np.testing.assert_allclose(decoded, cube, atol=1e-3)


def test_the_result_is_the_same_every_time():
    measurements = cppca.project(landscape(), subrate=0.2)
    first, second = (cppca.reconstruct(measurements, method="adaptive", jobs=n) for n in (1, 2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("prior", [None, "self"])
@pytest.mark.parametrize("goal", [{"subrate": 0.2}, {"snr": 20}, {"bits_per_sample": 0.1}])
def test_streams_of_a_real_scene_lose_nothing(scene, goal, prior):
    cube = scene("cuprite")
    assert gain(cube, cppca.encode(cube, prior=prior, **goal)) > -0.1


@pytest.mark.parametrize(("name", "least"), [("samson", 3.0), ("salinas_a", -0.1)])
def test_real_scenes_gain(scene, name, least):
    cube = scene(name)
    assert gain(cube, cppca.project(cube, subrate=0.1)) > least


@pytest.mark.parametrize("options", [{"subrate": 0.03}, {"subrate": 0.2, "prior": "self"}])
def test_one_random_measurement_of_a_smooth_scene_is_stable(scene, options):
    cube = scene("cave_chart_toy")
    assert gain(cube, cppca.project(cube, **options)) > 1


def test_labelled_anomalies_are_no_worse_than_with_wiener(scene, shared):
    cube = scene("hydice_urban")
    with np.load(shared / "scenes" / "hydice_urban.npz") as archive:
        anomalies = archive["labels"] > 0
    wiener, adaptive = errors(cube, cppca.project(cube, subrate=0.3))
    assert adaptive[anomalies].sum() <= wiener[anomalies].sum()


@pytest.mark.parametrize("shape", [(32, 32, 32), (1024, 32)])
def test_the_same_code_runs_on_a_strict_array_api_device(monkeypatch, shape):
    cube = landscape(32, 32).reshape(shape)
    stream = cppca.encode(cube, subrate=0.25)
    expected = cppca.decode(stream, method="adaptive")
    handles = (array_api_strict.Device(name) for name in ("device1", "CPU_DEVICE"))
    devices = {"cuda": Device(array_api_strict, *handles)}
    monkeypatch.setattr(runs, "find_device", devices.__getitem__)
    decoded = cppca.decode(stream, method="adaptive", device="cuda")
    np.testing.assert_allclose(decoded, expected, atol=1e-3)


def test_an_unknown_device_is_refused():
    with pytest.raises(cppca.InputError, match="'cpu' or 'cuda'"):
        cppca.reconstruct(cppca.project(landscape(8, 8)), method="adaptive", device="gpu")


def test_cuda_says_what_is_missing(monkeypatch):
    for library in ("cupy", "torch"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(cppca.MissingExtraError, match="CuPy or PyTorch"):
        find_device("cuda")
    without_gpu = SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: False))
    monkeypatch.setitem(sys.modules, "torch", without_gpu)
    with pytest.raises(cppca.InputError, match="no GPU was found by torch"):
        find_device("cuda")
