import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cppca.recovery.algebra import whiten
from cppca.sensing.moments import eigenpairs


@given(st.sampled_from([1, 3, 400]), st.integers(1, 50), st.integers(0, 100))
def test_whiteners_whiten(count, size, seed):
    random = np.random.default_rng(seed)
    factors = random.normal(size=(count, size, size + 3)) * np.geomspace(1, 1e-4, size + 3)
    covariances = factors @ factors.mT
    whiteners = whiten(covariances)
    assert np.allclose(whiteners @ covariances @ whiteners.mT, np.eye(size), atol=1e-5)


def test_the_leading_axes_of_many_bands_are_found_without_the_rest():
    factors = np.random.default_rng(0).normal(size=(700, 30)) * np.geomspace(1e4, 1, 30)
    covariance = factors @ factors.T + np.eye(700)
    for some, every in zip(eigenpairs(covariance, 20), eigenpairs(covariance), strict=True):
        assert np.allclose(some, every[:20], rtol=1e-7, atol=1e-7)
