import numpy as np
import pytest

import cppca
from cppca.formats.arrays import as_cube


def measure(cube, matrices, assignment):
    return np.einsum("...n,...nk->...k", cube, matrices[assignment])


def test_project_is_the_product_with_its_own_matrices(small):
    m = cppca.project(small, subrate=0.25, seed=3)
    assert (m.shape, m.values.shape, m.subrate) == (small.shape, (72, 90, 10), 0.25)
    assert np.allclose(m.values, measure(small, m.matrices, m.assignment), atol=0.02)
    assert np.array_equal(m.matrices, cppca.make_sensor(40, subrate=0.25, seed=3).matrices)
    assert not np.allclose(m.matrices, cppca.project(small, subrate=0.25, seed=4).matrices)


@pytest.mark.parametrize("method", ["wiener", "classic"])
def test_masks_of_zeros_and_ones_decode_like_orthonormal_matrices(small, snr, method):
    random = np.random.default_rng(0)
    masks, assignment = random.integers(0, 2, (64, 40, 16)), random.integers(0, 64, (72, 90))
    own = cppca.Measurements(measure(small, masks, assignment), masks, assignment)
    usual = cppca.reconstruct(cppca.project(small, subrate=0.4), method=method)
    assert snr(small, cppca.reconstruct(own, method=method)) > snr(small, usual) - 1.5


def test_declared_sensor_noise_is_filtered_out(small, snr):
    m = cppca.project(small, subrate=0.5)
    noisy = m.values + np.random.default_rng(0).normal(0, 100, m.values.shape)
    ignored, declared = (
        cppca.Measurements(noisy, m.matrices, m.assignment, noise_variance=v) for v in (0, 100**2)
    )
    quality = snr(small, cppca.reconstruct(declared))
    assert quality > snr(small, cppca.reconstruct(ignored)) + 1.5
    assert cppca.estimate_snr(declared) == pytest.approx(quality, abs=1)


def test_unmeasured_pixels_come_back_as_nan(small, snr):
    m = cppca.project(small.reshape(-1, 40), subrate=0.4)
    values, assignment = m.values.copy(), m.assignment.copy()
    values[5], assignment[9] = np.nan, -1
    own = cppca.Measurements(values, m.matrices, assignment)
    for spectra in (cppca.reconstruct(own), cppca.decode(cppca.encode(own))):
        assert np.flatnonzero(np.isnan(spectra).any(axis=1)).tolist() == [5, 9]
        assert snr(small.reshape(-1, 40)[10:], spectra[10:]) > 35


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"matrices": np.zeros((2, 6, 3))}, "all zero"),
        ({"matrices": np.full((2, 6, 3), np.nan)}, "NaN"),
        ({"matrices": np.ones((2, 3, 6))}, "no more measurements than bands"),
        ({"values": np.ones((4, 2))}, "make 3 measurements"),
        ({"values": np.ones((4, 3), complex)}, "real numbers"),
        ({"assignment": [0, 1, 2, 0]}, "from 0 to 1"),
        ({"assignment": [0, 1]}, "shape"),
        ({"noise_variance": -1}, "noise_variance"),
    ],
)
def test_nonsense_is_refused(change, message):
    sound = {"values": np.ones((4, 3)), "matrices": np.random.default_rng(0).random((2, 6, 3))}
    with pytest.raises(cppca.InputError, match=message):
        cppca.Measurements(**sound | change)


def test_a_camera_that_picks_bands_gives_a_stream_that_decodes(small, snr):
    random = np.random.default_rng(0)
    picks = np.array([np.eye(40)[:, np.sort(random.permutation(40)[:20])] for _ in range(16)])
    assignment = random.integers(0, 16, (72, 90))
    cube = small * (np.arange(40) < 25)
    m = cppca.Measurements(measure(cube, picks, assignment), picks, assignment)
    assert snr(cube, cppca.decode(cppca.encode(m))) > snr(cube, cppca.reconstruct(m)) - 0.25 > 30


@pytest.mark.parametrize("method", ["wiener", "classic"])
def test_masks_of_deficient_rank_keep_what_they_do_measure(small, snr, method):
    random = np.random.default_rng(0)
    masks, assignment = random.integers(0, 2, (64, 40, 16)), random.integers(0, 64, (72, 90))
    masks[0], masks[1, :, 0], masks[2, :, 3] = 0, 0, masks[2, :, 1] + masks[2, :, 2]
    own = cppca.Measurements(measure(small, masks, assignment), masks, assignment)
    decoded = cppca.reconstruct(own, method=method)
    assert np.allclose(decoded[assignment == 0], small.mean(axis=(0, 1)), rtol=0.1)
    short, full = (np.isin(assignment, pair) for pair in ((1, 2), (3, 4)))
    assert snr(small[short], decoded[short]) > snr(small[full], decoded[full]) - 3 > 20


def test_each_pixel_may_have_its_own_matrix():
    random = np.random.default_rng(0)
    cube, masks = random.random((200, 200, 4)), random.random((200, 200, 4, 2)) < 0.5
    own = cppca.Measurements(np.einsum("rcn,rcnk->rck", cube, masks), masks)
    assert np.array_equal(own.assignment.ravel(), np.arange(40000))
    last = own.strip(len(own.spans) - 1)
    expected = measure(cube[last.first_row :], last.projection.matrices, last.assignment)
    assert np.allclose(last.values, expected)


def test_without_setting_aside_the_values_are_all_that_is_kept(small):
    cube = small.astype(np.float32)
    cube[:, :5], cube[..., 7], cube[9, 9, 9] = 0, 0, 30000
    m = cppca.project(cube, set_aside=False)
    assert np.allclose(m.values, measure(cube, m.matrices, m.assignment), atol=0.05)
    bare = cppca.Measurements(m.values, m.matrices, m.assignment)
    assert np.allclose(cppca.reconstruct(m), cppca.reconstruct(bare), atol=1)
    cube[3, 30, 3] = np.nan
    with pytest.raises(cppca.InputError, match="invalid samples"):
        cppca.project(cube, set_aside=False)


def test_project_sets_aside_what_the_cube_marks(small):
    marks = np.random.default_rng(0).random(small.shape) < 0.01
    cube = as_cube(small)
    cube.companions["mask"] = cppca.Companion(
        (~marks).view("u1"), ("rows", "cols", "bands"), {"validity": "mask"}
    )
    assert np.array_equal(cppca.reconstruct(cppca.project(cube))[marks], small[marks])
