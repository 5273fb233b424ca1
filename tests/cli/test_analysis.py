import numpy as np

import cppca


def test_detect_finds_a_target_from_a_spreadsheet(call, small, tmp_path):
    dip = np.where(np.arange(40) == 30, -200, 0)
    cube = small.copy()
    cube[50, 7] += dip
    cppca.encode_file(cube, tmp_path / "scene.cppca", subrate=0.4)
    rows = [f"{400 + 50 * band};{value},0" for band, value in enumerate(dip)]
    (tmp_path / "gas.csv").write_text("\n".join(["nm;change", *rows]), "utf-8-sig")
    (tmp_path / "short.txt").write_text("1\n2\n3\n")
    found = call("detect", "scene.cppca", "map.hdr", "--target", "gas.csv", "--json")
    assert found["highest_pixel"] == [50, 7]
    assert cppca.read(tmp_path / "map.hdr")[50, 7, 0] == found["highest"]
    call("detect", "scene.cppca", "bad.hdr", "--target", "short.txt", fails="3 values")
    assert b"6,480 pixels" in call("detect", "scène 1.hdr", "odd.npy")
