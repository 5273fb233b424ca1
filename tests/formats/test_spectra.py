import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cppca import FileError
from cppca.formats.spectra import read_numbers

VALUES = [1.5, 2.5, 1.25, 3.0]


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
    assert read_numbers(tmp_path / "w.csv").tolist() == VALUES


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
    assert read_numbers(tmp_path / "t.txt").tolist() == VALUES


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
        read_numbers(tmp_path / "w.txt")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=9), st.sampled_from("\n\t;, "))
def test_any_numbers_come_back_exactly(tmp_path_factory, values, separator):
    path = tmp_path_factory.getbasetemp() / "numbers.txt"
    path.write_text(separator.join(map(repr, values)))
    assert read_numbers(path).tolist() == values


def test_numpy_files_are_read(tmp_path):
    np.save(tmp_path / "w.npy", VALUES)
    assert read_numbers(tmp_path / "w.npy").tolist() == VALUES
