"""The codec, used through Zarr as its users do."""

import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import cppca
from cppca.integrations.chunks import pack_chunk, unpack_chunk
from cppca.integrations.zarr_codec import ZarrCodec

TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
GOLDEN = Path(__file__).with_name("golden_chunks.npz")


def stored(cube, store=None, max_error=0, band_axis=-1, **options):
    codec = ZarrCodec(max_error=max_error, band_axis=band_axis)
    store = {} if store is None else store
    return zarr.create_array(store, data=cube, serializer=codec, compressors=None, **options)


def worst(first, second):
    return np.abs(np.asarray(first, float) - second).max()


@pytest.mark.parametrize("max_error", [0, 3])
@pytest.mark.parametrize("shards", [None, (2, 32, 12, 32)])
def test_time_shards_and_edges_come_back(small, max_error, shards):
    cube = np.stack([small[:20, :25, :12], small[20:40, :25, :12], small[40:60, :25, :12]])
    cube, store = np.moveaxis(cube, 3, 2), {}
    stored(cube, store, max_error, 2, chunks=(2, 16, 12, 16), shards=shards)
    array = zarr.open_array(store)
    assert array.serializer == ZarrCodec(max_error=max_error, band_axis=2)
    assert worst(array[:], cube) == max_error


@settings(max_examples=40)
@given(st.data())
def test_the_bound_survives_rewriting_for_any_samples(data):
    dtype = np.dtype(data.draw(st.sampled_from(TYPES)))
    fill = data.draw(st.just(0) | arrays.from_dtype(dtype))
    bound = data.draw(st.sampled_from([0, 1e-30, 0.01, 0.5, 1, 4, 300.7, 1e19, 1.7e308]))
    near = st.integers(0, 30).map(dtype.type)
    elements = arrays.from_dtype(dtype) | near | near | st.just(dtype.type(fill))
    truth = data.draw(arrays.arrays(dtype, (4, 3, 2), elements=elements))
    held = truth.copy()
    for row in range(3):
        held[row] = truth[row] = data.draw(arrays.arrays(dtype, (3, 2), elements=elements))
        held = unpack_chunk(pack_chunk(held, -1, bound, fill), held.shape, dtype).copy()
        assert np.array_equal(held == dtype.type(fill), truth == dtype.type(fill))
        exact = ~np.isfinite(truth) | (bound == 0)
        assert held[exact].tobytes() == truth[exact].tobytes()
        pairs = zip(held[~exact].tolist(), truth[~exact].tolist(), strict=True)
        assert all(abs(first - second) <= bound for first, second in pairs)


@pytest.mark.parametrize(("dtype", "bound"), [("u2", 4), ("f4", 4), ("i2", [0, 1, 9] * 4)])
def test_ten_partial_rewrites_stay_within_the_bound(small, dtype, bound):
    truth, random = small[:24, :24, :12].astype(dtype), np.random.default_rng(0)
    array = stored(truth, max_error=bound)
    for start in range(10):
        part = np.s_[start : start + 3, 2 * start :, 3:]
        array[part] = truth[part] = truth[part] + random.integers(0, 90, truth[part].shape)
    errors = np.abs(array[:].astype(float) - truth).max(axis=(0, 1))
    assert (errors <= bound).all()
    assert errors.max() > 3


@pytest.mark.parametrize("encoding", [{}, {"fill_value": -9999}])
def test_xarray_and_dask_keep_the_mask(small, tmp_path, encoding):
    cube = small[:30, :30, :10].astype("f4")
    cube[:4], cube[20, 20, 3] = np.nan, np.nan
    dataset = xarray.Dataset({"cube": (("y", "x", "band"), cube)}).chunk(y=16)
    packing = {"dtype": "int16", "_FillValue": -9999, **encoding}
    coding = {"serializer": ZarrCodec(max_error=2), "compressors": None, **packing}
    dataset.to_zarr(tmp_path, zarr_format=3, consolidated=False, encoding={"cube": coding})
    found = xarray.open_zarr(tmp_path, consolidated=False).cube.values
    assert np.array_equal(np.isnan(found), np.isnan(cube))
    assert np.nanmax(np.abs(found - cube)) == 2


def test_a_reader_imports_nothing_and_numba_waits_for_a_chunk(small, tmp_path):
    stored(small[:8, :8], tmp_path)
    program = """
import sys, zarr
array = zarr.open_array(sys.argv[1])
print("numba" in sys.modules, array[:].sum())
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output.split() == ["False", str(small[:8, :8].sum())]


def test_a_chunk_starts_no_thread(small, monkeypatch):
    monkeypatch.delattr(threading.Thread, "start")
    data = pack_chunk(small, -1, 0, 0)
    assert np.array_equal(unpack_chunk(data, small.shape, small.dtype), small)


def test_chunks_cost_little_more_than_one_stream(scene):
    cube = scene("jasper_ridge")
    assert stored(cube, chunks=(50, 100, 198)).nbytes_stored() < 1.15 * len(cppca.encode(cube))


def test_padding_and_markers_cost_almost_nothing(small):
    plain = stored(small, chunks=small.shape).nbytes_stored()
    assert stored(small, chunks=(100, 128, 64), fill_value=-1).nbytes_stored() < plain + 50
    marked = np.where(np.indices((72, 90)).sum(axis=0)[..., None] < 40, -9999, small)
    assert stored(marked.astype("i2"), chunks=small.shape).nbytes_stored() < plain


@pytest.mark.parametrize(
    ("cube", "options", "message"),
    [
        (np.ones((4, 4, 3)), {"max_error": -1}, "from 0 up"),
        (np.ones((4, 4, 3)), {"max_error": "noise"}, "from 0 up"),
        (np.ones((4, 4, 3)), {"max_error": [1, 2]}, "2 bounds for 3 bands"),
        (np.ones((4, 4, 3)), {"max_error": [1, 2, 3], "chunks": (4, 4, 2)}, "every band"),
        (np.ones((4, 4, 3)), {"band_axis": 3}, "3 axes"),
        (np.ones((4, 4, 3), "c8"), {"shards": (4, 4, 3), "chunks": (2, 2, 3)}, "real"),
    ],
)
def test_what_cannot_be_coded_is_refused(cube, options, message):
    with pytest.raises(cppca.InputError, match=message):
        stored(cube, **options)


@pytest.mark.parametrize("max_error", [0, 2])
def test_a_damaged_or_forged_chunk_ends_in_an_error(small, max_error):
    cube = small[:6, :6, :4]
    data = pack_chunk(cube, -1, max_error, -7)
    for short in (b"", bytes(4), data[:-1]):
        with pytest.raises(cppca.StreamError):
            unpack_chunk(short, cube.shape, cube.dtype)
    n_refused = 0
    for place in range(len(data) - 4):
        forged = bytearray(data[:-4])
        forged[place] ^= 0x83
        with pytest.raises(cppca.StreamError, match="damaged"):
            unpack_chunk(bytes(forged) + data[-4:], cube.shape, cube.dtype)
        forged += zlib.crc32(forged).to_bytes(4, "little")
        try:
            assert unpack_chunk(bytes(forged), cube.shape, cube.dtype).shape == cube.shape
        except cppca.StreamError:
            n_refused += 1
    assert n_refused > len(data) // 2


@pytest.mark.parametrize("name", ["padded", "signed", "floats"])
def test_chunks_of_version_1_still_open_and_the_grid_has_not_moved(name):
    """The file was written once, by the first release of the codec. Never make it again."""
    with np.load(GOLDEN) as golden:
        chunk, decoded, original, *options = (
            golden[f"{name}_{part}"]
            for part in ("chunk", "decoded", "original", "band_axis", "max_error", "fill")
        )
    for data in (chunk.tobytes(), pack_chunk(original, *(option.tolist() for option in options))):
        assert unpack_chunk(data, decoded.shape, decoded.dtype).tobytes() == decoded.tobytes()


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("n_times", [0, 2])
def test_the_band_axis_is_found(small, axis, n_times):
    cube = np.moveaxis(small[:40, :40], 2, axis)
    cube = np.stack([cube + time for time in range(n_times)]) if n_times else cube
    sizes = []
    for codec in (cppca.ZarrCodec(), cppca.ZarrCodec(band_axis=axis - 3)):
        array = zarr.create_array(
            {}, data=cube, chunks=cube.shape, serializer=codec, compressors=None
        )
        assert np.array_equal(array[:], cube)
        sizes.append(array.nbytes_stored())
    assert abs(sizes[0] - sizes[1]) < 40
