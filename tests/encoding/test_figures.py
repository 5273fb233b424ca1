"""What the encoder reports and records is what a comparison with the original finds."""

import numpy as np
import pytest

import cppca
from cppca.formats.arrays import as_cube

MODES = [
    {"max_error": 5},
    {"snr": 35},
    {"bits_per_sample": 0.4},
    {"subrate": 0.25},
    {"subrate": 0.25, "bits_per_sample": 0.3},
]


@pytest.fixture(scope="module")
def awkward(small):
    """With a border, junk lines, an undeclared marker, a hole and a flagged band."""
    cube, random = small.astype(np.float32), np.random.default_rng(0)
    cube[:, :6], cube[30, 30, 9], cube[50, 50, 20] = 7, -9999, np.nan
    cube[60:62] = random.uniform(0, 3000, cube[60:62].shape)
    described = as_cube(cube)
    described.metadata = cppca.Metadata(good_bands=np.arange(40) != 3)
    return described


@pytest.mark.parametrize("options", MODES)
def test_reported_and_recorded_figures_are_the_true_ones(awkward, tmp_path, options):
    result = cppca.encode_file(awkward, path := tmp_path / "s.cppca", **options)
    truth, facts = cppca.compare(awkward, path), cppca.info(path)
    for snr in (result.expected_snr, facts["snr"], cppca.estimate_snr(path)):
        assert snr == pytest.approx(truth.snr, abs=0.002)
    assert result.max_error == facts["max_error"] == pytest.approx(truth.max_error)
    assert result.worst_band == facts["worst_band"] == truth.worst_bands[0].band
    assert result.worst_band_snr == pytest.approx(truth.worst_bands[0].snr, abs=0.002)
    assert (result.n_bytes, result.exact) == (path.stat().st_size, False)
    decoded = cppca.decode(path)
    assert decoded[30, 30, 9] == -9999
    assert np.isnan(decoded[50, 50, 20])


@pytest.mark.parametrize("options", [{}, {"subrate": 1}, {"max_error": 0}, {"snr": 400}])
def test_exact_means_that_every_sample_is_equal(awkward, tmp_path, options):
    result = cppca.encode_file(awkward, tmp_path / "s.cppca", **options)
    assert (result.exact, result.mode, result.expected_snr) == (True, "lossless", np.inf)
    assert cppca.decode(tmp_path / "s.cppca").tobytes() == np.asarray(awkward).tobytes()


@pytest.mark.parametrize("options", [{"max_error": 3}, {"bits_per_sample": 0.5}])
def test_a_line_stream_records_its_error(small, options):
    encoder = cppca.StreamEncoder(90, 40, "int16", **options)
    data = encoder.push(small) + encoder.finish()
    assert cppca.estimate_snr(data) == pytest.approx(cppca.compare(small, data).snr, abs=0.002)


@pytest.mark.parametrize("divisor", [40, 400, 2000])
def test_a_target_holds_after_rounding_to_a_few_counts(small, snr, divisor):
    cube = (np.maximum(small, 0) // divisor).astype(np.uint8)
    for target in (15, 40):
        data = cppca.encode(cube, snr=target)
        assert snr(cube, cppca.decode(data)) > target - 0.5
        assert len(data) <= len(cppca.encode(cube))


def test_a_target_holds_with_a_feature_that_the_sample_misses(small, snr):
    cube = np.tile(small, (6, 2, 1)) * 0.1
    cube[205:207, 100:104, 25:] += np.linspace(0, 3000, 15) * np.random.default_rng(0).random(
        (2, 4, 1)
    )
    assert snr(cube, cppca.decode(cppca.encode(cube, snr=40))) > 39.5


@pytest.mark.parametrize("options", MODES)
def test_samples_stay_in_range_and_saturated_ones_stay_saturated(small, options):
    low, high = np.quantile(small, [0.05, 0.99]).astype(int)
    cube = np.clip(small, low, high).astype(np.int16)
    decoded = cppca.decode(cppca.encode(cube, **options))
    assert (decoded.min(), decoded.max()) == (low, high)
    assert (decoded[cube == high] == high).all()


@pytest.mark.parametrize("options", [{"max_error": 40}, {"bits_per_sample": 0.3}])
def test_the_error_map_follows_the_true_error(small, options):
    cube = (
        small[:64, :88]
        + np.random.default_rng(0).normal(size=(64, 88, 40)) * np.arange(88)[:, None] / 4
    )
    data = cppca.encode(cube, **options)
    squares = ((cube - cppca.decode(data)) ** 2).mean(axis=2), cppca.estimate_error_map(data) ** 2
    truth, mapped = (np.sqrt(image.reshape(8, 8, 11, 8).mean(axis=(1, 3))) for image in squares)
    assert mapped == pytest.approx(truth, rel=0.06)


def test_a_decoded_file_says_how_it_was_coded_even_twice(small, tmp_path):
    cppca.decode_file(cppca.encode(small, max_error=4), tmp_path / "once.hdr")
    assert cppca.read(tmp_path / "once.hdr").metadata.coding == "every sample within 4"
    again = cppca.DecodedCube(cppca.encode(tmp_path / "once.hdr"))
    assert again.metadata.coding == "every sample within 4"
    twice = cppca.DecodedCube(cppca.encode(tmp_path / "once.hdr", snr=30))
    assert twice.metadata.coding.startswith("every sample within 4; then lossy, SNR 30.")
