import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import cppca
from cppca.sensing.designs import DESIGNS
from cppca.sensing.strips import default_partitions

WRITTEN = runpy.run_path(str(Path(__file__).parents[1] / "stream/second_reader/designs.py"))


def quality(snr, cube, method="wiener", **options):
    return snr(cube, cppca.reconstruct(cppca.project(cube, **options), method=method))


@given(st.integers(0, 2**64 - 1), st.integers(1, 70), st.floats(0, 1))
@example(0, 1, 1.0)
@example(1, 2, 1.0)
@example(2, 64, 1.0)
@example(3, 64, 0.0)
def test_every_design_follows_the_written_rule_and_has_full_rank(seed, n_bands, subrate):
    count = max(1, round(subrate * n_bands))
    for design, written in zip(DESIGNS.values(), WRITTEN["DESIGNS"], strict=True):
        directions = design.directions(seed, np.array([0, 300]), count, n_bands)
        assert directions[1].tolist() == written(seed, 300, count, n_bands)
        assert (np.linalg.matrix_rank(directions) == count).all()


@pytest.mark.parametrize(("dtype", "n_bands"), [("u1", 9), ("i2", 40), ("u2", 900), ("i4", 40)])
def test_sums_are_exact_with_three_additions_a_sample(dtype, n_bands):
    top = np.iinfo(dtype).max
    cube = np.random.default_rng(0).integers(top // 2, top, (9, 20, n_bands), dtype)
    m = cppca.project(cube, subrate=4 / n_bands, design="sums", n_partitions=8)
    assert set(np.unique(m.matrices)) == {-1, 0, 1}
    assert np.abs(m.matrices).sum(axis=2).max() == 3
    whole = m.matrices.astype(np.int64)[m.assignment]
    assert np.array_equal(m.values, np.einsum("rcn,rcnk->rck", cube, whole))


@pytest.mark.parametrize("design", DESIGNS)
def test_every_band_measured_gives_the_cube_back(small, design):
    cube = small[:20]
    assert np.allclose(
        cppca.reconstruct(cppca.project(cube, subrate=1, design=design)), cube, 0, 1e-3
    )


def test_smooth_gains_and_sums_do_not_lose(scene, snr):
    cube = scene("muufl_gulfport")
    uniform, smooth, sums = (quality(snr, cube, subrate=0.15, design=name) for name in DESIGNS)
    assert smooth > uniform + 0.5
    assert sums > uniform
    shuffled = cube[..., np.random.default_rng(0).permutation(cube.shape[2])]
    assert quality(snr, shuffled, subrate=0.15, design="smooth") > uniform - 0.3


def test_classic_works_with_every_design(small, snr):
    uniform, *others = (quality(snr, small, "classic", subrate=0.3, design=d) for d in DESIGNS)
    assert min(others) > uniform - 0.5


def test_classic_stays_sane_where_matrices_miss_directions(small, snr):
    random = np.random.default_rng(0)
    masks = random.normal(size=(64, 20, 4))[:, np.arange(40) // 2]
    assignment = random.integers(0, 64, (72, 90))
    values = np.einsum("rcn,rcnk->rck", small, masks[assignment])
    own = cppca.Measurements(values, masks, assignment)
    assert snr(small, cppca.reconstruct(own, method="classic")) > 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"design": "gaussian"}, "give one of 'uniform'"),
        ({"design": "sums", "prior": "self"}, "no multiplier"),
        ({"design": "sums", "weights": "equal"}, "no multiplier"),
    ],
)
def test_impossible_designs_are_refused(small, options, message):
    with pytest.raises(cppca.InputError, match=message):
        cppca.project(small, **options)


def test_very_many_bands_get_few_partitions_but_uniform_keeps_its_count():
    counts = [cppca.Sensor.seeded(1980, 396, design=name).n_partitions for name in DESIGNS]
    assert counts == [20, 12, 12]


@pytest.mark.parametrize(
    ("n_measurements", "n_bands", "counts"),
    [
        (1, 3, [64, 64, 64, 128]),
        (4, 224, [256, 256, 256, 256]),
        (22, 224, [132, 132, 132, 256]),
        (34, 224, [86, 86, 86, 171]),
        (45, 224, [65, 65, 65, 129]),
        (123, 224, [64, 64, 64, 128]),
        (124, 224, [57, 57, 57, 114]),
        (179, 224, [26, 26, 26, 51]),
        (223, 224, [8, 8, 8, 16]),
        (224, 224, [1, 1, 1, 1]),
        (16, 208, [169, 169, 169, 256]),
        (32, 208, [84, 84, 84, 169]),
        (200, 1000, [20, 12, 12, 20]),
        (396, 1980, [20, 12, 12, 20]),
        (41, 4096, [199, 199, 199, 199]),
        (2048, 4096, [4, 4, 4, 4]),
    ],
)
def test_the_default_partitions_never_change(n_measurements, n_bands, counts):
    """Measurements that were saved beside only a seed are decoded with these."""
    kinds = [("uniform", False), ("smooth", False), ("sums", False), ("smooth", True)]
    assert counts == [
        default_partitions(n_measurements, n_bands, learned=learned, design=design)
        for design, learned in kinds
    ]
