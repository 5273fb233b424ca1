"""What a stream says of itself, and choosing some bands."""

import numpy as np
import pytest
import xarray
from click.testing import CliRunner

import cppca
from cppca.cli import main
from cppca.formats.arrays import as_cube

# Two detectors overlap.
WAVELENGTHS = [460, 550, 640, 950, 900, 1000]


def described(values, **metadata):
    cube = as_cube(values)
    cube.metadata = cppca.Metadata(**metadata)
    return cube


@pytest.fixture
def values(small):
    return small[:20, :30, ::7].copy()


@pytest.mark.parametrize("options", [{}, {"max_error": 2}, {"snr": 30}, {"subrate": 0.5}])
def test_a_stream_gives_the_fields_of_its_mode(small, options):
    facts = cppca.info(cppca.encode(small, **options), verify=True)
    own = {"lossless": [], "bounded": ["bound", "snr"], "transform": ["snr", "step"]}
    expected = own.get(facts["mode"], ["snr", "step", "subrate"])
    assert [name for name in ("bound", "snr", "step", "subrate") if name in facts] == expected


def test_wavelengths_need_not_be_in_order(tmp_path, values):
    stream, output = str(tmp_path / "s.cppca"), str(tmp_path / "out.npy")
    cppca.encode_file(described(values, wavelengths=WAVELENGTHS), stream)
    assert not CliRunner().invoke(main, ["decode", stream, output, "--bands", ":2,3,5:"]).exit_code
    assert np.array_equal(np.load(output), values[..., [0, 1, 3, 5]])
    with pytest.raises(cppca.InputError, match="band numbers"):
        cppca.decode(stream, bands=[(0, 2)])
    with xarray.open_dataset(stream) as dataset:
        assert np.array_equal(dataset.cube, values)
        assert np.array_equal(dataset.cube.sel(wavelength=890, method="nearest"), values[..., 4])
        near = dataset.cube.sel(wavelength=xarray.DataArray([890, 960], dims="n"), method="nearest")
        assert np.array_equal(near.transpose(..., "n"), values[..., [4, 3]])
        assert np.array_equal(dataset.cube.sel(wavelength=slice(600, 920)), values[..., [2, 4]])
