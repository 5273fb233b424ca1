"""The lossy coder of planes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cppca.encoding.lossy.planes import pack_planes
from cppca.errors import StreamError
from cppca.stream.fields import Fields
from cppca.stream.v2.lossy.planes import TRANSFORMED, to_images, unpack_planes


def scenery(height, width, n_planes, seed=0):
    """Planes that fade from smooth and strong to white and weak."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((height, width, n_planes))
    smooth = noise.cumsum(axis=0).cumsum(axis=1) / np.sqrt(height * width)
    return 300 * smooth * 0.3 ** np.arange(n_planes) + 2 * rng.standard_t(5, noise.shape)


def round_trip(values, step):
    """The coded planes, after checking all that they promise; and each value's error."""
    original = values.copy()
    coded = pack_planes(values, step)
    fields = Fields(coded.payload + b"next")
    decoded, stored_step = unpack_planes(fields, *values.shape)
    assert fields.rest() == b"next"
    assert stored_step == coded.step >= step
    np.testing.assert_array_equal(decoded, coded.decoded)
    np.testing.assert_array_equal(values, original)
    misses = values.astype(np.float64) / coded.step
    misses[..., : decoded.shape[2]] -= decoded / coded.step
    squares = np.square(misses).sum(axis=(0, 1))
    np.testing.assert_allclose(coded.errors / coded.step**2, squares, rtol=0.03, atol=0.1)
    return coded, misses


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(0, 6),
    st.floats(-14, 6),
    st.sampled_from([1e-30, 1e-6, 1.0, 1e25]),
    st.sampled_from(["f4", "f8"]),
)
def test_any_tile_decodes_to_what_the_encoder_says(height, width, n_planes, power, size, dtype):
    values = (scenery(height, width, n_planes) * size).astype(dtype)
    _, misses = round_trip(values, size * 10**power)
    assert np.abs(misses).max(initial=0) < 12


@pytest.mark.parametrize("shape", [(10_000, 1), (1, 10_000), (17, 601), (100, 100)])
@pytest.mark.parametrize("step", [2.0**-33, 1e-3, 0.5])
def test_the_error_is_three_tenths_of_a_step(shape, step):
    _, misses = round_trip(scenery(*shape, 3), step)
    assert np.sqrt(np.mean(misses**2)) == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("spread", [0.6, 1, 3, 100])
def test_noise_costs_less_than_any_rounding_could(spread):
    values = np.random.default_rng(0).standard_normal((128, 128, 4)) * spread
    coded, misses = round_trip(values, 1.0)
    bound = np.log2(values.var() / np.mean(misses**2)) / 2
    # Rounding with an ideal entropy coder is 0.25 bit over the bound.
    assert 0 < 8 * len(coded.payload) / values.size - bound < 0.17


def test_an_empty_half_costs_little():
    values = scenery(32, 256, 12)
    half = len(pack_planes(values[:, :128], 1.0).payload)
    values[:, 128:] = 0
    assert len(round_trip(values, 1.0)[0].payload) < 1.2 * half


def test_a_lone_spike_in_a_faint_plane_is_kept():
    values = np.random.default_rng(0).standard_normal((100, 100, 5)) * 0.05
    values[40, 40, 4] = 18
    coded, misses = round_trip(values, 1.0)
    assert np.abs(misses).max() < 2
    assert len(coded.payload) < 150


def test_nothing_worth_coding_takes_nine_bytes():
    assert len(round_trip(scenery(20, 20, 4), 1e6)[0].payload) == 9


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 22), st.integers(1, 22))
def test_the_transform_is_orthonormal_and_packs_a_constant(height, width):
    n_pixels = height * width
    kinds = np.full(n_pixels, TRANSFORMED)
    planes = to_images(np.eye(n_pixels), kinds, width, 1.0).reshape(n_pixels, n_pixels)
    np.testing.assert_allclose(planes @ planes.T, np.eye(n_pixels), atol=1e-12)
    if height % 4 == width % 4 == 0 and max(height, width) <= 16:
        assert np.count_nonzero(np.abs(planes.sum(axis=0)) > 1e-9) == 1


@pytest.mark.parametrize("step", [1e-9, 1.0])
def test_damaged_bytes_are_refused_or_give_finite_values(step):
    values, rng = scenery(9, 30, 5), np.random.default_rng(0)
    payload, n_refused = pack_planes(values, step).payload, 0
    for _ in range(300):
        data = bytearray(payload)
        data[int(len(data) * rng.random() ** 3)] = rng.integers(256)
        try:
            decoded, _ = unpack_planes(Fields(bytes(data)), *values.shape)
        except StreamError:
            n_refused += 1
        else:
            assert np.isfinite(decoded).all()
    assert n_refused > 100
