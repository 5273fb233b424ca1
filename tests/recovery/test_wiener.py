import operator
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cppca
from cppca.decoding import sections
from cppca.recovery.statistics import Statistics, pool
from cppca.recovery.wiener import fit
from cppca.sensing.strips import Projection, Strip


def test_it_is_close_to_the_filter_that_knows_the_true_covariance(small, snr):
    m, spectra = cppca.project(small), small.reshape(-1, 40)
    mean, covariance = spectra.mean(axis=0), np.cov(spectra.T)
    gains = np.linalg.solve(m.matrices.mT @ covariance @ m.matrices, m.matrices.mT @ covariance)
    residuals = m.values - (mean @ m.matrices)[m.assignment]
    oracle = mean + np.einsum("...k,...kn->...n", residuals, gains[m.assignment])
    assert snr(small, cppca.reconstruct(m)) > snr(small, oracle) - 0.5


def test_the_result_agrees_with_the_measurements(small):
    m = cppca.project(small * 1.0)
    again = np.einsum("...n,...nk->...k", cppca.reconstruct(m), m.matrices[m.assignment])
    assert np.allclose(again, m.values, atol=1e-4)


@given(st.integers(0, 10**6), st.integers(1, 39))
def test_statistics_add_up_across_strips(seed, cut):
    random = np.random.default_rng(seed)
    values, assignment = random.normal(size=(40, 5, 3)) + 1e6, random.integers(-1, 6, (40, 5))
    projection = Projection(np.zeros((7, 4, 3)), np.zeros(4))
    parts = [Strip(0, values[s], assignment[s], projection) for s in (np.s_[:cut], np.s_[cut:])]
    total = reduce(operator.add, map(Statistics.of, parts))
    for partition in range(6):
        members = values[assignment == partition]
        assert np.allclose(total.means[partition], members.mean(axis=0), rtol=1e-12)
        assert np.allclose(
            total.scatter[partition], np.cov(members.T) * (len(members) - 1), atol=1e-6
        )


def test_noiseless_low_rank_data_is_recovered_almost_exactly(snr):
    random = np.random.default_rng(0)
    cube = random.normal(size=(40, 40, 3)) @ random.normal(size=(3, 60))
    assert snr(cube, cppca.reconstruct(cppca.project(cube))) > 70


def test_the_order_of_the_bands_hardly_matters(small, snr):
    shuffled = small[..., np.random.default_rng(0).permutation(40)]
    first, second = (
        snr(c, cppca.reconstruct(cppca.project(c, subrate=0.3))) for c in (small, shuffled)
    )
    assert abs(first - second) < 1


@pytest.mark.parametrize("with_prior", [False, True])
def test_with_too_many_bands_to_iterate_the_direct_guess_serves(
    small, snr, monkeypatch, with_prior
):
    m = cppca.project(small, subrate=0.4, prior=cppca.learn_prior(small) if with_prior else None)
    best, variances = snr(small, cppca.reconstruct(m)), cppca.fit(m).variances
    monkeypatch.setattr(fit, "_MOST_WORK", 0)
    truth, estimate = snr(small, cppca.reconstruct(m)), cppca.estimate_snr_interval(m)
    assert best - 4 < truth < best
    assert estimate.low < truth < estimate.high
    assert cppca.fit(m).variances[:2] == pytest.approx(variances[:2], rel=0.02)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("outlier", [0, 30000])
def test_nearly_equal_measurements_decode_to_nearly_equal_cubes(small, outlier, seed):
    cube = small.astype(float)
    cube[:, :5], cube[..., 7], cube[9, 9, 9] = 0, 0, outlier
    m = cppca.project(cube, set_aside=False, seed=seed)
    nudges = 1e-7 * np.random.default_rng(0).normal(size=m.values.shape)
    first, second = (
        cppca.reconstruct(cppca.Measurements(values, m.matrices, m.assignment))
        for values in (m.values, m.values * (1 + nudges))
    )
    assert np.abs(first - second).max() < 0.5


def test_the_fit_settles_in_spite_of_an_outlier(small):
    cube = small.astype(float)
    cube[9, 9, 9] = 30000
    m = cppca.project(cube, set_aside=False)
    statistics = pool(Statistics.of(m.strip(index)) for index in range(len(m.spans)))
    usual, longer = (fit.fit_gaussian(statistics, most_rounds=count) for count in (6, 12))
    assert np.array_equal(usual.covariance, longer.covariance)


def test_noiseless_data_keeps_its_variances():
    random = np.random.default_rng(0)
    cube = random.normal(size=(40, 40, 3)) @ random.normal(size=(3, 60))
    found, truth = (cppca.fit(source).variances[:3] for source in (cppca.project(cube), cube))
    assert found == pytest.approx(truth, rel=0.01)


def test_a_change_of_scene_gets_a_model_of_its_own(small, snr):
    line = np.concatenate([small, small, small[..., ::-1]])
    mixed = line[np.random.default_rng(0).permutation(len(line))]
    ordered, jumbled = (snr(c, cppca.reconstruct(cppca.project(c))) for c in (line, mixed))
    assert ordered > jumbled + 2


def test_pixels_on_the_wrong_side_of_a_cut_get_the_other_model(small):
    line = np.concatenate([small, small[:10], small[..., ::-1] // 2, small[..., ::-1] // 2])
    m = cppca.project(line, subrate=0.3)
    assert 82 not in [span.start for span in m.spans]
    errors = np.square(cppca.reconstruct(m) - line).mean(axis=(1, 2))
    assert errors[72:82].mean() < 1.3 * errors[:10].mean()
    assert errors[82:96].mean() < 1.3 * errors[154:168].mean()


def test_sections_leave_no_seam_and_windows_match(small, monkeypatch):
    monkeypatch.setattr(sections, "_SECTION_PIXELS", 7000)
    pixels = small.reshape(-1, 40)
    line = pixels[np.random.default_rng(0).integers(0, len(pixels), (120, 200))]
    data = cppca.encode(line, subrate=0.4)
    decoded = cppca.decode(data)
    errors = np.sqrt(np.square(decoded - line, dtype=float).mean(axis=(1, 2)))
    assert errors.max() < 1.12 * np.median(errors)
    assert np.array_equal(cppca.decode(data, rows=(28, 33)), decoded[28:33])


@pytest.mark.parametrize(
    "options",
    [
        None,
        {"subrate": 0.3},
        {"snr": 30},
        {"subrate": 0.3, "prior": "self"},
        {"subrate": 0.4, "weights": "equal"},
    ],
)
def test_the_estimate_is_close_and_its_interval_holds_the_truth(small, snr, options):
    source = cppca.encode(small, **options) if options else cppca.project(small, subrate=0.3)
    truth, estimate = snr(small, cppca.reconstruct(source)), cppca.estimate_snr_interval(source)
    assert estimate.snr == cppca.estimate_snr(source) == pytest.approx(truth, abs=0.6)
    assert estimate.low < truth < estimate.high


def test_odd_pixels_widen_the_interval_and_show_on_the_map(small):
    spiked = small.copy()
    spiked[30, 40, 11], spiked[50, 3, 25] = 30000, -30000
    m = cppca.project(small, subrate=0.4)
    # Measured here, since `project` would set the spikes aside.
    values = np.einsum("rcb,rcbk->rck", spiked, m.matrices[m.assignment])
    own = cppca.Measurements.from_sensor(values, m.sensor)
    calm, odd = cppca.estimate_snr_interval(m), cppca.estimate_snr_interval(own)
    assert odd.high - odd.low > 3 * (calm.high - calm.low)
    errors = cppca.estimate_error_map(own)
    assert sorted(np.argsort(errors, axis=None)[-2:]) == [30 * 90 + 40, 50 * 90 + 3]


@pytest.mark.parametrize("bands", [1, 40])
def test_the_interval_allows_for_how_coarsely_a_stream_states_its_distortion(small, snr, bands):
    for target in (20, 33, 50):
        data = cppca.encode(cube := small[..., :bands] / 3, snr=target)
        estimate = cppca.estimate_snr_interval(data)
        assert estimate.low < snr(cube, cppca.decode(data)) < estimate.high
