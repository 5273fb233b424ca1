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
