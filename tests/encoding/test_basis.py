"""The basis that measurements are coded in."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cppca.encoding.lossy.basis import choose_basis, find_squares
from cppca.errors import StreamError
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip
from cppca.stream.fields import Fields
from cppca.stream.v2.lossy.basis import Basis, to_planes, to_spectra


def model(n_bands, noise=1.0):
    """The mean and covariance of spectra with six smooth components."""
    bands = np.linspace(0, 1, n_bands)
    shapes = np.cos(np.outer(np.arange(6) * 3.0, bands) + 0.3) * 400 * 0.4 ** np.arange(6)[:, None]
    return 2000 + 900 * np.sin(5 * bands), shapes.T @ shapes + np.eye(n_bands) * noise


def read_back(basis, sensor):
    fields = Fields(basis.payload + b"next")
    parsed = Basis.parse(fields, sensor)
    assert fields.rest() == b"next"
    assert parsed.payload == basis.payload
    projection = parsed.projection(sensor)
    assert projection.matches(basis.projection(sensor))
    return projection


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 30), st.floats(0, 1.5), st.floats(-12, 9), st.integers(0, 9), st.booleans())
def test_a_basis_measures_the_sensors_own_subspaces(n_bands, subrate, power, digits, learned):
    count = min(max(1, round(subrate * n_bands)), n_bands)
    axes = np.arange(1.0, n_bands + 1)[None][: learned and count > 1]
    sensor = Sensor.seeded(n_bands, count, 3, learned=axes)
    basis = choose_basis(sensor, *model(n_bands), 10**power, 10**digits)
    turned, plain = read_back(basis, sensor).matrices, sensor.projection.matrices
    np.testing.assert_allclose(turned @ turned.mT, plain @ plain.mT, atol=1e-8)
    np.testing.assert_allclose(turned.mT @ turned - np.eye(count), 0, atol=1e-8)


@pytest.mark.parametrize("n_bands", [100, 700])
def test_the_planes_are_the_principal_components(n_bands):
    sensor, (mean, covariance) = Sensor.seeded(n_bands, n_bands), model(n_bands)
    projection = read_back(choose_basis(sensor, mean, covariance, 3.0, 100_000), sensor)
    matrix = projection.matrices[0]
    variances = np.vecdot(matrix.T, matrix.T @ covariance)
    np.testing.assert_allclose(variances, np.linalg.eigvalsh(covariance)[::-1], rtol=0.05)
    assert np.abs(projection.offset - mean).max() < 0.1


@pytest.mark.parametrize("n_bands", [40, 400])
@pytest.mark.parametrize("step", [9.0, 1e9])
def test_the_quick_products_are_those_of_the_matrix(n_bands, step):
    rng = np.random.default_rng(0)
    sensor = Sensor.seeded(n_bands, n_bands, weights=rng.uniform(0.5, 1, n_bands))
    projection = choose_basis(sensor, *model(n_bands), step, 10_000).projection(sensor)
    numbers, spectra = np.flatnonzero(rng.random(n_bands) < 0.7), rng.normal(0, 99, (600, n_bands))
    matrix = projection.matrices[0][:, numbers]
    planes = to_planes(spectra, sensor, projection, np.float64)[numbers]
    expected = (spectra * sensor.weights - projection.offset) @ matrix
    np.testing.assert_allclose(planes.T, expected, atol=1e-8)
    values = np.zeros((1, 600, n_bands))
    values[0][:, numbers] = expected
    to_spectra(Strip(0, values, np.zeros((1, 600), int), projection), sensor, None, spectra)
    expected = (expected @ matrix.T + projection.offset) / sensor.weights
    np.testing.assert_allclose(spectra, expected, atol=1e-8)


def test_noisy_bands_keep_planes_of_their_own_with_no_axes_stored():
    noise = np.ones(60)
    noise[[7, 30, 44]] = 6, 24, 12
    sensor = Sensor.seeded(60, 60)
    basis = choose_basis(sensor, np.zeros(60), np.diag(noise), 4.0, 20)
    assert basis.n_axes == 0
    np.testing.assert_array_equal(
        basis.projection(sensor).matrices[0, :, :3], np.eye(60)[:, [30, 44, 7]]
    )


def test_a_smooth_component_is_parted_from_noise_of_the_same_variance():
    rng, (rows, columns) = np.random.default_rng(0), np.divmod(np.arange(64 * 64), 64)
    images = np.array([np.sin(rows / 5) * np.cos(columns / 7), rng.standard_normal(len(rows))])
    images = (images - images.mean(axis=1, keepdims=True)) / images.std(axis=1, keepdims=True)
    directions = np.linalg.qr(rng.standard_normal((20, 2)))[0]
    spectra = 50 * images.T @ directions.T
    arguments = Sensor.seeded(20, 20), np.zeros(20), np.cov(spectra.T), 5.0, len(rows)
    mixed = choose_basis(*arguments).orthonormal[:, :2]
    parted = choose_basis(*arguments, spectra[find_squares(rows, columns)]).orthonormal[:, :2]
    assert np.abs(mixed.T @ directions).max() < 0.8
    assert np.abs(parted.T @ directions).max() > 0.999


def test_squares_are_neighbours_in_two_rows_or_else_in_one():
    rows, columns = np.divmod(np.arange(8), 4)
    assert find_squares(rows, columns).T.tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert find_squares(rows * 9, columns).T.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert find_squares(rows[:0], columns[:0]).shape == (4, 0)


def test_a_huge_step_gives_a_bare_basis():
    assert len(choose_basis(Sensor.seeded(200, 200), *model(200), 1e12, 10_000).payload) < 30


@pytest.mark.parametrize("count", [12, 40])
def test_damaged_bytes_are_refused_or_give_an_orthonormal_basis(count):
    sensor, rng = Sensor.seeded(40, count, 2), np.random.default_rng(0)
    payload = choose_basis(sensor, *model(40), 3.0, 10_000).payload
    for place in range(len(payload)):
        data = bytearray(payload)
        data[place] ^= 1 << rng.integers(8)
        try:
            projection = Basis.parse(Fields(bytes(data)), sensor).projection(sensor)
        except StreamError:
            continue
        assert np.isfinite(projection.offset).all()
        grams = projection.matrices.mT @ projection.matrices
        np.testing.assert_allclose(grams - np.eye(count), 0, atol=1e-6)
