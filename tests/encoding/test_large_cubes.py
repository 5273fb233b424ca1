"""One encoder serves every size of cube."""

import numpy as np
import pytest

import cppca
from cppca.encoding.sample import PixelSample
from cppca.encoding.spool import Spool
from cppca.formats.arrays import as_cube


@pytest.fixture(scope="module")
def large():
    """257 × 256 × 64, with a spectrum that falls so slowly that every plane is worth coding."""
    rng = np.random.default_rng(0)
    spreads = 400 / np.arange(1, 65) ** 0.7
    axes = np.linalg.qr(rng.standard_normal((64, 64)))[0]
    return np.rint(3000 + rng.standard_normal((257, 256, 64)) * spreads @ axes).astype(np.int16)


@pytest.mark.parametrize("bits", [0.5, 1.5])
def test_the_size_of_a_cube_does_not_change_its_quality(large, snr, bits):
    cubes = [large[:n_rows] for n_rows in (128, 129, 256, 257)]
    ratios = [snr(cube, cppca.decode(cppca.encode(cube, bits_per_sample=bits))) for cube in cubes]
    assert ratios[0] == pytest.approx(ratios[1], abs=0.1)
    assert ratios[2] == pytest.approx(ratios[3], abs=0.1)
    assert ratios[3] > ratios[0] - 0.1


def test_a_size_is_met_closely_and_with_true_figures(large, snr):
    data = cppca.encode(large, bits_per_sample=0.7)
    facts, decoded = cppca.info(data), cppca.decode(data)
    assert 0.99 * 0.7 <= 8 * len(data) / large.size <= 0.7
    assert facts["snr"] == pytest.approx(snr(large, decoded), abs=1e-3)
    assert facts["max_error"] == np.abs(decoded - large).max()


def test_a_small_feature_that_no_sample_saw_has_no_more_error_than_the_rest(large):
    cube, place = large.copy(), np.s_[138:141, 20:50]
    cube[place] += np.rint(1500 * np.sin(np.arange(64) / 2)).astype(np.int16)
    errors = cppca.decode(cppca.encode(cube, bits_per_sample=0.6)) - cube
    assert errors[place].std() < 1.5 * errors.std()


@pytest.mark.parametrize("options", [{"bits_per_sample": 0.5}, {"snr": 12}])
@pytest.mark.parametrize("uneven", [False, True])
def test_strips_share_a_step_and_are_mostly_coded_once(large, monkeypatch, options, uneven):
    cube, steps, code = large.copy(), [], Spool.code
    if uneven:
        cube[:100], cube[200:] = 0, 3000 + (cube[200:] - 3000) * 3

    def counted(spool, runs, step):
        steps.extend((run.start, step) for run in runs)
        code(spool, runs, step)

    monkeypatch.setattr(Spool, "code", counted)
    cppca.encode(cube, **options)
    last = dict(steps)
    assert len(steps) <= (3 if uneven else 1.5) * len(last)
    assert np.log([step for strip, step in last.items() if strip > 3]).std() < 0.08


@pytest.mark.parametrize("shape", [(40, 50), (3, 700), (3000, 1)])
def test_a_small_cube_is_its_own_sample(large, shape):
    cube = large.reshape(-1, 64)[: np.prod(shape)].reshape(*shape, 64)
    assert np.array_equal(PixelSample.of_cube(as_cube(cube)).spectra, cube.reshape(-1, 64))


def test_a_sample_is_spread_over_the_cube_and_finds_a_scene_amid_fill(large):
    sample = PixelSample.of_cube(as_cube(large), n_pixels=8000)
    counts = np.histogram2d(sample.rows, sample.columns, 3, [(0, 257), (0, 256)])[0]
    assert counts == pytest.approx(np.full((3, 3), 8000 / 9), rel=0.3)
    mostly_fill = np.zeros((4000, 256, 8), np.int16)
    mostly_fill[1234:1240, 200:] = large[:6, 200:, :8]
    assert len(PixelSample.of_cube(as_cube(mostly_fill)).spectra) == 6 * 56


def plumes_found(cube, **options):
    """The share that `detect` finds of each of three 6-sigma plumes, at 0.1% false alarms."""
    bands, covariance = np.arange(cube.shape[2]), np.cov(cube.reshape(-1, cube.shape[2])[::3].T)
    places, targets = np.zeros((3, *cube.shape[:2]), bool), []
    for place, centre, corner in zip(places, (0.3, 0.6, 0.9), (30, 120, 210), strict=True):
        dip = -np.exp(-0.5 * ((bands - centre * len(bands)) / 1.5) ** 2)
        targets.append(6 * dip / np.sqrt(dip @ np.linalg.solve(covariance, dip)))
        place[corner : corner + 7, corner : corner + 7] = True
        cube[place] += np.rint(targets[-1]).astype(cube.dtype)
    data, clear = cppca.encode(cube, **options), ~places.any(axis=0)
    for place, target in zip(places, targets, strict=True):
        scores = cppca.detect(data, target=target)
        yield (scores[place] > np.quantile(scores[clear], 0.999)).mean()


def test_plumes_survive_in_a_large_real_scene(scene):
    cube = scene("cuprite")
    covariance = np.cov(cube.reshape(-1, cube.shape[2]).T)
    noise = np.linalg.inv(covariance).diagonal() ** -0.5
    cube = np.pad(cube, ((0, 250), (0, 210), (0, 0)), "symmetric")
    cube = np.rint(cube + np.random.default_rng(0).normal(0, noise, cube.shape)).astype(np.int16)
    assert np.median(list(plumes_found(cube, bits_per_sample=1))) > 0.8
