import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cppca
from cppca.analysis.detect import Detector, Unmeasured
from cppca.recovery.gaussian import Gaussian

N_BANDS = 12


def case(seed, n_measurements, noise=0.0):
    """A background, 30 of its spectra, their measurements and a target."""
    random = np.random.default_rng(seed)
    root = random.normal(size=(N_BANDS, 2 * N_BANDS))
    background = Gaussian(random.normal(0, 50, N_BANDS), root @ root.T)
    spectra = background.mean + random.normal(size=(30, 2 * N_BANDS)) @ root.T
    matrices, assignment = random.normal(size=(3, N_BANDS, n_measurements)), np.arange(30) % 3
    values = np.einsum("pb,pbk->pk", spectra, matrices[assignment])
    measurements = cppca.Measurements(values, matrices, assignment, noise_variance=noise)
    return background, spectra, measurements, random.normal(size=N_BANDS)


def by_definition(residual, covariance, signature):
    if signature is None:
        return residual @ np.linalg.solve(covariance, residual)
    weights = np.linalg.solve(covariance, signature)
    return weights @ residual / np.sqrt(weights @ signature)


@given(st.integers(0, 10**6), st.integers(1, N_BANDS), st.sampled_from([0, 4.0]), st.booleans())
def test_scores_match_their_definitions(seed, n_measurements, noise, anomalies):
    background, _, measurements, target = case(seed, n_measurements, noise)
    strip = measurements.strip(0)
    scores = Detector(background, strip.projection, None if anomalies else target).score(strip)
    expected = [
        by_definition(
            values - background.mean @ matrix,
            matrix.T @ background.covariance @ matrix + noise * np.eye(n_measurements),
            None if anomalies else target @ matrix,
        )
        for values, matrix in zip(
            measurements.values, measurements.matrices[measurements.assignment], strict=True
        )
    ]
    assert scores == pytest.approx(expected, rel=1e-5, abs=1e-6)


@given(st.integers(0, 10**6), st.booleans())
def test_true_samples_replace_guesses_and_missing_ones_have_no_say(seed, anomalies):
    background, spectra, measurements, target = case(seed, N_BANDS)
    kinds = np.random.default_rng(seed).choice(3, spectra.shape, p=[0.7, 0.15, 0.15])
    kinds[:, :4] = 0
    samples, strip = np.where(kinds == 1, spectra + 100, np.nan), measurements.strip(0)
    detector = Detector(background, strip.projection, None if anomalies else target)
    scores = detector.score(strip, Unmeasured(np.arange(30), samples, kinds == 2))
    expected = [
        by_definition(
            (spectrum - background.mean)[valid],
            background.covariance[np.ix_(valid, valid)],
            None if anomalies else target[valid],
        )
        for spectrum, valid in zip(spectra + 100 * (kinds == 1), kinds != 2, strict=True)
    ]
    assert scores == pytest.approx(expected, rel=0.01, abs=0.1)
