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


def test_fit_keeps_a_model_that_detect_takes(call, small):
    assert call("fit", "scène 1.hdr", "scene.model", "--json")["n_pixels"] == 72 * 90
    assert np.allclose(cppca.load_model("scene.model").mean, small.mean(axis=(0, 1)))
    call("fit", "scène 1.hdr", "scene.model", fails="exists")
    call("fit", "scène 1.hdr", "scène 1.hdr", "--overwrite", fails="input")
    cppca.write("few.npy", small[:1, :5])
    call("detect", "few.npy", "odd.npy", "--model", "scene.model")
    assert np.allclose(np.load("odd.npy").ravel(), cppca.detect(small)[0, :5], rtol=0.01)
