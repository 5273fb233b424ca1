"""Streams to and from files, with their metadata."""

from dataclasses import replace

import numpy as np
import pytest
import xarray

import cppca

PLACE = {"crs": "EPSG:32633", "transform": (30, 0, 366975, 0, -30, 5807085)}


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    cube = cppca.synthetic_scene(70, 90, 30)
    cube.metadata = replace(cube.metadata, nodata=-9999, scales=[1e-4] * 30, **PLACE)
    path = tmp_path_factory.mktemp("streams") / "scene.cppca"
    cppca.encode_file(cube, path, subrate=0.5)
    return cube, path, cppca.decode(path)


@pytest.mark.parametrize("suffix", [".hdr", ".tif", ".nc", ".zarr", ".npy"])
def test_every_format_takes_the_cube_a_window_and_a_salvage(stream, tmp_path, suffix):
    cube, path, decoded = stream
    cppca.decode_file(path, whole := tmp_path / f"whole{suffix}")
    cppca.decode_file(
        path, part := tmp_path / f"part{suffix}", rows=(11, 60), columns=(2, 9), bands=[4, 1]
    )
    assert np.array_equal(cppca.read(whole), decoded)
    assert np.array_equal(cppca.read(part), decoded[11:60, 2:9, [4, 1]])
    data = path.read_bytes()
    data = data[: len(data) // 2] + data[len(data) // 2 + 9 :]
    result = cppca.decode_file(data, saved := tmp_path / f"saved{suffix}", salvage=True)
    assert np.array_equal(cppca.read(saved), np.asarray(cppca.DecodedCube(data, salvage=True)))
    assert (cppca.read(saved)[result.lost_rows[0]] == -9999).all()
    if suffix != ".npy":
        assert cppca.read(whole).metadata.wavelengths == cube.metadata.wavelengths
        assert cppca.read(part).metadata.transform == (30, 0, 367035, 0, -30, 5806755)


def test_components_and_the_error_map_are_georeferenced(stream, tmp_path):
    cube, path, decoded = stream
    cppca.decode_file(path, tmp_path / "pcs.tif", components=3, error_map=tmp_path / "errors.hdr")
    images, errors = cppca.read(tmp_path / "pcs.tif"), cppca.read(tmp_path / "errors.hdr")
    assert images.metadata.transform == errors.metadata.transform == PLACE["transform"]
    assert np.allclose(images, cppca.principal_components(path, n_components=3).scores)
    rms = np.sqrt(np.mean(np.square(decoded - np.asarray(cube), dtype=float)))
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(rms, rel=0.1)


@pytest.mark.parametrize("chunks", [None, {}])
def test_xarray_opens_a_stream_with_its_coordinates(stream, chunks):
    cube, path, decoded = stream
    with xarray.open_dataset(path, chunks=chunks, decode_coords="all") as dataset:
        assert float(dataset.cube[3, 4, 5]) == pytest.approx(decoded[3, 4, 5] * 1e-4)
        assert dataset.wavelength.values.tolist() == list(cube.metadata.wavelengths)
        assert (dataset.x[0], dataset.y[1]) == (366990, 5807040)
        part = dataset.cube.isel(y=slice(40, 10, -3), x=[5, 2]).sel(wavelength=400)
        assert np.allclose(part, decoded[40:10:-3, [5, 2], 0] * 1e-4)
    with xarray.open_dataset(path, mask_and_scale=False) as dataset:
        assert np.array_equal(dataset.cube, decoded)
        again = cppca.DecodedCube(cppca.encode(dataset.cube.transpose("wavelength", "y", "x")))
        assert (again.shape, again.metadata.transform) == (cube.shape, PLACE["transform"])


def test_only_the_rows_that_are_read_are_decoded(small, tmp_path):
    data = bytearray(cppca.encode(small))
    clean = cppca.decode(data)
    data[len(data) * 4 // 5] ^= 1
    (tmp_path / "late.cppca").write_bytes(data)
    with xarray.open_dataset(tmp_path / "late.cppca") as dataset:
        assert np.array_equal(dataset.cube[:10], clean[:10])
        with pytest.raises(cppca.StreamError, match="rows 48 to 63"):
            dataset.load()


def test_exported_matrices_take_a_sensors_own_values(small, snr, tmp_path):
    sensor = cppca.make_sensor(40, subrate=0.4, seed=9, prior=cppca.learn_prior(small))
    cppca.export_sensor(sensor, tmp_path / "sensor.npz", bits=16)
    with np.load(tmp_path / "sensor.npz") as archive:
        exported = dict(archive)
    rows, columns = np.indices(small.shape[:2])
    partition = (columns + exported["row_shift"] * rows) % exported["n_partitions"]
    assert np.array_equal(partition, exported["pattern"][:72, :90])
    fixed = exported["fixed_matrices"].astype(np.int64)
    values = np.einsum("rcn,rcnk->rck", small, fixed[partition])
    np.savez(tmp_path / "seeded.npz", **exported, values=values / exported["fixed_scale"])
    np.savez(tmp_path / "own.npz", values=values, matrices=fixed, assignment=partition)
    seeded, own = (cppca.encode(tmp_path / f"{name}.npz") for name in ("seeded", "own"))
    assert (cppca.info(seeded)["seed"], cppca.info(own)["seed"]) == (9, None)
    assert min(snr(small, cppca.decode(data)) for data in (seeded, own)) > 40


@pytest.mark.parametrize(
    "window",
    [
        {"rows": (5, 5)},
        {"rows": slice(0, 9, 2)},
        {"columns": (500, 600)},
        {"bands": [30]},
        {"bands": []},
        {"rows": "1:2"},
    ],
)
def test_an_impossible_window_is_refused(stream, window):
    with pytest.raises(cppca.InputError, match=next(iter(window))):
        cppca.decode(stream[1], **window)
