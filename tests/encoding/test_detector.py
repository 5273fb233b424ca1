"""Raw counts, in which each element of the detector has its own gain and dark level."""

import numpy as np
import pytest

import cppca

RANDOM = np.random.default_rng(0)
GAIN, DARK = RANDOM.normal(1, 0.03, (64, 48)), RANDOM.normal(1000, 50, (64, 48))
TABLES = {"dark": DARK, "gain": GAIN}


@pytest.fixture(scope="module")
def light():
    return np.asarray(cppca.synthetic_scene(256, 64, 48, seed=3))


@pytest.fixture(scope="module")
def counts(light):
    return np.rint(light * GAIN + DARK).astype("u2")


def squared_error(cube, data, **options):
    return np.mean((cppca.decode(data, **options) - cube.astype(float)) ** 2)


@pytest.mark.parametrize("tables", [{}, TABLES])
@pytest.mark.parametrize("bound", [0, 6])
def test_counts_cost_little_more_than_the_light(light, counts, bound, tables):
    data = cppca.encode(counts, max_error=bound, **tables)
    assert np.abs(cppca.decode(data) - counts.astype(int)).max() == bound
    assert 8 * (len(data) - len(cppca.encode(light, max_error=bound))) < 0.3 * light.size


@pytest.mark.parametrize("options", [{}, {"max_error": 20}, {"snr": 30}])
def test_a_calibrated_scene_gets_no_tables(light, tmp_path, options):
    assert not cppca.encode_file(light, tmp_path / "x.cppca", **options).tables


def test_a_size_is_met_with_the_tables_and_its_figures_are_of_the_counts(light, counts, tmp_path):
    result = cppca.encode_file(counts, tmp_path / "x.cppca", bits_per_sample=1)
    assert result.tables and 0.95 < result.bits_per_sample <= 1
    assert result.expected_snr == pytest.approx(cppca.compare(counts, tmp_path / "x.cppca").snr)
    calibrated = squared_error(light, cppca.encode(light, bits_per_sample=1))
    assert squared_error(counts, tmp_path / "x.cppca") < 1.4 * calibrated
    assert len(cppca.encode(counts, bits_per_sample=0.02, **TABLES)) <= 0.02 * counts.size / 8


@pytest.mark.parametrize("method", ["wiener", "adaptive"])
def test_given_tables_win_back_the_recovery(light, counts, method):
    calibrated = squared_error(light[:64], cppca.encode(light[:64], subrate=0.25), method=method)
    data = cppca.encode(counts[:64], subrate=0.25, **TABLES)
    assert squared_error(counts[:64], data, method=method) < 1.25 * calibrated


@pytest.mark.parametrize("given", [False, True])
def test_dead_and_hot_elements_harm_nothing(counts, given):
    spoiled, gain, dark = counts.copy(), GAIN.copy(), DARK.copy()
    spoiled[:, 5, 7], spoiled[:, 20], spoiled[:, 40, 30] = 0, 0, 16383
    spoiled[:, 50, 11] += 6000
    gain[5, 7], gain[20], gain[40, 30], dark[50, 11] = 0, np.nan, -1, dark[50, 11] + 6000
    tables = {"dark": dark, "gain": gain} if given else {}
    data = cppca.encode(spoiled, **tables)
    assert np.array_equal(cppca.decode(data), spoiled)
    assert len(data) < 1.01 * len(cppca.encode(counts))
    error = squared_error(spoiled, cppca.encode(spoiled, bits_per_sample=1, **tables))
    assert error < 1.2 * squared_error(counts, cppca.encode(counts, bits_per_sample=1))


@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e-4), ("f8", 0.37), ("i4", 4096), ("u2", 4)])
@pytest.mark.parametrize("bound", [0, "0.2%", "noise"])
def test_tables_serve_any_type_and_bound(counts, dtype, scale, bound):
    scaled = (counts[:96] * float(scale)).astype(dtype)
    data = cppca.encode(scaled, max_error=bound, dark=DARK * scale, gain=GAIN * 70)
    assert len(data) < 1.1 * len(cppca.encode(counts[:96], max_error=bound, **TABLES))
    errors = np.abs(cppca.decode(data) - scaled.astype(float))
    assert (errors <= {0: 0, "0.2%": 0.002 * scaled, "noise": 40 * scale}[bound]).all()


def test_a_dark_frame_is_read_from_a_file_and_averaged(counts, tmp_path):
    cppca.write(tmp_path / "dark.hdr", np.stack([DARK - 1, DARK + 1]))
    assert cppca.encode(counts, dark=tmp_path / "dark.hdr") == cppca.encode(counts, dark=DARK)


@pytest.mark.parametrize(
    ("tables", "words"),
    [({"dark": DARK.T}, r"\(columns, bands\)"), ({"gain": 0 * GAIN}, "gains over 0")],
)
def test_bad_tables_are_refused(counts, tables, words):
    with pytest.raises(cppca.InputError, match=words):
        cppca.encode(counts, **tables)


def test_either_half_of_a_stream_holds_its_tables(counts):
    data = cppca.encode(counts)
    for half, rows in ((data[: len(data) // 2], np.s_[:64]), (data[len(data) // 2 :], np.s_[-64:])):
        assert np.array_equal(cppca.decode(half, salvage=True)[rows], counts[rows])
