"""An interval holds the truth, or the estimate is refused with its cause."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cppca
from cppca.recovery.estimate import rounded_errors
from cppca.stream.container.reader import StreamReader

ROWS, COLUMNS = np.indices((72, 90))
EACH_PIXEL = ROWS * 90 + COLUMNS


def camera(cube, masks, assignment=None, noise=0.0):
    random = np.random.default_rng(1)
    assignment = random.integers(0, len(masks), (72, 90)) if assignment is None else assignment
    values = np.einsum("rcb,rcbk->rck", cube.astype(float), masks[assignment])
    values += random.normal(0, noise, values.shape)
    return cppca.Measurements(values, masks, assignment, noise_variance=noise**2)


def binary(*shape):
    return np.random.default_rng(0).integers(0, 2, shape)


@pytest.mark.parametrize(("count", "noise"), [(6, 300), (12, 3000), (12, 10000), (40, 1000)])
def test_declared_noise_is_not_taken_for_the_scene(small, snr, count, noise):
    own = camera(small, binary(48, 40, count), noise=noise)
    estimate = cppca.estimate_snr_interval(own)
    assert estimate.low < snr(small, cppca.reconstruct(own)) < estimate.high < estimate.low + 5


@pytest.mark.parametrize("shots", [2, 4])
def test_a_mask_for_each_pixel_some_of_them_useless(small, snr, shots):
    masks = binary(72 * 90, 40, shots)
    masks[::50, :, 1], masks[::333] = masks[::50, :, 0], 0
    own = camera(small, masks, EACH_PIXEL)
    truth, estimate = snr(small, cppca.reconstruct(own)), cppca.estimate_snr_interval(own)
    assert estimate.low < truth < estimate.high
    assert estimate.snr == pytest.approx(truth, abs=1)
    errors = cppca.estimate_error_map(own).ravel()
    assert errors[::333].mean() > 2 * errors.mean()


@pytest.mark.parametrize("count", [6, 8, 12])
def test_few_partitions_widen_the_interval(small, snr, count):
    m = cppca.project(small, subrate=0.3, n_partitions=count)
    estimate = cppca.estimate_snr_interval(m)
    assert estimate.low < snr(small, cppca.reconstruct(m)) < estimate.high


def broad_filters(count, shots):
    centres = np.random.default_rng(0).uniform(0, 39, (count, 1, shots))
    return np.exp(-(((np.arange(40)[:, None] - centres) / 4) ** 2))


@pytest.mark.parametrize(
    ("masks", "assignment", "least_snr"),
    [
        (np.random.default_rng(0).normal(size=(64, 20, 4))[:, np.arange(40) % 20], None, -5),
        (binary(72 * 90, 40, 1), EACH_PIXEL, 2),
        (np.eye(40)[..., None], (COLUMNS + 7 * ROWS) % 40, 2),
        (broad_filters(16, 1), ROWS % 4 * 4 + COLUMNS % 4, 0),
        (broad_filters(200, 6), None, 15),
    ],
    ids=["bands never told apart", "one shot", "narrow mosaic", "broad mosaic", "broad filters"],
)
def test_matrices_that_miss_directions_decode_with_no_estimate(
    small, snr, tmp_path, masks, assignment, least_snr
):
    own = camera(small, masks, assignment)
    assert snr(small, cppca.reconstruct(own)) > least_snr
    for estimate in (cppca.estimate_snr, cppca.estimate_error_map):
        with pytest.raises(cppca.InputError, match="direction"):
            estimate(own)
    assert cppca.decode_file(own, tmp_path / "cube.npy").estimate is None


@pytest.mark.parametrize("options", [{"bits_per_sample": 0.15}, {"subrate": 0.4}])
@pytest.mark.parametrize("levels", [2, 5, 200])
def test_a_stream_that_lost_its_measured_figure_is_estimated(small, snr, levels, options):
    cube = (small / (small.max() + 1) * levels).astype(np.uint8)
    data = cppca.encode(cube, **options)
    salvaged = StreamReader(data[:-1], salvage=True)
    assert salvaged.quality is None
    estimate = cppca.estimate_snr_interval(salvaged)
    assert estimate.low <= min(snr(cube, cppca.decode(data)), 313) <= estimate.high


@given(st.floats(-3, 2), st.floats(0, 1.5), st.integers(0, 100))
def test_rounding_stays_within_its_bounds(exponent, spread, seed):
    random = np.random.default_rng(seed)
    errors = random.normal(size=20000) * np.exp(spread / 2 * random.normal(size=20000))
    errors *= 10 ** (exponent / 2) / errors.std()
    total = np.square(errors).sum()
    likely, least, most = rounded_errors(total, total / 1.1, total * 1.1, 20000, 0)
    assert least <= likely <= most
    assert least - 10 <= np.square(np.rint(errors)).sum() <= most


@pytest.mark.parametrize("design", ["smooth", "sums"])
@pytest.mark.parametrize("name", ["samson", "muufl_gulfport"])
def test_designs_that_favour_smooth_directions(scene, snr, name, design):
    m = cppca.project(cube := scene(name), subrate=0.1, design=design)
    estimate = cppca.estimate_snr_interval(m)
    assert estimate.low < snr(cube, cppca.reconstruct(m)) < estimate.high < estimate.low + 3
