import pickle

import numpy as np
import pytest

import cppca
from cppca.recovery import Scene
from cppca.recovery.adaptive import plan
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.strips import join


def landscape(n_rows=48, n_columns=48, n_bands=32):
    """Twelve spectra with abundances that vary smoothly, and a little noise."""
    rng = np.random.default_rng(0)
    abundances = rng.normal(size=(n_rows + 16, n_columns + 16, 12))
    for axis in (0, 1, 0, 1):
        abundances = np.lib.stride_tricks.sliding_window_view(abundances, 5, axis).mean(axis=-1)
    spectra = rng.normal(size=(12, n_bands)) * 0.75 ** np.arange(12)[:, None]
    cube = abundances[:n_rows, :n_columns] @ spectra
    return 5 + cube + 0.002 * rng.normal(size=cube.shape)


def camera(cube, matrices, assignment=None, noise=0.0):
    masks = matrices if assignment is None else matrices[assignment]
    values = np.einsum("rcb,rcbk->rck", cube, masks)
    values += noise * np.random.default_rng(2).normal(size=values.shape)
    return cppca.Measurements(values, matrices, assignment, noise_variance=noise**2)


def aperture(shape, n_shots):
    """Pixel (row, column) lies behind code[row, column + band], once for each shot."""
    code = np.random.default_rng(0).integers(0, 2, (shape[0], shape[1] + shape[2] - 1, n_shots))
    return np.lib.stride_tricks.sliding_window_view(code, shape[2], axis=1).mT


def chart(size=40, n_bands=16):
    """Patches of smooth spectra under uneven light."""
    rng = np.random.default_rng(0)
    bumps = np.exp(-(((np.arange(n_bands) / n_bands - np.linspace(0, 1, 4)[:, None]) / 0.3) ** 2))
    rows, columns = np.indices((size, size))
    patches = (rng.random((size, size, 4)) @ bumps)[rows // 9, columns // 7]
    light = 1 + 0.3 * np.sin(rows / 7 + columns / 11)
    return patches * light[..., None] + 0.002 * rng.normal(size=patches.shape)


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
    assert gain(cube, cppca.project(cube, subrate=0.2)) > -0.1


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
    # A camera's own values are not screened for outliers.
    usual = cppca.project(landscape(), subrate=0.3)
    wiener, adaptive = errors(cube, camera(cube, usual.matrices, usual.assignment))
    assert adaptive[20, 20] <= 1.02 * wiener[20, 20]
    wiener[20, 20] = adaptive[20, 20] = 0
    assert adaptive[18:23, 18:23].sum() < wiener[18:23, 18:23].sum()


def test_runs_of_rows_leave_no_seam():
    cube = landscape(1280, 64, 16)
    _, adaptive = errors(cube, cppca.project(cube, subrate=0.3))
    rows = adaptive.mean(axis=1)[2:-2]
    assert rows.max() < 1.6 * np.median(rows)


def test_pixels_beyond_a_cut_between_models_are_no_worse_than_with_wiener():
    cube = landscape(96, 64)
    cube[45:] = cube[45:, :, ::-1] * 3
    wiener, adaptive = errors(cube, cppca.project(cube, subrate=0.4))
    assert adaptive[32:64].sum() < wiener[32:64].sum()


def test_tiles_leave_no_seam(monkeypatch):
    monkeypatch.setattr(plan, "_TILE_PIXELS", 40 * 40)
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
    assert gain(cube, camera(cube, matrices, assignment, noise=0.1)) > 3


@pytest.mark.parametrize(("n_shots", "least"), [(1, 1), (2, 6), (3, 6)])
def test_shifted_masks_gain(n_shots, least):
    cube = chart()
    assert gain(cube, camera(cube, aperture(cube.shape, n_shots))) > least


def test_a_matrix_for_each_pixel_does_as_well_as_one_for_each_shift():
    cube, (rows, columns) = chart(), np.indices((40, 40))
    shifts, assignment = aperture((1, 90, 16), 2)[0], (columns + 23 * rows) % 90
    shared, own = camera(cube, shifts, assignment), camera(cube, shifts[assignment])
    shared, own = (errors(cube, source)[1].sum() for source in (shared, own))
    assert shared == pytest.approx(own, rel=0.1)


@pytest.mark.parametrize(("n_shots", "least"), [(2, 20), (3, 25)])
def test_a_coded_aperture_recovers_a_real_scene(scene, snr, n_shots, least):
    cube = scene("cave_chart_toy")[64:192, 64:192].astype(float)
    measurements = camera(cube, aperture(cube.shape, n_shots))
    assert snr(cube, cppca.reconstruct(measurements, method="adaptive")) > least


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", ["one shot", "mosaic", "blocks", "stripes", "closed", "noisy"])
def test_no_camera_does_worse_than_with_wiener(kind, shuffled):
    cube, rng, (rows, columns) = chart(), np.random.default_rng(1), np.indices((40, 40))
    if shuffled:
        cube = rng.permutation(cube.reshape(-1, 16)).reshape(cube.shape)
    filters = np.exp(-((np.arange(16)[:, None] - 1.8 * rng.permutation(9)[:, None, None]) ** 2))
    masks, random = aperture(cube.shape, 2), rng.normal(size=(40, 16, 5))
    arguments = {
        "one shot": (masks[..., :1],),
        "mosaic": (filters, rows % 3 * 3 + columns % 3),
        "blocks": (random, rows // 8 * 5 + columns // 8),
        "stripes": (random, columns),
        "closed": (masks * (rng.random((40, 40, 1, 2)) < 0.7),),
        "noisy": (masks, None, 1.0),
    }
    assert gain(cube, camera(cube, *arguments[kind])) > -0.1


def test_a_correction_that_the_probes_do_not_bear_out_is_dropped(monkeypatch):
    def wild(self, strip, trust):
        return np.random.default_rng(0).normal(size=(strip.assignment.size, 16))

    monkeypatch.setattr(plan.JointEstimator, "spectra", wild)
    cube = chart()
    assert gain(cube, camera(cube, aperture(cube.shape, 2))) == pytest.approx(0, abs=0.01)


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
    assert gain(cube, cppca.project(cube, **options)) > -0.1


@pytest.mark.parametrize(("rank", "subrate"), [(0, 0.3), (3, 0.5), (32, 1.0)])
def test_what_the_measurements_determine_comes_back_exactly(rank, subrate):
    rng = np.random.default_rng(0)
    cube = np.arange(32) + rng.normal(size=(30, 30, rank)) @ rng.normal(size=(rank, 32))
    decoded = cppca.reconstruct(cppca.project(cube, subrate=subrate), method="adaptive")
    np.testing.assert_allclose(decoded, cube, atol=1e-3)


def test_what_a_sample_teaches_serves_a_large_scene_whatever_the_threads_or_window():
    cube = landscape(420, 200, 20)
    cube[:, :60] = np.nan
    measurements = cppca.project(cube, subrate=0.25)
    assert gain(cube, measurements) > 5
    whole = cppca.reconstruct(measurements, method="adaptive", jobs=1)
    np.testing.assert_array_equal(cppca.reconstruct(measurements, method="adaptive", jobs=3), whole)
    lazy = cppca.DecodedCube(measurements, method="adaptive", floats=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(lazy))[400:410], whole[400:410])


def test_a_material_that_the_sample_missed_is_no_worse_than_with_wiener():
    cube, rng = landscape(300, 300, 24), np.random.default_rng(1)
    cube[:12] = 5 + 0.05 * rng.normal(size=(12, 300, 2)) @ rng.normal(size=(2, 24))
    model = Gaussian(cube.mean(axis=(0, 1)), np.cov(cube.reshape(-1, 24).T))
    measurements = cppca.project(cube, subrate=0.4)
    strip = join([measurements.strip(index) for index in range(len(measurements.spans))])
    learned = plan.learn(Scene({0: range(300)}, 300, lambda _: strip, model, 0), "cpu", map)
    ((_, _, spectra),) = learned.tiles(plan.cropped(strip, np.s_[:12, :]), range(12))
    plain = model.filter(strip.projection).apply(strip).reshape(cube.shape)[:12]
    assert np.square(spectra - cube[:12]).sum() < 1.1 * np.square(plain - cube[:12]).sum()


@pytest.mark.parametrize("prior", [None, "self"])
@pytest.mark.parametrize("goal", [{}, {"snr": 20}, {"bits_per_sample": 0.1}])
def test_streams_of_a_real_scene_lose_nothing(scene, monkeypatch, goal, prior):
    cube, trained, train = scene("cuprite")[..., ::2], [], plan.train
    monkeypatch.setattr(plan, "train", lambda *a, **k: trained.append(a) or train(*a, **k))
    stream = cppca.encode(cppca.project(cube, subrate=0.2, prior=prior), **goal)
    assert gain(cube, stream) > (-0.1 if goal or prior else 0.5)
    assert trained


@pytest.mark.parametrize(("name", "least"), [("samson", 2.5), ("salinas_a", -0.1)])
def test_real_scenes_gain(scene, name, least):
    cube = scene(name)[..., ::2]
    assert gain(cube, cppca.project(cube, subrate=0.1)) > least


@pytest.mark.parametrize("options", [{"subrate": 0.03}, {"subrate": 0.2, "prior": "self"}])
def test_one_random_measurement_of_a_smooth_scene_is_stable(scene, options):
    cube = scene("cave_chart_toy")[:128, :128]
    assert gain(cube, cppca.project(cube, **options)) > 0.5


def test_labelled_anomalies_are_no_worse_than_with_wiener(scene, shared):
    cube = scene("hydice_urban")[..., ::2]
    with np.load(shared / "scenes" / "hydice_urban.npz") as archive:
        anomalies = archive["labels"] > 0
    wiener, adaptive = errors(cube, cppca.project(cube, subrate=0.3))
    assert adaptive[anomalies].sum() <= wiener[anomalies].sum()
