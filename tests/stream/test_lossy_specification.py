"""The lossy coder's bytes, against a second reader written from the format page."""

import io

import numpy as np
import pytest

import cppca
from cppca.encoding.lossy.basis import choose_basis
from cppca.encoding.lossy.planes import pack_planes
from cppca.formats.arrays import as_cube
from cppca.sensing.sensor import Sensor
from cppca.stream.container.packets import TILE, find_packets
from cppca.stream.container.reader import StreamReader

from .second_reader.basis import read_basis
from .second_reader.coded import Bytes
from .second_reader.planes import read_planes
from .second_reader.tiles import LossyTile
from .test_planes import scenery


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ((1, 1, 2), 0.1),
        ((1, 77, 3), 1e-9),
        ((61, 3, 4), 0.02),
        ((7, 22, 12), 3),
        ((18, 37, 5), 1),
        ((35, 123, 4), 5),
        ((130, 131, 1), 8),
    ],
)
def test_planes(shape, step):
    values = scenery(*shape)
    values[..., 1::3] *= np.random.default_rng(0).random(values[..., 1::3].shape) < 0.1
    values[..., 2::5] = 0
    coded = pack_planes(values, step)
    source = Bytes(coded.payload)
    images, stored_step = read_planes(source, *shape)
    assert (source.at, stored_step) == (len(coded.payload), step)
    images, count = images.transpose(1, 2, 0), coded.decoded.shape[2]
    np.testing.assert_allclose(images[..., :count], coded.decoded, rtol=0, atol=0.02 * step)
    assert count and not images[..., count:].any()


@pytest.mark.parametrize(("count", "n_learned"), [(30, 0), (12, 0), (12, 2)])
@pytest.mark.parametrize("step", [4.0, 1e9])
def test_basis(count, n_learned, step):
    spectra = np.asarray(cppca.synthetic_scene(30, 30, 30), float).reshape(-1, 30)
    sensor = Sensor.seeded(30, count, 3, learned=spectra[[0, 500]][:n_learned])
    basis = choose_basis(sensor, spectra.mean(axis=0), np.cov(spectra.T), step, len(spectra))
    assert bool(basis.n_axes) == (step == 4)
    plain, projection = sensor.projection.matrices, basis.projection(sensor)
    offset, matrices = read_basis(Bytes(basis.payload), plain, n_learned, count == 30)
    np.testing.assert_allclose(offset, projection.offset, atol=0.01)
    np.testing.assert_allclose(matrices, projection.matrices, atol=1e-4)


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_tile(dtype):
    cube = np.array(cppca.synthetic_scene(14, 21, 20), dtype)
    cube[..., 4], cube[:3, :6], cube[9, 9, 9] = 7, -99, -99
    cube = as_cube(cube)
    cube.metadata = cppca.Metadata(nodata=-99, good_bands=[band != 11 for band in range(20)])
    data = cppca.encode(cube, snr=30)
    strip, file = StreamReader(data).strip(0), io.BytesIO(data)
    (packet,) = (packet for packet in find_packets(file, verify=True) if packet.kind == TILE)
    tile = LossyTile(packet.read(file), np.zeros((14, 21), int), 20, 20, dtype)
    np.testing.assert_allclose(tile.distortion, strip.distortion)
    np.testing.assert_allclose(tile.errors, strip.coding_errors)
    spectra = strip.projection.offset + tile.values @ strip.projection.matrices[0].T
    samples = tile.finish(spectra, nodata=-99)
    assert np.abs(samples - cppca.decode(data)).max() <= 1
    assert np.abs(samples - cppca.decode(data)).mean() < 0.01
