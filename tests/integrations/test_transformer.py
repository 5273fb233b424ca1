import subprocess
import sys

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import cppca
from cppca import CPPCA


@pytest.fixture(scope="module")
def spectra(small):
    return small.reshape(-1, 40).astype(float)


def test_it_passes_the_estimator_checks():
    results = check_estimator(CPPCA(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("options", [{"n_components": 5, "whiten": True}, {"n_components": 0.99}])
def test_with_every_measurement_it_is_pca(spectra, options):
    rows = np.vstack([spectra[:500], np.zeros((50, 40))])
    ours, theirs = CPPCA(subrate=1, **options).fit(rows), PCA(**options).fit(rows)
    fitted = [name for name in vars(theirs) if name.endswith("_") and name[0] != "_"]
    for name in fitted:
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=1e-5, abs=1e-7), name
    scores = theirs.transform(rows)
    assert ours.transform(rows) == pytest.approx(scores, abs=1e-3)
    assert ours.inverse_transform(scores) == pytest.approx(theirs.inverse_transform(scores))


def test_few_measurements_find_the_axes_and_keep_the_papers_count(small, spectra):
    measurements = cppca.project(small, subrate=0.3)
    theirs = PCA(3).fit(spectra)
    for source in (spectra, measurements):
        ours = CPPCA(subrate=0.3).fit(source)
        assert ours.n_components_ == cppca.heuristic_components(12, 40) == 3
        assert np.vecdot(ours.components_, theirs.components_) == pytest.approx(1, abs=0.01)
        assert ours.explained_variance_ratio_ == pytest.approx(
            theirs.explained_variance_ratio_, rel=0.05
        )
        scores = ours.transform(spectra)
        assert np.std(ours.transform(measurements) - scores) < 0.02 * scores.std()
    assert list(ours.get_feature_names_out()) == ["cppca0", "cppca1", "cppca2"]
    with pytest.raises(ValueError, match="40 bands and the measurements 30"):
        ours.transform(cppca.project(small[..., :30]))


def test_the_random_state_chooses_the_matrices(spectra):
    first, again, other = (CPPCA(random_state=seed).fit(spectra[:900]) for seed in (1, 1, 2))
    assert np.array_equal(first.components_, again.components_)
    assert not np.array_equal(first.components_, other.components_)


def test_a_grid_search_tunes_it_in_a_pipeline(spectra):
    rows = spectra[::8]
    labels = PCA(3).fit_transform(rows)[:, 2] > 0
    pipeline = make_pipeline(CPPCA(subrate=0.4, whiten=True), LogisticRegression())
    search = GridSearchCV(pipeline, {"cppca__n_components": [1, 4]}, cv=2).fit(rows, labels)
    assert search.best_params_ == {"cppca__n_components": 4}
    assert search.best_score_ > 0.9


@pytest.mark.parametrize("options", [{"n_components": 41}, {"subrate": 0}, {"design": "odd"}])
def test_bad_options_are_named(spectra, options):
    with pytest.raises(cppca.InputError, match=next(iter(options))):
        CPPCA(**options).fit(spectra[:50])


def test_without_scikit_learn_the_extra_is_named():
    code = "import sys; sys.modules['sklearn'] = None; import cppca.integrations.transformer"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtraError" in done.stderr
    assert "'.[sklearn]'" in done.stderr
