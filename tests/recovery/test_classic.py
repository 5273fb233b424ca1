import operator
from functools import reduce

import numpy as np
import pytest

import cppca
from cppca.recovery import classic
from cppca.recovery.statistics import Statistics


@pytest.mark.parametrize(
    ("n_bands", "alpha", "expected"),
    [
        (224, 1, [8, 12, 17, 21]),
        (72, 1, [3, 5, 7, 8]),
        (224, 0.8545, [7, 11, 14, 18]),
        (224, 0.9219, [8, 11, 15, 19]),
        (224, 1.0961, [9, 14, 18, 23]),  # The paper misprints the 9 as 11.
        (72, 0.9191, [3, 5, 6, 8]),
    ],
)
def test_the_heuristic_gives_the_papers_rows(n_bands, alpha, expected):
    counts = [round(subrate * n_bands) for subrate in (0.2, 0.3, 0.4, 0.5)]
    assert [cppca.heuristic_components(k, n_bands, alpha) for k in counts] == expected


def test_the_heuristic_stays_between_one_and_k():
    assert cppca.heuristic_components(1, 224) == cppca.heuristic_components(1, 1) == 1
    assert cppca.heuristic_components(2, 2) == 2


@pytest.mark.parametrize("n_partitions", [20, 64])
def test_fast_recovery_is_the_limit_of_the_literal_pocs_iteration(n_partitions):
    cube = cppca.synthetic_scene(50, 60, 100)
    m = cppca.project(cube, subrate=0.3, n_partitions=n_partitions)
    data = reduce(operator.add, (Statistics.of(m.strip(i)) for i in range(len(m.spans))))
    mean = data.least_squares_mean()
    ritz, matrices = classic.ritz_vectors(data, mean, 6), m.matrices
    axes = (ritz * np.sign((ritz * ritz[0]).sum(axis=1, keepdims=True))).mean(axis=0)
    for _ in range(3000):
        onto_sets = axes - matrices @ (matrices.mT @ axes) + ritz * (ritz * axes).sum(1)[:, None]
        axes = onto_sets.mean(axis=0)
        axes /= np.linalg.norm(axes, axis=0)
    assert np.allclose(
        np.abs((axes * classic.recover_axes(data, mean, 6)).sum(axis=0)), 1, atol=1e-6
    )


def test_the_result_lies_in_l_dimensions(small):
    spectra = cppca.reconstruct(cppca.project(small * 1.0), method="classic", n_components=3)
    assert np.linalg.matrix_rank((spectra - spectra[0, 0]).reshape(-1, 40), tol=1e-4) == 3


def test_validation_finds_nearly_the_best_l(small, snr):
    m = cppca.project(small, subrate=0.4)
    scores = [
        snr(small, cppca.reconstruct(m, method="classic", n_components=n))
        for n in ("validate", *range(1, 13))
    ]
    assert scores[0] > max(scores) - 0.3


@pytest.mark.parametrize("n_components", [0, 9, 2.5, "best", True])
def test_an_impossible_l_is_refused(small, n_components):
    with pytest.raises(cppca.InputError, match="n_components"):
        cppca.reconstruct(cppca.project(small), method="classic", n_components=n_components)
