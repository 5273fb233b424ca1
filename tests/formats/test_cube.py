import pickle
from functools import partial

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from cppca.cube.cube import LazyArray, StoredCube
from cppca.errors import InputError
from cppca.formats.arrays import DaskCube, as_cube
from cppca.formats.containers.write_cf import label


def spy(values, chunks=None):
    """A cube, and the list of row spans that it has fetched."""
    spans = []

    def fetch(key):
        spans.append((key[0].start, key[0].stop))
        return values[key]

    return StoredCube(LazyArray(values.shape, values.dtype, fetch, chunks)), spans


@pytest.mark.parametrize(
    "key",
    [
        *np.s_[2, -1, 1:4, ::-2, 5:2, ..., None, True],
        (),
        [5, 0, 5],
        np.s_[..., 1],
        np.s_[..., 1, 2, 3],
        np.s_[1, ..., 2],
        np.s_[1, 2, 3],
        np.s_[1, :, [0, 2]],
        np.s_[1:6:2, [0, 1], [2, 3]],
        np.s_[[4, 1], :, [2, 3]],
        np.s_[:, 1, None, [0, 2]],
        np.arange(7) > 4,
        np.eye(7, 5, dtype=bool),
        np.s_[..., np.eye(5, 4, dtype=bool)],
        np.s_[:, [0, 1], ..., [2, 3]],
    ],
    ids=str,
)
def test_indexing_is_numpys(values, key):
    assert_array_equal(as_cube(values)[key], values[key], strict=True)


def test_indexing_reads_only_the_rows_it_needs(values):
    cube, spans = spy(values)
    cube[2:4, 0], cube[[6, 0]]
    assert spans == [(2, 4), (0, 1), (6, 7)]
    with pytest.raises(IndexError):
        cube[7]


def test_each_chunk_is_fetched_once(values):
    cube, spans = spy(values, chunks=(5, 1, 1))
    for row in range(0, 7, 2):
        assert_array_equal(cube.read_rows(row, row + 2), values[row : row + 2])
    assert spans == [(0, 5), (5, 7)]


def test_an_array_is_not_copied(values):
    assert np.shares_memory(as_cube(values).read_rows(1, 3), values)
    assert not np.shares_memory(np.array(as_cube(values)), values)
    assert repr(as_cube(values)) == "<Cube 7 rows × 5 cols × 4 bands, int16>"


def test_a_table_is_a_cube_of_one_column(values):
    cube = as_cube(values[:, 0].tolist())
    assert (cube.flat, cube.shape, cube.read_rows(0, 2).shape) == (True, (7, 1, 4), (2, 1, 4))
    assert_array_equal(cube, values[:, 0])


@pytest.mark.parametrize(
    "source",
    [
        *(np.ones((2, 2, 2), dtype) for dtype in (bool, complex, object, str)),
        *map(np.ones, [(), (3,), (0, 2, 2), (2, 2, 2, 2), (1, 1, 5000)]),
        [[1, 2], [3]],
        None,
        xr.Dataset(),
        xr.DataArray([1, 2]),
        da.ones((4, 2))[da.ones(4) > 0],
    ],
)
def test_what_is_not_a_cube_is_refused(source):
    with pytest.raises(InputError):
        as_cube(source)


def test_masked_samples_keep_their_own_value_if_it_is_theirs_alone(values):
    values[0] = -9999
    assert as_cube(np.ma.masked_equal(values, -9999)).metadata.nodata == -9999
    assert as_cube(np.ma.array(values)).metadata.nodata is None


@pytest.mark.parametrize(
    ("valid", "nodata"),
    [
        (np.array([1, 2], "f4"), np.nan),
        (np.array([1, 2], "i2"), -32768),
        (np.array([1, 2], "u1"), 255),
        (np.array([0, 254, 255], "u1"), 1),
    ],
)
def test_other_masked_samples_get_an_unused_value(valid, nodata):
    masked = np.ma.array([valid, valid], mask=[[True] * len(valid), [False] * len(valid)])
    cube = as_cube(masked)
    assert_array_equal(cube.metadata.nodata, nodata)
    assert_array_equal(cube, [[nodata] * len(valid), valid])
    assert_array_equal(masked.data[0], valid)


def test_a_mask_needs_a_value_to_spare():
    masked = np.ma.array(np.arange(512).astype("u1").reshape(2, 256))
    masked[0, 0] = np.ma.masked
    with pytest.raises(InputError, match="wider"):
        as_cube(masked)


@pytest.mark.parametrize("wrap", [np.asarray, partial(da.from_array, chunks=3)])
def test_a_data_array_brings_its_labels(values, metadata, wrap):
    made = label(values.shape, metadata)
    own = made.pop("cube")
    coordinates = {name: (v.dimensions, v.store, v.attributes) for name, v in made.items()}
    array = xr.DataArray(wrap(values), coordinates, own.dimensions, attrs=own.attributes)
    cube = pickle.loads(pickle.dumps(as_cube(array.transpose("wavelength", "x", "y"))))
    assert cube.metadata == metadata
    assert_array_equal(cube[1:5], values[1:5])
    assert isinstance(cube, DaskCube) == (wrap is not np.asarray)
    assert as_cube(array[::2, :1]).metadata.transform == pytest.approx(
        (30, 0, 366975.1, 0, -60, 5807100.7)
    )
    assert as_cube(array[[0, 1, 5]]).metadata.transform is None


def test_a_dask_array_stays_lazy(values):
    def fail(block):
        raise AssertionError

    as_cube(da.from_array(values).map_blocks(fail, meta=values[:0]))
    cube = as_cube(da.from_array(values[:, 0], chunks=2))
    assert (cube.array.shape, cube.row_chunk) == ((7, 1, 4), 2)


def test_a_memory_map_names_its_file(tmp_path, values):
    np.save(tmp_path / "x.npy", values)
    assert as_cube(np.load(tmp_path / "x.npy", mmap_mode="r")).files == (tmp_path / "x.npy",)
