"""Any masks, and readings that are missing, clipped, unequally noisy or not quite as stated."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cppca
from cppca.recovery import DECODERS
from cppca.recovery.readings import complete, fill_missing, find_saturated, idealised

ROWS, COLUMNS = np.indices((60, 60))
SPREAD = (COLUMNS + 7 * ROWS) % 30
MASKS = np.random.default_rng(0).integers(0, 2, (30, 40, 12)).astype(float)
BANDS = np.arange(40)[:, None]
KINDS = {
    "mirrors": lambda random, shape: random.integers(0, 2, shape).astype(float),
    "signed": lambda random, shape: random.normal(size=shape),
    "bands": lambda random, shape: np.eye(40)[random.integers(0, 40, shape[::2])].mT,
    "filters": lambda random, shape: np.exp(
        -(((BANDS - 40 * random.random(shape)[:, :1]) / 5) ** 2)
    ),
    "blind in the infrared": lambda random, shape: random.random(shape) * (BANDS < 30),
}


@pytest.fixture(scope="module")
def cube(small):
    return small[:60, :60].astype(float)


def read(cube, masks=MASKS, assignment=SPREAD):
    return np.einsum("rcb,rcbk->rck", cube, masks[assignment])


def camera(values, **options):
    return cppca.Measurements(values, MASKS, SPREAD, **options)


def holed(values, share):
    return np.where(np.random.default_rng(0).random(values.shape) < share, np.nan, values)


def holds(measurements, truth):
    estimate = cppca.estimate_snr_interval(measurements)
    return estimate.low < truth < estimate.high


@settings(max_examples=25)
@given(
    st.sampled_from(list(KINDS)),
    st.sampled_from([1, 2, 3, 6, 15, 60]),
    st.integers(3, 14),
    st.booleans(),
    st.integers(0, 1000),
)
def test_no_decoder_does_worse_than_a_smooth_prior(cube, snr, kind, count, shots, blocks, seed):
    masks = KINDS[kind](np.random.default_rng(seed), (count, 40, shots))
    assignment = ROWS * count // 60 if blocks else (COLUMNS + 7 * ROWS) % count
    values, prior = read(cube, masks, assignment), np.exp(-np.abs(BANDS - BANDS.T) / 20) + 1
    gains = np.linalg.pinv(masks.mT @ prior @ masks, hermitian=True) @ masks.mT @ prior
    least = snr(cube, np.einsum("rck,rckb->rcb", values, gains[assignment])) - 0.5
    for method in DECODERS:
        own = cppca.Measurements(values, masks, assignment)
        assert snr(cube, cppca.reconstruct(own, method=method)) > least


def test_completed_values_give_what_the_others_alone_would():
    random = np.random.default_rng(0)
    root, values = random.normal(size=(5, 5)), random.normal(size=(1, 5))
    covariance, excess = root @ root.T, np.array([[0, np.inf, 2, 0, np.inf]])
    values[0, 1], precision, present = np.nan, np.linalg.inv(covariance)[None], excess[0] < np.inf
    made = complete(
        values, np.zeros(1, int), excess, excess < 0, np.zeros((1, 5)), precision, np.eye(5)[None]
    )
    cross = covariance[present]
    gains = np.linalg.solve(cross[:, present] + np.diag(excess[0, present]), cross)
    assert np.allclose(made.values, values[:, present] @ gains)
    assert np.allclose(made.uncertainty, covariance - cross.T @ gains)
    assert made.errors == pytest.approx(np.trace(made.uncertainty[0]))


@pytest.mark.parametrize("method", DECODERS)
def test_a_pixel_is_recovered_from_the_values_that_it_has(cube, snr, method):
    values = read(cube)
    whole = snr(cube, cppca.reconstruct(camera(values), method=method))
    lacking = cppca.reconstruct(camera(holed(values, 0.05)), method=method, jobs=1)
    assert snr(cube, lacking) > whole - 1.5
    masked = np.ma.masked_array(values, np.isnan(holed(values, 0.05)))
    assert np.array_equal(cppca.reconstruct(camera(masked), method=method, jobs=3), lacking)


def test_filled_values_lie_near_the_missing_ones(cube):
    values, sensor = read(cube).reshape(-1, 12), camera(read(cube)).sensor
    lacking = holed(values, 0.05)
    filled, missing = fill_missing(lacking, SPREAD.ravel(), sensor, None), np.isnan(lacking)
    assert np.array_equal(filled[~missing], values[~missing])
    assert (filled - values)[missing].std() < 0.02 * values.std()


def test_missing_values_pass_through_streams_files_estimates_and_detect(cube, snr, tmp_path):
    cube, dip = cube.copy(), -1500.0 * (np.arange(40) == 24)
    cube[10, 20] += dip
    values = holed(read(cube), 0.1)
    values[10, 20, 0] = np.nan
    truth = snr(cube, cppca.reconstruct(own := camera(values)))
    np.savez(tmp_path / "m.npz", values=values, matrices=MASKS, assignment=SPREAD)
    assert snr(cube, cppca.decode(cppca.encode(tmp_path / "m.npz"))) > truth - 0.5
    assert holds(own, truth)
    assert cppca.detect(own, dip).argmax() == 10 * 60 + 20


def test_a_shot_that_is_lost_is_as_if_never_taken(cube, snr):
    values = read(cube)
    without = cppca.reconstruct(cppca.Measurements(values[..., 2:], MASKS[..., 2:], SPREAD))
    values[..., :2] = np.nan
    assert snr(cube, cppca.reconstruct(camera(values))) > snr(cube, without) - 0.3


def test_one_spectrum_is_completed_by_a_given_model(cube):
    values, model = read(cube)[0, :1], cppca.fit(cube)
    expected = cppca.reconstruct(cppca.Measurements(values[:, 1:], MASKS[0, :, 1:]), model=model)
    values[0, 0] = np.nan
    own = cppca.Measurements(values, MASKS[0])
    assert np.allclose(cppca.reconstruct(own, model=model), expected, rtol=1e-3)


@pytest.mark.parametrize("axis", [None, (0, 1)], ids=["one top", "one for each shot"])
def test_saturated_values_are_lower_limits(cube, snr, axis):
    values = read(cube)
    top = np.quantile(values, 0.97, axis)
    clear, own = (values < top).all(axis=2), camera(np.minimum(values, top))
    whole, clipped = cppca.reconstruct(camera(values)), cppca.reconstruct(own)
    assert snr(cube[clear], clipped[clear]) > snr(cube[clear], whole[clear]) - 1
    assert (read(clipped) > np.minimum(values, top) - 5).all()
    assert snr(cube, clipped) > 25
    assert holds(own, snr(cube, clipped))


def test_ties_are_not_taken_for_saturation():
    random, one = np.random.default_rng(0), np.zeros(1000, int)
    copies = random.random((20, 4))[random.integers(0, 20, 1000)]
    for values in (copies, random.integers(0, 4, (1000, 4)) * 1.0, np.ones((1000, 4))):
        assert not find_saturated(values, one).any()


@pytest.mark.parametrize("shape", [(12,), (60, 1, 1), (60, 60, 12)])
def test_noise_may_differ_by_shot_by_line_or_by_value(cube, snr, shape):
    random = np.random.default_rng(0)
    variances = np.where(random.random(shape) < 0.3, 1000.0, 10.0) ** 2
    values = read(cube) + random.normal(0, variances**0.5, (60, 60, 12))
    own = camera(values, noise_variance=variances)
    truth = snr(cube, cppca.reconstruct(own))
    assert (
        truth > snr(cube, cppca.reconstruct(camera(values, noise_variance=variances.mean()))) + 0.5
    )
    assert holds(own, truth)
    assert snr(cube, cppca.decode(cppca.encode(own))) > truth - 0.7


def test_the_variance_of_a_missing_value_may_be_anything(cube):
    values = holed(read(cube), 0.02)
    assert np.isfinite(cppca.reconstruct(camera(values, noise_variance=values / 100))).all()
    for variances, message in ((np.ones(60), "does not broadcast"), (-values, "0 or more")):
        with pytest.raises(cppca.InputError, match=message):
            camera(values, noise_variance=variances)


@pytest.mark.parametrize(("flaw", "loss"), [("leak", 0.5), ("dark", 0.5), ("entries", 4.5)])
def test_flawed_masks_are_calibrated(cube, snr, flaw, loss):
    errors = np.random.default_rng(1).normal(0, 0.005, MASKS.shape)
    masks = {"leak": MASKS + 0.02 * (1 - MASKS), "dark": MASKS, "entries": MASKS * (1 + errors)}
    own = camera(read(cube, masks[flaw]) + 1000 * (flaw == "dark"))
    truth = snr(cube, cppca.reconstruct(own))
    assert truth > snr(cube, cppca.reconstruct(camera(read(cube)))) - loss
    assert snr(cube, cppca.decode(cppca.encode(own))) > truth - 0.5
    assert holds(own, truth)


@pytest.mark.parametrize("assignment", [SPREAD, ROWS % 30, ROWS // 10 * 5 + COLUMNS // 12])
def test_exact_masks_are_left_alone(cube, assignment):
    own = cppca.Measurements(read(cube, MASKS, assignment), MASKS, assignment)
    assert np.array_equal(idealised(own).values, own.values)
