import re

import numpy as np
import pytest

import cppca


def test_the_page_is_self_contained_and_names_stay_text(small, tmp_path):
    original = tmp_path / "<i>$cube & co.hdr"
    cppca.write(original, small, metadata=cppca.Metadata(band_names=["<script>x</script>"] * 40))
    result = cppca.write_report(original, cppca.encode(original, snr=30), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert f"{result.snr:.1f} dB" in page
    assert "&lt;i&gt;$cube &amp; co" in page
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert re.findall(r'(?:src|href)="([^,"]*)', page) == ["data:image/png;base64"] * 3


@pytest.mark.parametrize(
    "cube",
    [
        np.ones((1, 1, 1)),
        np.arange(40.0).reshape(10, 4),
        np.array([[[np.nan, 1.0], [np.nan, 2.0]]]),
    ],
)
def test_degenerate_cubes_still_get_a_page(cube, tmp_path):
    cppca.write_report(cube, cube, tmp_path / "report.html")
    assert "exact" in (tmp_path / "report.html").read_text("utf-8")


def test_a_cube_that_lost_samples_is_not_called_exact(tmp_path):
    cube = np.arange(60.0).reshape(4, 5, 3)
    cppca.write_report(cube, np.where(cube < 15, np.nan, cube), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<dd>exact" not in page
    assert "15 valid samples are no-data" in page
