import numpy as np
import pytest

import cppca


def exported(folder, bits=16, **options):
    cppca.export_sensor(cppca.make_sensor(40, subrate=0.4, **options), folder / "s.npz", bits=bits)
    with np.load(folder / "s.npz") as archive:
        arrays = dict(archive)
    rows, columns = np.indices((72, 90))
    return arrays, (columns + arrays["row_shift"] * rows) % arrays["n_partitions"]


def captured(folder, values, arrays, *, tables):
    kept = {k: v for k, v in arrays.items() if tables or not ("matrices" in k or "fixed" in k)}
    np.savez(folder / "c.npz", values=values, **kept)
    return cppca.load_measurements(folder / "c.npz")


@pytest.mark.parametrize("design", ["uniform", "smooth"])
def test_the_seed_stands_for_a_weighted_sensor_of_any_design(small, tmp_path, design):
    arrays, partition = exported(tmp_path, design=design, weights=np.linspace(3, 0.2, 40))
    values = np.einsum("rcn,rcnk->rck", small, arrays["matrices"][partition])
    for tables in (True, False):
        loaded = captured(tmp_path, values, arrays, tables=tables)
        assert loaded.sensor.custom is None
        assert np.array_equal(loaded.matrices, arrays["matrices"])


@pytest.mark.parametrize(("bits", "tables"), [(4, True), (7, False), (10, True)])
@pytest.mark.parametrize("fixed", [True, False])
def test_the_values_show_whether_fixed_point_took_them(small, tmp_path, bits, tables, fixed):
    arrays, partition = exported(tmp_path, bits)
    used = arrays["fixed_matrices"] / arrays["fixed_scale"] if fixed else arrays["matrices"]
    values = np.einsum("rcn,rcnk->rck", small / 7, used[partition])
    assert np.array_equal(captured(tmp_path, values, arrays, tables=tables).matrices, used)


def test_the_index_tables_add_up_to_the_sums(small, tmp_path):
    arrays, partition = exported(tmp_path, 2, design="sums", seed=5)
    sums, (rows, columns) = np.zeros((72, 90, 16), np.int64), np.indices((72, 90, 1, 1))[:2]
    terms = small[..., None] * arrays["sum_signs"][partition]
    np.add.at(sums, (rows, columns, arrays["sum_indices"][partition]), terms)
    loaded = captured(tmp_path, sums, arrays, tables=True)
    assert loaded.sensor.design == "sums"
    assert np.array_equal(sums, cppca.project(small, subrate=0.4, design="sums", seed=5).values)
