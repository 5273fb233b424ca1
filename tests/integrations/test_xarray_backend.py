import io
import pickle

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import cppca


@pytest.fixture(scope="module")
def swath():
    values = np.random.default_rng(0).integers(1, 99, (7, 5, 4)).astype("i2")
    coords = {
        "lat": (("y", "x"), values[..., 0] / 3, {"units": "degrees_north"}),
        "time": ("y", np.datetime64("2024-05-01", "ns") + np.arange(7) * np.timedelta64(1, "s")),
        "wavelength": [400.0, 500, 600, 700],
    }
    return xr.DataArray(values, coords, ("y", "x", "wavelength"), "cube", {"units": "counts"})


@pytest.fixture(scope="module")
def stream(swath):
    return cppca.encode(swath)


def test_companions_are_lazy_coordinates(swath, stream):
    opened = xr.open_dataarray(io.BytesIO(stream), concat_characters=False)
    for key in (np.s_[::-2, 1:4], np.s_[3, 2], np.s_[4:4]):
        assert_array_equal(opened.lat[key], swath.lat[key])
    assert opened.attrs.pop("cppca_coding") == "lossless"
    xr.testing.assert_identical(opened, swath)


def test_a_home_path_and_one_of_several_streams(tmp_path, monkeypatch, swath, stream):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "x.cppca").write_bytes(stream + cppca.encode(swath[:3]))
    opened = pickle.loads(pickle.dumps(xr.open_dataset("~/x.cppca", stream=1)))
    assert_array_equal(opened.cube, swath[:3])
    assert_array_equal(opened.lat, swath.lat[:3])
