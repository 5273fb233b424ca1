import zipfile

import numpy as np
import pytest

import cppca

FLAGS = cppca.Metadata(good_bands=np.arange(40) != 7)


@pytest.fixture(scope="module")
def model(small):
    return cppca.fit(small)


@pytest.fixture
def flagged(small, tmp_path):
    """A file whose band 7 is flagged bad, and whose band 9 is constant."""
    cube = small.copy()
    cube[..., 9] = 1234
    cppca.write(tmp_path / "flagged.hdr", cube, metadata=FLAGS)
    return cube, tmp_path / "flagged.hdr"


def test_a_cube_gives_its_own_moments(small, model):
    spectra = small.reshape(-1, 40)
    assert model.n_pixels == len(spectra)
    assert np.allclose(model.mean, spectra.mean(axis=0))
    assert np.allclose(model.covariance, np.cov(spectra.T, bias=True))
    assert np.allclose((model.axes.T * model.variances) @ model.axes, model.covariance)


@pytest.mark.parametrize("weights", [None, np.linspace(1, 0.05, 40)])
def test_measurements_give_the_same_in_the_cubes_units(small, model, weights):
    found = cppca.fit(cppca.project(small, subrate=0.4, weights=weights))
    assert np.allclose(found.mean, model.mean, rtol=0.01)
    assert np.allclose(found.variances[:3], model.variances[:3], rtol=0.03)


@pytest.mark.parametrize("weights", [None, np.linspace(1, 0.2, 40)])
def test_each_spectrum_alone_decodes_as_it_does_in_the_scene(small, snr, weights):
    m = cppca.project(small, subrate=0.3, weights=weights)
    model, whole = cppca.fit(m), cppca.reconstruct(m)
    places = [(row, row) for row in range(0, 72, 3)]
    alone = [
        cppca.Measurements.from_sensor(m.values[at][None], m.sensor, m.assignment[at][None])
        for at in places
    ]
    decoded = np.concatenate([cppca.reconstruct(one, model=model) for one in alone])
    truth, together = (np.array([cube[at] for at in places]) for cube in (small, whole))
    assert snr(truth, decoded) > snr(truth, together) - 0.3


def test_a_model_of_fewer_pixels_than_bands_still_filters_soundly(small, snr):
    spectra = np.random.default_rng(0).permutation(small.reshape(-1, 40))
    m = cppca.project(spectra[:300], subrate=0.5)
    for count in (20, 21, 40):
        assert snr(spectra[:300], cppca.reconstruct(m, model=cppca.fit(spectra[-count:]))) > 25


def test_a_saved_model_decodes_alike(small, model, tmp_path):
    model.save(tmp_path / "site.model")
    m = cppca.project(small[:2], subrate=0.3)
    expected = cppca.reconstruct(m, model=model)
    assert np.array_equal(cppca.reconstruct(m, model=tmp_path / "site.model"), expected)
    assert cppca.load_model(tmp_path / "site.model").n_pixels == model.n_pixels
    with pytest.raises(cppca.FileError, match="already exists"):
        model.save(tmp_path / "site.model")


def test_a_model_that_does_not_fit_is_refused(small, model):
    m = cppca.project(small[:4, :, :30])
    with pytest.raises(cppca.InputError, match="40 bands and the measurements 30"):
        cppca.reconstruct(m, model=model)
    with pytest.raises(cppca.InputError, match="leave out the model"):
        cppca.reconstruct(m, model=model, method="classic")
    with pytest.raises(cppca.InputError, match="model is a Prior"):
        cppca.reconstruct(m, model=cppca.learn_prior(small))
    with pytest.raises(cppca.InputError, match="no valid pixels"):
        cppca.fit(np.full((4, 4, 4), np.nan))


@pytest.mark.parametrize(
    "change",
    [
        {"mean": np.array([print, print])},
        {"mean": np.array([np.nan, 0])},
        {"mean": np.zeros(3)},
        {"covariance": np.array([[1, 2], [0, 1]])},
        {"covariance": -np.eye(2)},
        {"n_pixels": np.zeros(2)},
    ],
)
def test_a_bad_file_is_refused(tmp_path, change):
    np.savez(
        tmp_path / "m.npz", **{"mean": [0, 0], "covariance": np.eye(2), "n_pixels": 1} | change
    )
    with pytest.raises(cppca.FileError):
        cppca.load_model(tmp_path / "m.npz")


def test_a_file_that_claims_a_huge_model_is_refused_unread(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (1 << 20, 1 << 20)}
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        for name in ("mean", "covariance", "n_pixels"):
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(cppca.FileError, match="is not a model"):
        cppca.load_model(tmp_path / "m.npz")


@pytest.mark.parametrize("method", ["wiener", "classic"])
def test_components_have_the_mean_of_bands_that_were_not_measured(flagged, method):
    cube, path = flagged
    found = cppca.principal_components(cppca.project(path, subrate=0.5), method=method)
    assert found.mean[[7, 9]] == pytest.approx(cube[..., [7, 9]].mean(axis=(0, 1)))
    assert np.abs(found.axes[:3, [7, 9]]).max() < 1e-9


def test_a_model_passes_between_cubes_with_and_without_flags(flagged, snr):
    cube, path = flagged
    sources = cppca.project(path, subrate=0.4), cppca.project(cube, subrate=0.4)
    with_flags, without = map(cppca.fit, sources)
    assert with_flags.covariance[7, 7] == pytest.approx(cube[..., 7].var())
    for source, other in zip(sources, (without, with_flags), strict=True):
        own = snr(cube, cppca.reconstruct(source))
        assert snr(cube, cppca.reconstruct(source, model=other)) > own - 2


def test_a_prior_counts_valid_pixels_alone(small):
    cube = np.tile(small[..., :8], (4, 2, 1)).astype(np.float32)
    masked = np.ma.masked_array(cube.copy(), mask=False)
    masked[100:] *= 9
    masked[100:], cube[100:] = np.ma.masked, np.nan
    for source in (cube, masked):
        prior = cppca.learn_prior(source)
        assert prior.n_pixels == 100 * 180
        assert prior.variances.sum() == pytest.approx(cube[:100].var(axis=(0, 1)).sum(), rel=1e-3)


@pytest.mark.parametrize("kind", ["own", "brighter", "another"])
def test_the_estimate_holds_whatever_the_model(small, snr, kind, caplog):
    model = cppca.fit({"own": small, "brighter": 1.3 * small, "another": small[..., ::-1]}[kind])
    for source in (cppca.project(small), cppca.encode(small, subrate=0.3, bits_per_sample=0.3)):
        estimate = cppca.estimate_snr_interval(source, model=model)
        assert estimate.low < snr(small, cppca.decode(source, model=model)) < estimate.high
    assert ("do not fit the model" in caplog.text) == (kind == "another")


def test_few_pixels_that_a_model_does_not_fit_get_no_estimate(small, tmp_path):
    few, model = cppca.project(small[0, :10]), cppca.fit(small[..., ::-1])
    assert cppca.decode_file(few, tmp_path / "few.npy", model=model).estimate is None
    with pytest.raises(cppca.InputError, match="few pixels"):
        cppca.estimate_snr(few, model=model)
