"""What a stream says of its source, choosing a place or some wavelengths, and quicklooks."""

import io
import zlib

import numpy as np
import pytest
import xarray
from click.testing import CliRunner
from PIL import Image

import cppca
from cppca.cli import main
from cppca.formats.arrays import as_cube
from cppca.stream.container.packets import find_packets

# Two detectors overlap.
WAVELENGTHS = [460, 550, 640, 950, 900, 1000]
UTM = {"crs": "EPSG:32633", "transform": (30, 0, 500_000, 0, -30, 5_800_000)}


def described(values, **metadata):
    cube = as_cube(values)
    cube.metadata = cppca.Metadata(**metadata)
    return cube


@pytest.fixture
def values(small):
    return small[:20, :30, ::7].copy()


@pytest.mark.parametrize("options", [{}, {"max_error": 2}, {"snr": 30}, {"subrate": 0.5}])
def test_a_stream_records_its_source_in_every_mode(tmp_path, small, options):
    cppca.write(tmp_path / "é.bsq", described(small, **UTM))
    with (tmp_path / "é.bsq").open("ab") as file:
        file.write(b"footer")
    result = cppca.encode_file(tmp_path / "é.bsq", tmp_path / "s.cppca", **options)
    facts = cppca.info(tmp_path / "s.cppca", verify=True)
    assert (facts["source"], facts["left_out"]) == ("é.hdr", list(result.left_out))
    assert result.left_out
    assert facts["source_checksum"] == f"crc32:{zlib.crc32(small.astype('<i2').tobytes()):08x}"
    assert (facts["crs"], facts["bounds"]) == ("EPSG:32633", [500_000, 5_797_840, 502_700, 5.8e6])
    own = {"lossless": [], "bounded": ["bound", "snr"], "transform": ["snr", "step"]}
    expected = own.get(facts["mode"], ["snr", "step", "subrate"])
    assert [name for name in ("bound", "snr", "step", "subrate") if name in facts] == expected


def test_verifying_checks_the_samples_against_the_source(values):
    data = cppca.encode(values)
    end = list(find_packets(io.BytesIO(data), verify=True))[-1]
    forged = data.replace(end.header, end._replace(first_column=1).header)
    with pytest.raises(cppca.StreamError, match="source's samples"):
        cppca.info(forged, verify=True)


@pytest.mark.parametrize(
    ("bbox", "rows", "columns"),
    [
        ((500_060, 5_799_700, 500_300, 5_799_910), (3, 10), (2, 10)),
        ((500_061, 5_799_699, 500_301, 5_799_909), (3, 11), (2, 11)),
        ((0, 5_799_980, 500_010, 9e6), (0, 1), (0, 1)),
        ((500_045, 5_799_955, 500_045, 5_799_955), (1, 2), (1, 2)),
        ((15, 52, 15.002, 53), (0, 20), (0, 5)),
    ],
)
def test_a_box_takes_the_pixels_that_it_touches(tmp_path, values, bbox, rows, columns):
    data = cppca.encode(described(values, **UTM))
    cppca.decode_file(data, tmp_path / "out.hdr", bbox=bbox)
    part = cppca.read(tmp_path / "out.hdr")
    assert np.array_equal(part, values[slice(*rows), slice(*columns)])
    assert part.metadata.transform[2::3] == (500_000 + 30 * columns[0], 5_800_000 - 30 * rows[0])


def test_a_box_selects_from_a_swath_by_its_latitudes(values):
    rows, columns = np.indices(values.shape[:2])
    places = {"lat": (("y", "x"), 50 - rows / 8), "lon": (("y", "x"), columns / 8 - 10)}
    data = cppca.encode(xarray.DataArray(values, places, ("y", "x", "band")))
    assert cppca.info(data)["bounds"] == [-10, 47.625, -6.375, 50]
    assert np.array_equal(cppca.decode(data, bbox=(-9, 49, -8, 49.5)), values[4:9, 8:17])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bbox": (0, 0, 1, 1)}, "meets 500000"),
        ({"bbox": (1, 0, 0, 1)}, "in that order"),
        ({"bbox": (0, 0, 1e6, 1e7), "rows": (0, 2)}, "one or the other"),
        ({"wavelengths": (0.4, 0.9)}, "460 to 1000 nm"),
        ({"wavelengths": 500}, "two wavelengths"),
        ({"bands": [(0, 2)]}, "band numbers"),
    ],
)
def test_a_choice_of_nothing_is_refused(values, options, message):
    data = cppca.encode(described(values, wavelengths=WAVELENGTHS, **UTM))
    with pytest.raises(cppca.InputError, match=message):
        cppca.decode(data, **options)


def test_wavelengths_need_not_be_in_order(tmp_path, values):
    stream, output = str(tmp_path / "s.cppca"), str(tmp_path / "out.npy")
    cppca.encode_file(described(values, wavelengths=WAVELENGTHS), stream)
    assert np.array_equal(cppca.decode(stream, wavelengths=(640, 920)), values[..., [2, 4]])
    for flags in (["--wavelengths", "400:600,940:1000"], ["--bands", ":2,3,5:"]):
        assert (
            not CliRunner()
            .invoke(main, ["decode", stream, output, "--overwrite", *flags])
            .exit_code
        )
        assert np.array_equal(np.load(output), values[..., [0, 1, 3, 5]])
    with xarray.open_dataset(stream) as dataset:
        assert np.array_equal(dataset.cube, values)
        assert np.array_equal(dataset.cube.sel(wavelength=890, method="nearest"), values[..., 4])
        near = dataset.cube.sel(wavelength=xarray.DataArray([890, 960], dims="n"), method="nearest")
        assert np.array_equal(near.transpose(..., "n"), values[..., [4, 3]])
        assert np.array_equal(dataset.cube.sel(wavelength=slice(600, 920)), values[..., [2, 4]])


def test_a_quicklook_is_in_natural_colours_and_leaves_no_data_blank(tmp_path, values):
    values[:4], values[10:12, :5, 2], values[15, 15] = -1, values.max(), 32_000
    cube = described(values, wavelengths=WAVELENGTHS, nodata=-1)
    picture = cppca.quicklook(cube)
    assert np.array_equal(picture.all(axis=2), values[..., 0] != -1)
    assert not picture[:4].any()
    assert (picture[10:12, :5, 0] == 255).all()
    assert 80 < np.median(picture[4:]) < 180
    cppca.encode_file(cube, stream := str(tmp_path / "s.cppca"))
    CliRunner().invoke(main, ["quicklook", stream, str(tmp_path / "s.png")])
    with Image.open(tmp_path / "s.png") as image:
        assert np.array_equal(image, picture)
        assert np.array_equal(np.array(image.convert("RGBA"))[..., 3] == 0, values[..., 0] == -1)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 4, 2), (70_000, 1, 3), (1100, 1000, 1)])
@pytest.mark.parametrize("value", [0, np.nan])
def test_any_cube_has_a_quicklook(shape, value):
    picture = cppca.quicklook(np.full(shape, value, "f2"))
    stride = 1 + (shape[0] > 100)
    assert picture.shape == (-(-shape[0] // stride), -(-shape[1] // stride), 3)
    assert (picture > 0).all() == (value == 0)


def test_dead_bands_and_undeclared_fill_do_not_spoil_a_quicklook(small):
    cube = small.astype("f4")
    cube[..., 32], cube[..., 16], cube[:30] = np.nan, 0, -9999
    assert (cppca.quicklook(cube)[30:].std(axis=(0, 1)) > 40).all()


def test_a_mask_blanks_a_quicklook(values):
    cube, mask = as_cube(values), np.ones(values.shape[:2], np.uint8)
    mask[3:9, 4] = 0
    cube.companions["mask"] = cppca.Companion(mask, ("rows", "cols"), {"validity": "mask"})
    assert np.array_equal(cppca.quicklook(cube).all(axis=2), mask)


def test_a_notebook_shows_the_picture_and_users_text_as_text(values):
    page = described(values, wavelengths=WAVELENGTHS, wavelength_units="<b>", **UTM)._repr_html_()
    assert ("image/png" in page, "EPSG:32633" in page, "<b>" in page) == (True, True, False)
