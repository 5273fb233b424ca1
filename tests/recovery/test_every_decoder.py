"""What must hold whichever decoder is used."""

import numpy as np
import pytest

import cppca
from cppca.recovery import DECODERS

pytestmark = pytest.mark.parametrize("method", DECODERS)


@pytest.fixture(scope="module")
def cube(small):
    return small[:40, :50].astype(float)


def recover(cube, method, subrate=0.3, **options):
    return cppca.reconstruct(cppca.project(cube, subrate=subrate, **options), method=method)


def misses(cube, method, **options):
    """The error as a share of back-projection's, and the share of the values left unexplained."""
    m, norm = cppca.project(cube, **options), np.linalg.norm
    spectra = cppca.reconstruct(m, method=method)
    assert spectra.shape == cube.shape
    matrices = m.matrices[m.assignment]
    back = np.einsum("...k,...nk->...n", m.values, matrices)
    again = np.einsum("...n,...nk->...k", spectra, matrices)
    error = norm(spectra - cube) / (norm(back - cube) + 1e-6 * norm(cube))
    return error, norm(again - m.values) / norm(m.values)


def test_quality_rises_with_the_subrate(cube, snr, method):
    scores = [snr(cube, recover(cube, method, subrate)) for subrate in (0.15, 0.3, 0.6)]
    assert scores == sorted(scores)
    assert scores[-1] > 20


def test_every_band_measured_is_exact(cube, method):
    assert np.allclose(recover(cube, method, 1.0), cube, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [(1e-12, 0, "f4"), (1e12, 0, "f4"), (1e-4, 1e6, "f8"), (1, 1e6, "f4")],
)
def test_scale_and_offset_change_nothing(cube, snr, method, scale, offset, dtype):
    moved = (cube * scale + offset).astype(dtype)
    assert snr(moved, recover(moved, method)) == pytest.approx(
        snr(cube, recover(cube, method)), abs=0.1
    )


@pytest.mark.parametrize(
    "part",
    [
        np.s_[:10, :10],
        np.s_[:1],
        np.s_[:, :1],
        np.s_[:1, :1],
        np.s_[..., ::10],
        np.s_[..., :1],
        np.s_[3],
    ],
    ids=["10x10", "row", "column", "pixel", "4 bands", "1 band", "samples"],
)
@pytest.mark.parametrize("subrate", [0.02, 0.5])
def test_awkward_shapes_beat_back_projection(cube, method, part, subrate):
    error, misfit = misses(cube[part], method, subrate=subrate)
    # From one measurement, the paper's decoder knows one axis, and can do worse than none.
    assert error < (2.5 if method == "classic" and subrate < 0.1 else 0.35)
    assert misfit < (0.15 if method == "classic" else 1e-6)


@pytest.mark.parametrize("spectrum", [np.zeros(9), np.full(9, 7.5), np.arange(9.0)])
def test_a_constant_cube_is_exact(method, spectrum):
    cube = np.tile(spectrum, (6, 7, 1))
    assert np.array_equal(recover(cube, method), cube)
    assert np.array_equal(cppca.decode(cppca.encode(cube), method=method), cube)


@pytest.mark.parametrize(("count", "most"), [(1, 0.2), (500, 0.1)])
def test_one_partition_and_more_partitions_than_pixels_work(cube, method, count, most):
    error, misfit = misses(cube[:15, :15], method, subrate=0.3, n_partitions=count)
    assert error < most
    assert misfit < (0.1 if method == "classic" else 1e-6)


def test_invalid_samples_come_back_in_place(cube, snr, method):
    holed = cube.copy()
    holed[:3], holed[..., 7], holed[20, 20, 3] = np.nan, np.nan, np.inf
    spectra = recover(holed, method, 0.5)
    assert np.array_equal(spectra[~np.isfinite(holed)], holed[~np.isfinite(holed)], equal_nan=True)
    assert snr(holed, spectra) > snr(cube, recover(cube, method, 0.5)) - 2.5


@pytest.mark.parametrize(
    "options",
    [
        {"subrate": 0.5},
        {"snr": 35, "prior": "self"},
        {"subrate": 0.5, "prior": "self", "weights": "equal"},
    ],
)
def test_streams_decode_to_their_type_whatever_the_threads(small, snr, method, options):
    data = cppca.encode(small[:50], **options)
    decoded = cppca.decode(data, method=method, jobs=1)
    assert decoded.dtype == small.dtype
    assert snr(small[:50], decoded) > 20
    assert np.array_equal(decoded, cppca.decode(data, method=method, jobs=3))
    window = cppca.decode(data, method=method, rows=(20, 31), columns=slice(5, 9), bands=[7, 2])
    assert np.array_equal(window, decoded[20:31, 5:9, [7, 2]])


def test_principal_components_are_near_the_true_ones(small, method):
    found = cppca.principal_components(
        cppca.project(small, subrate=0.5), n_components=3, method=method
    )
    variances, axes = np.linalg.eigh(np.cov(small.reshape(-1, 40).T))
    assert np.allclose(found.axes @ found.axes.T, np.eye(3))
    assert (np.abs((found.axes * axes.T[:-4:-1]).sum(axis=1)) > 0.98).all()
    assert np.allclose(found.variances, variances[:-4:-1], rtol=0.1)
    scores = (small - found.mean) @ found.axes.T
    assert np.std(found.scores - scores) < 0.1 * np.std(scores)


def test_a_right_prior_does_no_harm(small, snr, method):
    blind = snr(small, recover(small, method, 0.2))
    for prior in ("self", cppca.learn_prior(small[:30])):
        assert snr(small, recover(small, method, 0.2, prior=prior)) > blind - 0.5
