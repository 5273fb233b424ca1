import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cppca import FileError
from cppca.formats.spectra import per_band, read_numbers

VALUES = [1.5, 2.5, 1.25, 3.0]
CENTRES = (400, 500, 600, 700)


def weights(path, n_bands=4, centres=None):
    return per_band(read_numbers(path), "weights", n_bands, centres).tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5\n2.5\n1.25\n3\n",
        "1.5, 2.5, 1.25, 3",
        "1.5 2.5 1.25 3",
        "[1.5, 2.5, 1.25, 3.0]",
        '"1.5"\r\n"2.5"\r\n"1.25"\r\n"3"\r\n',
        "1.5;2.5;1.25;3;\n",
        "1,5;2,5;1,25;3\n",
        "1,5\n2,5\n1,25\n3,0\n",
        '"1,5","2,5","1,25","3"',
        "# by hand\nGewichte für 2024\n\nweight\n1.5\n2.5\n\n1.25\n3e0\nchecked\n",
        "weight\t1.5\t2.5\t1.25\t3\n",
        "name,weight\nblue,1.5\ngreen,2.5\nred,1.25\nnear infrared,3\n",
    ],
)
def test_every_spelling_gives_the_same_numbers(tmp_path, text, encoding):
    (tmp_path / "w.csv").write_bytes(text.encode(encoding))
    assert weights(tmp_path / "w.csv") == VALUES


@pytest.mark.parametrize(
    "text",
    [
        "400 1.5\n500 2.5\n600 1.25\n1700 3",
        "wavelength (µm),value\n400,1.5\n500,2.5\n600,1.25\n1700,3",
        'sep=;\n400;1,5\n500;2,5\n600;1,25\n"1700,0";3',
        '"value","nm"\n"1.5","400"\n"2.5","500"\n"1.25","600"\n"3","1700"',
        "nm,value,note\n400,1.5,blue\n500,2.5,green\n600,1.25,\n1700,3,far",
    ],
)
def test_a_spectrum_may_come_with_its_wavelengths(tmp_path, text):
    (tmp_path / "t.txt").write_text(text, "utf-8")
    assert weights(tmp_path / "t.txt") == VALUES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5\n2,5\n3,5", "one number or two"),
        ("1,250;2,500", "decimals or thousands"),
        ("1.5\nn/a\n2.5", "Line 2"),
        ("#N/A,1.5\n500,2.5", "Line 1"),
        ("1.5\nnan", "finite"),
        ("1 2 3\n4 5 6\n7 8 9", r"shape \(3, 3\)"),
        ("weights", "no numbers"),
        ("1.5 2.5 1.25\n3", "Line 2"),
        ("400,500,600\n1.5,2.5,3", r"shape \(2, 3\)"),
        ("1.700;1,5;2", "decimals or thousands"),
        ("400;1 250\n500;2 500", "no grouping"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "w.txt").write_text(text)
    with pytest.raises(FileError, match=cause):
        weights(tmp_path / "w.txt")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=9), st.sampled_from("\n\t;, "))
def test_any_numbers_come_back_exactly(tmp_path_factory, values, separator):
    path = tmp_path_factory.getbasetemp() / "numbers.txt"
    path.write_text(separator.join(map(repr, values)))
    assert weights(path, len(values)) == values


def test_numpy_files_are_read(tmp_path):
    np.save(tmp_path / "w.npy", VALUES)
    assert weights(tmp_path / "w.npy") == VALUES


@pytest.mark.parametrize(
    "text",
    [
        "weight,band\n1.5,1\n2.5,2\n1.25,3\n3,4",
        "Band No.;Gewicht\n3;3\n0;1,5\n2;1,25\n1;2,5",
        ",wavelength,fwhm,max_error,weight\n0,400,9,7,1.5\n1,500,9,7,2.5\n2,600,9,7,1.25\n3,700,9,7,3",
        "1.5 400\n2.5 500\n1.25 600\n3 700",
        "1.5 1\n2.5 2\n1.25 3\n3 4",
        "0.7\t3\n0.6\t1.25\n0.5\t2.5\n0.4\t1.5",
        "# value (W/m2/nm) wavelength (um)\n2.5 0.5\n1.5 0.4\n3 0.7\n1.25 0.6",
        "wavenumber,w\n25000,1.5\n20000,2.5\n16667,1.25\n14286,3",
        "band,value\n700,3\n600,1.25\n500,2.5\n400,1.5",
        "Weights table\n400 1.5\n500 2.5\n600 1.25\n700 3",
        "blue,green,red,edge\n1.5,2.5,1.25,3",
    ],
)
def test_a_table_is_read_by_its_headings_and_put_in_the_order_of_the_bands(tmp_path, text):
    (tmp_path / "w.csv").write_text(text)
    assert weights(tmp_path / "w.csv", 4, CENTRES) == VALUES


@pytest.mark.parametrize(
    ("text", "centres", "cause"),
    [
        ("wavelength,weight\n400,\n500,\n600,\n700,", None, "No column"),
        ("400\n500\n600\n700", CENTRES, "No column"),
        ("1 400\n2 500\n3 600\n4 700", CENTRES, "No column"),
        ("nm,max_error\n400,1\n500,2\n600,1\n700,2", CENTRES, "No column"),
        ("nm,a,b\n400,1,2\n500,2,2\n600,1,2\n700,2,2", CENTRES, "Several columns"),
        ("3 5\n1 2\n4 7\n1 2", CENTRES, "Several columns"),
        ("400 1\n500 2\n600 3\n700 4", None, "No column"),
        ("0.4 300\n0.5 310\n0.6 330\n0.7 390", None, "No column"),
        ("nm,weight\n400,1\n500,\n,2\n700,2", CENTRES, "Line 3"),
        ("nm,weight\n450,1\n550,2\n650,1\n750,2", CENTRES, "4 bands from 400 to 700"),
        ("nm,weight\n700,1\n600,2\n500,1\n400,2", None, "nor has rising"),
        ("band,weight\n1,1\n2,2\n2,1\n4,2", None, "each band once"),
        ("weight\n1\n2\n1", CENTRES, "3 values for 4 bands"),
    ],
)
def test_a_table_that_does_not_fit_the_cube_is_refused(tmp_path, text, centres, cause):
    (tmp_path / "w.csv").write_text(text)
    with pytest.raises(FileError, match=cause):
        weights(tmp_path / "w.csv", 4, centres)


def target(folder, wavelengths, values, centres=CENTRES):
    np.savetxt(folder / "t.txt", np.c_[wavelengths, values])
    return per_band(read_numbers(folder / "t.txt"), "target", len(centres), centres)


def test_a_coarse_target_is_interpolated_and_a_fine_one_is_averaged(tmp_path):
    assert target(tmp_path, [0.75, 0.55, 0.35], [0, 4, 0]) == pytest.approx([1, 3, 3, 1])
    assert target(tmp_path, [350, 480, 750], [0, -1.23e34, 8]) == pytest.approx([1, 3, 5, 7])
    fine, centres = np.arange(350.0, 750), 500 + 4 * 2.3548 * np.arange(-1, 2)
    # A Gaussian line of standard deviation 3, seen through Gaussian responses of 4.
    seen = target(tmp_path, fine, np.exp(-0.5 * ((fine - 500) / 3) ** 2), tuple(centres))
    assert seen == pytest.approx(3 / 5 * np.exp(-0.5 * ((centres - 500) / 5) ** 2), abs=1e-4)


def test_a_target_must_reach_every_band_that_is_in_use(tmp_path):
    with pytest.raises(FileError, match=r"390 to 610.*reach them all"):
        target(tmp_path, [390, 500, 610], [5, 2, 3])
    assert target(tmp_path, [390, 500, 610], [5, 2, 3], (400, 500, 600, 0))[1] == 2
