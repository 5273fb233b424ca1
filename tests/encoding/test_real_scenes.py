"""The figures that matter most, on real scenes. `make bench` measures them in full."""

import numpy as np
import pytest
import rasterio

import cppca
from cppca.screening.aside import screen


def test_the_decoders_and_the_estimate_hold_their_places(scene, reference, snr):
    margins = []
    for row in (r for r in reference("quality") if r["subrate"] == "0.3"):
        cube = scene(row["scene"])
        m = cppca.project(cube, subrate=0.3)
        wiener, classic = (snr(cube, cppca.reconstruct(m, method=x)) for x in ("wiener", "classic"))
        assert wiener > classic + 4
        assert cppca.estimate_snr(m) == pytest.approx(wiener, abs=0.7)
        margins.append(
            (wiener - float(row["oracle_linear_snr"]), classic - float(row["classic_snr"]))
        )
    assert (np.mean(margins, axis=0) > (-0.7, 2)).all()


def test_bounded_files_are_smaller_than_those_of_ccsds_123(scene, reference):
    leads = {"0": [], "16": []}
    for row in reference("bounded"):
        if row["codec"] == "ccsds123" and row["max_error"] in leads:
            cube = scene(row["scene"])
            bits = 8 * len(cppca.encode(cube, max_error=int(row["max_error"]))) / cube.size
            leads[row["max_error"]].append(float(row["bits_per_sample"]) / bits)
    assert min(leads["0"]) > 1
    assert np.exp(np.log(leads["16"]).mean()) > 1.25


@pytest.mark.parametrize(("table", "lead"), [("rate_distortion", 1.2), ("large", 1.12)])
def test_lossy_files_are_smaller_than_those_of_pca_with_av1(scene, reference, snr, table, lead):
    curves, ratios = {}, []
    for row in (r for r in reference(table) if r["codec"] == "klt_av1"):
        curves.setdefault(row["scene"], []).append(
            (float(row["snr"]), np.log(float(row["bits_per_sample"])))
        )
    for name, curve in curves.items():
        cube = scene(name)
        for bits in (0.25, 0.5, 1):
            data = cppca.encode(cube, bits_per_sample=bits)
            theirs = np.interp(snr(cube, cppca.decode(data)), *np.transpose(curve))
            ratios.append(theirs - np.log(8 * len(data) / cube.size))
    assert np.exp(np.mean(ratios)) > lead


def test_tiny_tiles_of_a_clean_scene_set_little_aside(scene):
    cube = scene("indian_pines")[:64, :96, :120]
    tiles = (tile for rows in np.split(cube, 4) for tile in np.split(rows, 96, axis=1))
    asides = [screen(np.ascontiguousarray(tile), None)[1] for tile in tiles]
    assert sum(aside.positions.size + 120 * len(aside.fills) for aside in asides) < cube.size / 1000


def test_every_real_file_comes_back_exactly_with_no_options(shared, tmp_path):
    suffixes = (".hdr", ".tif", ".h5", ".mat", ".nc", ".npz")
    paths = [path for path in shared.rglob("*") if path.suffix in suffixes]
    assert len(paths) >= 24
    for path in paths:
        cppca.decode_file(cppca.encode(path), tmp_path / "out.hdr", overwrite=True)
        result = cppca.compare(path, tmp_path / "out.hdr")
        assert (result.exact, result.n_lost, result.n_invented) == (True, 0, 0), path
        before, after = (cppca.read(p).metadata for p in (path, tmp_path / "out.hdr"))
        for field in ("wavelengths", "fwhm", "good_bands", "transform", "scales"):
            assert getattr(before, field) == getattr(after, field), (path, field)
        assert before.envi.items() <= after.envi.items()


@pytest.mark.parametrize("name", ["salton_sea", "aviris_vegetation"])
def test_dead_bands_are_exact(scene, name):
    cube = scene(name)
    dead = np.isnan(cube).all(axis=(0, 1)) | (cube == 0).all(axis=(0, 1))
    decoded = cppca.decode(cppca.encode(cube, subrate=0.2))
    assert dead.sum() >= 20
    assert np.array_equal(decoded[..., dead], cube[..., dead], equal_nan=True)


def test_a_border_or_scattered_nans_cost_under_half_a_decibel(scene, snr):
    cube = scene("jasper_ridge").astype(np.float32)
    floor = snr(cube, cppca.decode(cppca.encode(cube, subrate=0.3))) - 0.5
    bordered = np.pad(cube, ((9, 9), (9, 9), (0, 0)), constant_values=-9999)
    assert snr(cube, cppca.decode(cppca.encode(bordered, subrate=0.3))[9:-9, 9:-9]) > floor
    holed = np.where(np.random.default_rng(0).random(cube.shape) < 0.001, np.nan, cube)
    assert snr(holed, cppca.decode(cppca.encode(holed, subrate=0.3))) > floor


def test_small_cubes_improve_with_the_subrate(scene, shared, snr):
    emit = np.asarray(cppca.read(next((shared / "formats" / "envi_emit").glob("*.hdr"))))
    for cube in (scene("jasper_ridge")[:1], emit):
        scores = [
            snr(cube, cppca.reconstruct(cppca.project(cube, subrate=r))) for r in (0.1, 0.3, 0.5)
        ]
        assert scores == sorted(scores)


def test_the_least_alike_prior_fails_gently(scene, snr):
    cubes = scene("cuprite"), scene("indian_pines")[..., :188]
    for cube, other in (cubes, cubes[::-1]):
        blind, misled = (cppca.project(cube, prior=p) for p in (None, cppca.learn_prior(other)))
        quality = snr(cube, cppca.reconstruct(misled))
        assert quality > snr(cube, cppca.reconstruct(blind)) - 2
        assert cppca.estimate_snr(misled) == pytest.approx(quality, abs=2)


@pytest.mark.parametrize("name", ["out.tif", "out.img"])
def test_gdal_finds_an_enmap_tile_where_it_was(shared, tmp_path, name):
    source = next((shared / "formats" / "geotiff_enmap").glob("*.tif"))
    cppca.decode_file(data := cppca.encode(source), tmp_path / name)
    with rasterio.open(source) as before, rasterio.open(tmp_path / name) as after:
        for field in ("crs", "transform", "nodata", "dtypes", "scales"):
            assert getattr(before, field) == getattr(after, field)
        assert float(after.tags(2)["wavelength"]) == float(before.tags(2)["wavelength"])
        assert np.array_equal(after.read().transpose(1, 2, 0), cppca.decode(data))
        assert np.array_equal(after.read() == after.nodata, before.read() == before.nodata)
