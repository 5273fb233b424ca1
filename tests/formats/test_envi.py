from dataclasses import replace

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cppca.cube.metadata import Metadata, position
from cppca.errors import CPPCAError, FileError
from cppca.formats.envi.pairs import format_header, parse_header
from cppca.formats.registry import read
from cppca.inputs.open import write

HEADER = """ENVI
samples = 5
lines = 7
bands = 4
header offset = 0
data type = 2
interleave = bip
byte order = 0
wavelength units = µm
wavelength = {0.4, 0.5, 0.6, 0.7}
bbl = {1, 0, 1, 1}
"""
CLEAN = Metadata(
    wavelengths=[0.4, 0.5, 0.6, 0.7],
    wavelength_units="µm",
    good_bands=[1, 0, 1, 1],
    interleave="bip",
)
STORED_AXES = {"bsq": (2, 0, 1), "bil": (0, 2, 1), "bip": (0, 1, 2)}


@pytest.fixture
def pair(tmp_path, values):
    """Write a header and its data, and return the header's path."""

    def make(text=HEADER, data=None, names=("x.hdr", "x.img")):
        header, image = (tmp_path / name for name in names)
        header.write_bytes(text.encode() if isinstance(text, str) else text)
        image.write_bytes(values.tobytes() if data is None else data)
        return header

    return make


SPELLINGS = {
    "clean": HEADER,
    "case": HEADER.replace("interleave = bip", "InterLeave = Bip").replace("bbl", "BBL"),
    "indented": HEADER.replace("\n", "\n \t").replace(" = ", "\t=  ").replace("a t", "a   t"),
    "tight": HEADER.replace(" = ", "=").replace(", ", ",").rstrip(),
    "blank lines": "\n" + HEADER.replace("\n", "\n\n"),
    "empty value": HEADER.replace("header offset = 0", "header offset ="),
    "comments": HEADER.replace("bands = 4", "; bands = 9 {\nbands = 4 ; four\n;lines = 1"),
    "comment in a list": HEADER.replace("0.5, ", "0.5,\n; red }\n"),
    "crlf": HEADER.replace("\n", "\r\n"),
    "cr": HEADER.replace("\n", "\r"),
    "bom": HEADER.encode("utf-8-sig"),
    "latin-1": HEADER.encode("latin-1"),
    "utf-16": HEADER.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + HEADER).encode("utf-16-be"),
    "a line per item": HEADER.replace(", ", ",\n"),
    "leading commas": HEADER.replace(", ", "\n, ").replace("{", "{\n, "),
    "trailing commas": HEADER.replace("}", ",\n}"),
    "brace on the next line": HEADER.replace("{", "\n{"),
    "one long line": HEADER.replace("0.5,", "0.5," + " " * 20_000),
    "wavelengths": HEADER.replace("wavelength =", "wavelengths ="),
    "float flags": HEADER.replace("{1, 0,", "{1.0, 0.000000e+00,"),
    "defaults": HEADER.replace("byte order = 0\n", "").replace("header offset = 0\n", ""),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_cube(pair, values, spelling):
    cube = read(pair(SPELLINGS[spelling]))
    assert_array_equal(cube, values)
    assert cube.metadata == CLEAN


def test_the_standard_spelling_is_written(pair, tmp_path):
    write(tmp_path / "y.hdr", pair(SPELLINGS["wavelengths"].replace("{1,", "{1.0,")))
    text = (tmp_path / "y.hdr").read_text("utf-8")
    assert "\nwavelength = {0.4," in text
    assert "\nbbl = {1, 0, 1, 1}" in text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("interleave = bip\n", "", 'no "interleave"'),
        ("= bip", "= bpi", "interleave = bpi"),
        ("lines = 7", "lines = 8", "280 bytes.*320"),
        ("lines = 7", "lines = 7.5", "lines"),
        ("lines = 7", "lines = -7", "lines"),
        ("lines = 7", "lines = 0", "empty"),
        ("samples = 5\n", "", "samples"),
        ("type = 2", "type = 6", "data type = 6"),
        ("order = 0", "order = 2", "byte order"),
        ("0.7}", "0.7", "never closes.*wavelength"),
        ("ENVI", "NROWS 7", "not an ENVI header"),
        ("bbl", "file compression = 1\nbbl", "file compression"),
    ],
)
def test_a_bad_header_is_refused_by_name(pair, old, new, message):
    with pytest.raises(CPPCAError, match=message):
        read(pair(HEADER.replace(old, new)))


@pytest.mark.parametrize("interleave", STORED_AXES)
@pytest.mark.parametrize(
    ("code", "dtype"),
    list(zip([1, 2, 3, 4, 5, 12, 13, 14, 15], "BhifdHIqQ", strict=True)),
)
def test_types_byte_order_and_offset_are_honoured(pair, values, code, dtype, interleave):
    text = HEADER.replace("type = 2", f"type = {code}").replace("bip", interleave)
    text = text.replace("order = 0", "order = 1").replace("offset = 0", "offset = 3")
    stored = values.transpose(STORED_AXES[interleave]).astype(f">{dtype}")
    cube = read(pair(text, b"abc" + stored.tobytes()))
    assert_array_equal(cube.read_rows(2, 5), values[2:5].astype(dtype), strict=True)


@pytest.mark.parametrize(
    "names",
    [
        *(("x.hdr", data) for data in ("x", "x.img", "x.bin", "x.RAW", "x.rfl", "x.radiance")),
        ("x.HDR", "x.img"),
        ("x.img.hdr", "x.img"),
        ("x.v1.hdr", "x.v1"),
    ],
)
def test_either_file_finds_the_other(pair, tmp_path, values, names):
    pair(names=names)
    (tmp_path / "x.png").write_bytes(b"a picture")
    for name in names:
        assert_array_equal(read(tmp_path / name), values)


def test_missing_and_ambiguous_partners_are_explained(pair, tmp_path):
    pair()
    header = pair(names=("x.hdr", "x.raw"))
    with pytest.raises(FileError, match=r"x\.img, x\.raw"):
        read(header)
    header.rename(tmp_path / "y.hdr")
    with pytest.raises(FileError, match="no ENVI header"):
        read(tmp_path / "x.img")
    with pytest.raises(FileError, match="no data file"):
        read(tmp_path / "y.hdr")


def test_scales_are_carried_and_not_applied(pair, values):
    keys = "reflectance scale factor = 1e4\ndata gain values = {2,2,2,3}\n"
    cube = read(pair(HEADER + keys + "data offset values = {1,1,1,1}"))
    assert_array_equal(cube, values)
    assert cube.metadata == replace(
        CLEAN, reflectance_scale=1e4, scales=[2, 2, 2, 3], offsets=[1] * 4
    )


@pytest.mark.parametrize("tail", ["", ", rotation=30", ", rotation=-75.5", ", rotation=180"])
@pytest.mark.parametrize("datum", ["WGS-84", "North America 1983"])
def test_map_info_agrees_with_gdal_and_is_kept(pair, tmp_path, gdal, datum, tail):
    tie = "1.000, 1.000" if tail else "2.5, 1.5"
    position = f"{{UTM, {tie}, 257000.0, 4112000.0, 2.0, 3.0, 11, North, {datum}{tail}}}"
    cube = read(pair(f"{HEADER}map info = {position}\n"))
    with gdal(cube.files[0]) as dataset:
        assert cube.metadata.transform == pytest.approx(dataset.transform[:6])
        assert cube.metadata.crs == f"EPSG:{dataset.crs.to_epsg()}"
    write(tmp_path / "y.hdr", cube)
    assert f"map info = {position}" in (tmp_path / "y.hdr").read_text("utf-8")

    window = cube.metadata.window(slice(2, 7), slice(3, 5), range(4))
    write(tmp_path / "z.img", cube[2:, 3:], metadata=window)
    with gdal(tmp_path / "z.img") as dataset:
        assert dataset.transform[:6] == pytest.approx(window.transform)


def test_a_stale_exact_transform_is_ignored(pair):
    keys = "map info = {Arbitrary, 1, 1, 50, 60, 2, 2}\naffine transform = {2, 1, 0, 0, -2, 0}"
    assert read(pair(HEADER + keys)).metadata.transform == (2, 0, 50, 0, -2, 60)


@pytest.mark.parametrize("code", [4326, 4269, 4267, 32601, 32660, 32719, 26911, 26711])
def test_common_systems_are_spelled_as_gdal_spells_them(code):
    assert position.shorten_wkt(rasterio.CRS.from_epsg(code).to_wkt()) == f"EPSG:{code}"


@pytest.mark.parametrize("interleave", STORED_AXES)
def test_every_key_and_the_interleave_are_kept(pair, tmp_path, interleave, spectral_values):
    keys = (
        "description = {Two lines,\n lines = 3}\nsensor type = Unknown\nempty =\n"
        "fwhm = {1, 2}\ndata ignore value = 1e10\nsmoothing = {1, 2, 3, 4}\n"
    )
    source = read(pair(HEADER.replace("bip", interleave) + keys))
    write(tmp_path / "y.hdr", source)
    copy = read(tmp_path / "y.hdr")
    assert copy.files[0].read_bytes() == source.files[0].read_bytes()
    assert copy.metadata == source.metadata
    old, new = (parse_header(cube.files[1].read_bytes()) for cube in (source, copy))
    assert old.items() <= new.items()
    assert list(new)[:3] == ["samples", "lines", "bands"]
    assert_array_equal(spectral_values(copy)[0], source)


def test_long_lists_are_wrapped_for_gdal_and_spectral(tmp_path, gdal, spectral_values):
    wavelengths = np.linspace(400, 2500, 1000)
    names = [f"band number {band}" for band in range(1000)]
    metadata = Metadata(wavelengths=wavelengths, band_names=names, envi={"note": "long " * 4000})
    write(tmp_path / "x.img", np.ones((2, 2, 1000), "u1"), metadata=metadata)
    cube = read(tmp_path / "x.img")
    assert replace(cube.metadata, envi=metadata.envi, interleave=None) == metadata
    with gdal(tmp_path / "x.img") as dataset:
        assert float(dataset.tags(999)["wavelength"]) == wavelengths[998]
    assert spectral_values(cube)[1]["band names"] == names


def test_text_cannot_add_or_change_keys(tmp_path, values, gdal, spectral_values):
    text = "a}\nlines = 1\rbyte order = 1\n{ ,\n;"
    metadata = Metadata(
        wavelength_units=text,
        band_names=[text] * 4,
        envi={"description": f"{{{text}}}", text: text, " LINES": "2", "open": "{"},
    )
    write(tmp_path / "x.img", values, metadata=metadata)
    cube = read(tmp_path / "x.img")
    assert_array_equal(cube, values)
    assert len(cube.metadata.band_names) == 4
    assert_array_equal(spectral_values(cube)[0], values)
    with gdal(tmp_path / "x.img") as dataset:
        assert_array_equal(dataset.read(1), values[..., 0])


def test_a_new_file_never_pairs_with_an_old_one(pair, tmp_path, values):
    header = pair(names=("x.hdr", "x"))
    write(header, values[:2], overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x", "x.hdr"]
    write(tmp_path / "x.bil", values[:3])
    assert [len(read(tmp_path / name)) for name in ("x", "x.hdr", "x.bil")] == [2, 2, 3]


@pytest.mark.parametrize("existing", ["x.raw", "x.img.hdr"])
def test_a_header_is_not_written_beside_a_strangers_file(tmp_path, values, existing):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(FileError, match="mistaken"):
        write(tmp_path / "x.hdr", values, overwrite=True)


@pytest.mark.parametrize(("existing", "named"), [("x.hdr", "x.img"), ("x.img", "x.hdr")])
def test_the_partner_file_is_not_replaced_unasked(tmp_path, values, existing, named):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(FileError, match=existing):
        write(tmp_path / named, values)


def test_a_headerless_file_is_read_as_the_user_describes_it(tmp_path, values):
    path = tmp_path / "dump.raw"
    values.transpose(0, 2, 1).astype(">i2").tofile(path)
    layout = {"shape": (7, 5, 4), "dtype": ">i2", "interleave": "BIL"}
    assert_array_equal(read(path, **layout), values)
    for change, message in (
        ({"shape": (7, 5, 3)}, "280 bytes.*210"),
        ({"shape": (7, 5)}, "three integers"),
        ({"dtype": "short word"}, "not a data type"),
        ({"dtype": "c8"}, "complex64"),
        ({"interleave": "rows"}, "bsq, bil or bip"),
        ({"interleave": None}, "needs all of"),
    ):
        with pytest.raises(CPPCAError, match=message):
            read(path, **layout | change)


@given(st.dictionaries(st.from_regex(r"[a-z]+( [a-z]+)?", fullmatch=True), st.text()))
def test_any_text_stays_inside_its_key(header):
    parsed = parse_header(format_header(header))
    assert list(parsed) == list(header)


@given(st.lists(st.sampled_from([*"{}=;,\n\r 1a\0\x85", "bands", "\xff"])), st.binary(max_size=9))
def test_any_bytes_are_parsed_or_refused(pieces, tail):
    try:
        header = parse_header(b"ENVI\n" + "".join(pieces).encode("latin-1") + tail)
    except FileError:
        return
    assert list(parse_header(format_header(header))) == list(header)
