import re

import numpy as np
import pytest

import cppca


@pytest.fixture(scope="module")
def large():
    """Large enough to be sampled and coded in waves, and different from top to bottom."""
    cube = np.asarray(cppca.synthetic_scene(420, 130, 64, seed=2)).copy()
    cube[300:] = cube[300:, :, ::-1] // 2
    return cube


@pytest.mark.parametrize("bits", [0.05, 0.5, 3])
def test_a_size_is_met_from_below(small, large, bits):
    # A pixel of two bands needs as many bits as any other to be worth coding.
    for cube, asked in ((small, bits), (large, bits), (small[..., :2] / np.float32(7), bits + 1)):
        rate = 8 * len(cppca.encode(cube, bits_per_sample=asked)) / cube.size
        assert 0.95 * asked <= rate <= asked


@pytest.mark.parametrize("target", [12, 33, 48])
def test_a_quality_is_met(small, large, snr, target):
    for cube in (small, large, small[..., :4], small[:9, :9] / 1e4, small[..., 5:6]):
        assert -0.5 < snr(cube, cppca.decode(cppca.encode(cube, snr=target))) - target < 1.5


@pytest.mark.parametrize("subrate", [0.1, 0.3, 0.6])
def test_quantising_at_a_subrate_costs_little(small, large, snr, subrate):
    for cube in (small, large):
        m = cppca.project(cube, subrate=subrate)
        unquantised = snr(cube, cppca.reconstruct(m))
        for data in (cppca.encode(cube, subrate=subrate), cppca.encode(m)):
            assert snr(cube, cppca.decode(data)) > unquantised - 0.25


@pytest.mark.parametrize("options", [{"subrate": 1}, {"bits_per_sample": 16}, {"snr": 200}])
def test_integers_can_come_back_exactly(small, options):
    assert np.array_equal(cppca.decode(cppca.encode(small, **options)), small)


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1e-4, 1e6)])
def test_scale_and_offset_change_nothing(small, snr, scale, offset):
    moved = small * scale + offset
    first, second = (
        snr(c, cppca.decode(cppca.encode(c, bits_per_sample=1))) for c in (small, moved)
    )
    assert first == pytest.approx(second, abs=0.1)


def test_spikes_that_the_sample_misses_do_not_spoil_the_quality(large, snr):
    spiked = large.astype(np.float32)
    spiked[[33, 201, 377], [5, 77, 100], [3, 30, 60]] = 3e5, -1e5, 2e5
    decoded, ordinary = cppca.decode(cppca.encode(spiked, snr=40)), spiked == large
    assert np.array_equal(decoded[~ordinary], spiked[~ordinary])
    assert 39.5 < snr(spiked, decoded, ordinary) < 41.5


def test_a_size_or_a_quality_measures_every_band_unless_a_subrate_is_given(small, large, snr):
    assert cppca.info(cppca.encode(small, snr=20))["mode"] == "transform"
    for cube in (small, large):
        data = cppca.encode(cube, subrate=0.25, bits_per_sample=0.2)
        assert cppca.info(data)["measurements"] == cube.shape[2] // 4
        assert 0.19 <= 8 * len(data) / cube.size <= 0.2
        assert -0.5 < snr(cube, cppca.decode(cppca.encode(cube, subrate=0.25, snr=25))) - 25 < 1.5
    with pytest.raises(cppca.TargetError, match="at best"):
        cppca.encode(small, subrate=0.25, snr=70)


def test_an_impossible_size_says_what_is_possible(small):
    with pytest.raises(cppca.TargetError, match="at least") as refusal:
        cppca.encode(small, bits_per_sample=0.001)
    least = float(re.search(r"at least ([\d.]+)", str(refusal.value))[1])
    assert 8 * len(cppca.encode(small, bits_per_sample=least)) <= least * small.size


def test_measurements_meet_targets_or_say_what_they_can_reach(small, snr):
    m = cppca.project(small, subrate=0.3)
    assert 0.095 <= 8 * len(cppca.encode(m, bits_per_sample=0.1)) / small.size <= 0.1
    with pytest.raises(cppca.TargetError, match="at best") as refusal:
        cppca.encode(m, snr=70)
    most = int(re.search(r"Ask for (\d+)", str(refusal.value))[1])
    for target in (25, most):
        assert -0.5 < snr(small, cppca.decode(cppca.encode(m, snr=target))) - target < 1.5


def test_threads_do_not_change_the_bytes(large):
    assert len({cppca.encode(large, bits_per_sample=0.4, jobs=jobs) for jobs in (1, 3)}) == 1


def test_equal_weights_rescue_weak_bands(small):
    uneven = small * np.where(np.arange(40) % 8, 1, 0.002)
    plain, weighted = (
        cppca.compare(uneven, cppca.encode(uneven, bits_per_sample=0.3, weights=weights))
        for weights in (None, "equal")
    )
    assert weighted.worst_bands[0].snr > plain.worst_bands[0].snr + 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subrate": 0}, "subrate is 0"),
        ({"subrate": 2}, "subrate is 2"),
        ({"snr": float("nan")}, "snr is nan"),
        ({"bits_per_sample": "1"}, "bits_per_sample is '1'"),
        ({"snr": 30, "bits_per_sample": 1}, "choose one"),
        ({"seed": -1}, "seed is -1"),
        ({"n_partitions": 0}, "n_partitions is 0"),
        ({"weights": [1, 2]}, "2 weights for 40 bands"),
        ({"weights": np.zeros(40)}, "positive"),
        ({"prior": 3}, "prior is a int"),
        ({"jobs": 0}, "jobs is 0"),
    ],
)
def test_nonsense_options_are_refused(small, options, message):
    with pytest.raises(cppca.InputError, match=message):
        cppca.encode(small, **options)


@pytest.mark.parametrize("function", [cppca.encode, cppca.project])
@pytest.mark.parametrize(
    "cube",
    [
        np.zeros((0, 3, 3)),
        np.ones((3, 3, 3), complex),
        np.ones(5),
        "missing.hdr",
        np.ones((1, 1, 5000)),
    ],
)
def test_nonsense_cubes_are_refused(function, cube):
    with pytest.raises(cppca.CPPCAError):
        function(cube)
