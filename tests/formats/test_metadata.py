import json
from contextlib import suppress
from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cppca.cube.metadata import Metadata
from cppca.errors import InputError


@pytest.mark.parametrize("nodata", [None, 0, 2**64 - 1, -(2**63), 0.1, np.nan, -np.inf])
def test_json_is_exact_and_standard(metadata, nodata):
    metadata = replace(metadata, nodata=nodata, envi={"a": "{b}"}, tags={"c": "d"})
    text = metadata.to_json()
    json.loads(text, parse_constant=pytest.fail)
    assert Metadata.from_json(text, bands=4) == metadata


def test_json_says_nothing_twice():
    assert Metadata().to_json() == "{}"
    metadata = Metadata(
        wavelengths=[418.24, 1026],
        fwhm=np.float32([5.1, 5.2]),
        scales=[0.5, 0.5],
        band_names=["band 1 (418.24 nm)", "band 2 (1026.0 nm)"],
    )
    assert json.loads(metadata.to_json()) == {
        "wavelengths": [418.24, 1026],
        "fwhm": {"float32": [5.1, 5.2]},
        "scales": 0.5,
        "band_names": "band {1} ({w} nm)",
    }
    assert Metadata.from_json(metadata.to_json(), bands=2) == metadata


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        b"\xff",
        "[" * 100_000,
        '{"colour":1}',
        '{"wavelengths":[1]}',
        '{"wavelengths":[1,NaN]}',
        '{"wavelengths":[1],"band_names":"{w}"}',
        '{"fwhm":{"float32":[1,1e300]}}',
        '{"band_names":["a"]}',
        '{"nodata":"0"}',
        '{"nodata":1' + "0" * 400 + "}",
        '{"transform":[1,2,3]}',
        '{"crs":"\\ud800"}',
        '{"envi":{"a":1}}',
    ],
    ids=lambda text: repr(text)[:40],
)
def test_bad_json_is_refused(text):
    with pytest.raises(InputError):
        Metadata.from_json(text, bands=2)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("float32"), inner),
    max_leaves=3,
)


@given(JSON_VALUES)
def test_any_json_is_understood_or_refused(value):
    for field in fields(Metadata):
        with suppress(InputError):
            metadata = Metadata.from_json(json.dumps({field.name: value}), bands=2)
            assert Metadata.from_json(metadata.to_json(), bands=2) == metadata


def test_a_window_moves_the_origin_and_picks_bands(metadata):
    envi = {
        "x start": "10",
        "geo points": "{1, 1, 45.5, 7.25}",
        "default bands": "{4, 1, 1}",
        "smoothing": "{a, b, c, d}",
        "description": "{one, two, three, four}",
    }
    window = replace(metadata, envi=envi).window(slice(2, 5), slice(1, None), [3, 0])
    assert window.transform == (30, 0, 367005.1, 0, -30, 5807025.7)
    assert (window.band_names, window.fwhm) == (("edge", "blue"), (7.123456789, 5.5))
    assert window.envi == envi | {
        "x start": "11",
        "geo points": "{0, -1, 45.5, 7.25}",
        "default bands": "{1, 2, 2}",
        "smoothing": "{d, a}",
    }
    bare = Metadata(envi=envi).window(slice(None), slice(None), [1], n_bands=4)
    assert (bare.envi["smoothing"], "default bands" in bare.envi) == ("{b}", False)


def test_spatial_only_keeps_only_the_place(metadata):
    kept = replace(metadata, envi={"x start": "3", "sensor type": "CASI"}).spatial_only()
    assert kept == Metadata(crs=metadata.crs, transform=metadata.transform, envi={"x start": "3"})


@pytest.mark.parametrize(
    ("value", "units", "expected"),
    [
        (500, "Nanometers", (500,)),
        (0.5, "µm", (500,)),
        (0.5, None, (500,)),
        (500, "Unknown", (500,)),
        (20_000, "Wavenumber", (500,)),
        (3, "Index", None),
    ],
)
def test_nanometres(value, units, expected):
    assert Metadata(wavelengths=[value], wavelength_units=units).nanometres() == expected


@pytest.mark.parametrize(
    ("nodata", "dtype", "expected"),
    [
        (-9999, "u2", None),
        (np.nan, "i2", None),
        (0.5, "i2", None),
        (1e300, "f4", None),
        (-3.4028235e38, "f4", float(np.finfo("f4").min)),
    ],
)
def test_nodata_is_what_a_sample_can_hold(nodata, dtype, expected):
    assert Metadata(nodata=nodata).checked_for(1, np.dtype(dtype)).nodata == expected
