"""Each mode takes its own way to the cube, and any input opens in one way."""

import json
from pathlib import Path

import numpy as np
import pytest

import cppca
from cppca.decoding import fitting, sections
from cppca.inputs.open import open_input

GOLDEN = sorted((Path(__file__).parents[1] / "golden").rglob("*.cppca"))


@pytest.mark.parametrize("options", [{}, {"max_error": 3}, {"bits_per_sample": 1}])
def test_a_stream_with_every_band_is_decoded_without_a_fitted_decoder(small, options, monkeypatch):
    data = cppca.encode(small, **options)
    monkeypatch.delattr(fitting.FittedDecoder, "__init__")
    assert cppca.decode(data).shape == small.shape


def test_a_lossless_stream_is_fitted_as_its_cube_is(small):
    data = cppca.encode(small)
    assert type(open_input(data).as_strips()) is type(open_input(small).as_strips())
    assert np.array_equal(open_input(data).as_cube(), open_input(small).as_cube())
    assert np.allclose(cppca.fit(data).covariance, cppca.fit(small).covariance)


def test_a_windows_estimate_is_of_its_own_sections(small, tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "_SECTION_PIXELS", 3500)
    measurements = cppca.project(small, subrate=0.3)
    rows = sections.rows_of(measurements.spans, sections.sections_of(measurements)[0])
    whole, edge, inside = (
        cppca.decode_file(measurements, tmp_path / "out.npy", rows=window, overwrite=True).estimate
        for window in (None, rows, (0, 1))
    )
    assert edge == inside != whole == cppca.estimate_snr_interval(measurements)


def test_decoding_says_whether_this_stream_lost_anything(small, tmp_path):
    bounded = cppca.encode(small, max_error=3)
    assert not cppca.decode_file(bounded, tmp_path / "first.npy").lossless
    assert cppca.decode_file(cppca.encode(bounded), tmp_path / "copy.npy").lossless


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_info_gives_plain_values(path):
    facts = cppca.info(path)
    assert repr(json.loads(json.dumps(facts))) == repr(facts)


@pytest.mark.parametrize(
    "options",
    [{"method": "classic"}, {"method": "adaptive"}, {"components": 2}, {"rows": (0, 9)}, {}],
)
def test_a_file_states_an_snr_only_if_it_has_that_snr(small, tmp_path, snr, options):
    cube = small[:32, :40]
    result = cppca.decode_file(cppca.encode(cube, subrate=0.3), tmp_path / "out.hdr", **options)
    copy = cppca.read(tmp_path / "out.hdr")
    if options:
        assert "dB" not in f"{result.coding}{copy.metadata.coding}"
        assert result.estimate is None or "whole cube" in result.caveat
    else:
        assert f"{snr(cube, np.asarray(copy)):.2f} dB" in copy.metadata.coding
        assert (result.measured, result.caveat) == (True, None)


def test_the_snr_of_integers_past_a_double_is_that_of_the_output(small, tmp_path, snr):
    detail = small[..., ::8].reshape(-1, 5).astype("i8") // 20
    result = cppca.decode_file(cppca.encode(detail + 2**60, max_error=3), tmp_path / "out.npy")
    assert result.estimate.snr == pytest.approx(snr(detail, np.load(tmp_path / "out.npy") - 2**60))


def test_a_given_model_is_named_and_gets_no_measured_snr(small, tmp_path):
    data, model = cppca.encode(small, subrate=0.3), cppca.fit(small[::-1, :, ::-1])
    result = cppca.decode_file(data, tmp_path / "out.hdr", model=model)
    assert (result.coding, result.measured) == (
        "lossy, decoded by wiener with a given model",
        False,
    )


def test_a_copy_of_lossy_data_is_never_described_as_the_original(small, tmp_path):
    lossy = cppca.encode(small, snr=20)
    copy = cppca.decode_file(cppca.encode(lossy), tmp_path / "copy.hdr")
    assert copy.estimate is None
    for described in (cppca.encode(lossy), tmp_path / "copy.hdr"):
        assert cppca.info(described)["coding"] == cppca.info(lossy)["coding"] == copy.coding
    errors = tmp_path / "errors.hdr"
    again = cppca.decode_file(cppca.encode(lossy, snr=40), tmp_path / "again.hdr", error_map=errors)
    assert "earlier loss" in cppca.read(errors).metadata.band_names[0]
    assert "already lost" in again.caveat
