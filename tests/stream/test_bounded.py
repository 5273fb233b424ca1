import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cppca
from cppca.cube.validity import Validity, is_invalid
from cppca.encoding.exact.design import design_predictor
from cppca.encoding.exact.tile import code_samples
from cppca.encoding.sample import cut_patches
from cppca.errors import StreamError
from cppca.stream.fields import Fields
from cppca.stream.v2.exact.parameters import Predictor
from cppca.stream.v2.exact.tile import unpack_samples

from .second_reader import coded, exact

TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
KINDS = ["scene", "bytes", "ends", "lattice", "wide", "spiky"]


def generated(kind, shape, dtype, seed):
    """Samples that a predictor suits, or that are meant to trouble it."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    rows, columns, bands = np.indices(shape)
    scene = (2 + np.sin(rows / 3 + columns / 5)) * (2 + np.cos(bands / 7)) / 10
    scene += random.normal(0, 0.004, shape)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    ends = np.array([limits.min, limits.max], dtype)
    if kind == "bytes":
        return np.frombuffer(random.bytes(scene.size * dtype.itemsize), dtype).reshape(shape)
    if kind == "ends" and dtype.kind != "f":
        near = random.integers(0, 9, shape).astype(dtype)
        return np.where(scene > 0.4, ends[1] - near, ends[0] + near)
    if kind == "lattice":
        whole = np.rint(scene * 40)
        return (whole * 0.37 - 5.1 if dtype.kind == "f" else whole * 3 + 1).astype(dtype)
    if kind == "wide" and dtype.kind == "f":
        return ((scene - 0.3) * float(limits.max) ** random.uniform(-1, 0.7, shape[2])).astype(
            dtype
        )
    if kind == "wide":
        return (scene * float(limits.max)).astype(dtype)
    block = ((scene - 0.2 * (dtype.kind != "u")) * 120).astype(dtype)
    if kind in ("spiky", "ends"):
        odd = ends
        if dtype.kind == "f":
            payloads = (ends.view(f"u{dtype.itemsize}") | 1 << limits.nmant) - np.uint8(3)
            specials = np.array([np.inf, -np.inf, -0.0, 0, limits.smallest_subnormal], dtype)
            odd = np.concatenate([ends, payloads.view(dtype), specials])
        block.flat[random.integers(0, block.size, 12)] = random.choice(odd, 12)
        block[0, 1:3] = block[0, :1]
        block[-1, -1] = odd[-1]
        block[..., shape[2] // 2] = odd[2 % len(odd)]
    return block


def designed(block, bounds, nodata=None):
    bounds = np.full(block.shape[2], bounds, float)

    def sample(n_pixels, width):
        return [cut_patches(0, block, Validity(cppca.Metadata(nodata=nodata)), n_pixels, width)]

    return design_predictor(sample, len(bounds), bounds, 100_000, block[..., 0].size)


def pack_samples(block, predictor, nodata, invalid):
    return code_samples(block, predictor, Validity(cppca.Metadata(nodata=nodata)), invalid)[:2]


def round_trip(block, predictor, nodata=None, marked=False):
    """The payload and what it decodes to, by the predictor as a reader has it."""
    payload, promised = pack_samples(block, predictor, nodata, is_invalid(block, nodata) | marked)
    fields = Fields(predictor.payload)
    parsed, out = (
        Predictor.parse(fields, block.shape[2], block.dtype),
        np.ones_like(block, order="C"),
    )
    unpack_samples(payload, parsed, out, nodata)
    assert not fields and out.tobytes() == promised.tobytes()
    return payload, out


def assert_within(block, decoded, bounds, nodata=None):
    unsigned = f"u{block.itemsize}"
    changed = block.view(unsigned) != decoded.view(unsigned)
    before, after = block[changed].tolist(), decoded[changed].tolist()
    bounds = np.broadcast_to(bounds, block.shape)[changed].tolist()
    assert all(b and abs(x - y) <= b for x, y, b in zip(before, after, bounds, strict=True))
    assert nodata not in before and nodata not in after
    if changed.any():
        finite = block[np.isfinite(block)]
        assert finite.min().item() <= min(after) and max(after) <= finite.max().item()


shapes = st.tuples(st.integers(1, 20), st.integers(1, 20), st.sampled_from([1, 2, 9, 13]))
bounds = st.sampled_from([0, 0, 1e-9, 0.3, 1, 2.5, 7, 1000, 1e12, 1e300])


@pytest.mark.parametrize("dtype", TYPES)
@settings(max_examples=int(os.environ.get("CPPCA_EXAMPLES", "15")))
@given(
    shapes,
    st.tuples(st.sampled_from(KINDS), st.sampled_from([None, None, *KINDS])),
    st.lists(bounds, min_size=1, max_size=2),
    st.sampled_from([None, 0, 16]),
    st.integers(0, 99),
)
def test_the_bound_holds_for_any_block_and_predictor(dtype, shape, kinds, some, nodata, seed):
    block, each = generated(kinds[0], shape, dtype, seed), np.resize(some, shape[2])
    sample = block if kinds[1] is None else generated(kinds[1], shape, dtype, seed + 1)
    payload, decoded = round_trip(block, designed(sample, each, nodata), nodata)
    assert_within(block, decoded, each, nodata)
    assert len(payload) < 1.01 * block.nbytes + 32


@pytest.mark.parametrize("shape", [(1, 3000, 3), (3000, 1, 3), (70, 90, 1), (2, 3, 4096)])
def test_long_shapes(shape):
    block = generated("scene", shape, "i2", 0)
    assert_within(block, round_trip(block, designed(block, 1))[1], 1)


@pytest.fixture(scope="module")
def tile(small):
    return small[:24]


def size(block, bound=0, nodata=None, marked=False):
    return len(round_trip(block, designed(block, bound, nodata), nodata, marked)[0])


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype("f4"),
        lambda x: x / 5376,
        lambda x: x * np.float32(1e-4),
        lambda x: (x * np.float32(1e-4)).astype("f8"),
        lambda x: (x * 0.0123 - 7.7).astype("f4"),
        lambda x: x.astype("i4") * 9 + 2,
        lambda x: np.minimum(x.astype("i4") * 9, 9 * int(np.percentile(x, 99.8)) + 4),
        lambda x: x.astype("u4") + 4_000_000_000,
    ],
)
def test_integers_in_disguise_cost_what_integers_do(tile, convert):
    assert size(convert(tile)) < 1.05 * size(tile)


def test_a_bound_on_floats_is_used_in_full(tile):
    floats = (tile + np.random.default_rng(0).uniform(-0.5, 0.5, tile.shape)).astype("f4")
    assert size(floats, 4.5) < 1.02 * size(tile, 4)
    assert size(floats.astype("f8")) < 1.01 * size(floats) < 0.7 * floats.nbytes


def test_invalid_samples_come_back_and_cost_little(tile):
    damaged, marked = tile.copy(), np.zeros((*tile.shape[:2], 1), bool)
    damaged[:, 7, 5] = damaged[3, 20:30] = damaged[9, 9, 9] = -9999
    damaged[15, 40, 20], marked[20, 50] = 32767, True
    payload, decoded = round_trip(damaged, designed(damaged, 4, -9999), -9999, marked)
    kept = (damaged != tile) | marked
    assert (decoded[kept] == damaged[kept]).all()
    assert len(payload) < 1.02 * size(tile, 4)


def test_valid_samples_avoid_the_nodata_value(tile):
    block = tile - int(np.median(tile))
    assert ((round_trip(block, designed(block, 8, 0), 0)[1] == 0) == (block == 0)).all()


def test_saturated_samples_stay_saturated(tile):
    top = int(np.percentile(tile, 97))
    block = np.minimum(tile, top)
    assert (round_trip(block, designed(block, 4))[1][block == top] == top).all()


def test_twins_are_nearly_free(tile):
    assert size(tile.repeat(2, axis=1)) < 1.1 * size(tile)


def test_memory_order_and_pickling_change_nothing(tile):
    predictor = designed(tile, 16)
    assert predictor.n_guides
    copy, turned = pickle.loads(pickle.dumps(predictor)), np.asfortranarray(tile)
    assert pack_samples(turned, copy, None, None)[0] == pack_samples(tile, predictor, None, None)[0]


@pytest.mark.parametrize(("kind", "dtype"), [("spiky", "i2"), ("wide", "f4"), ("lattice", "f8")])
def test_damage_is_refused_or_harmless(kind, dtype):
    block, random = generated(kind, (9, 14, 13), dtype, 0), np.random.default_rng(0)
    predictor = designed(block, np.resize([2, 0], 13), 16)
    payload, decoded = round_trip(block, predictor, 16)
    for _ in range(150):
        data, out = bytearray(predictor.payload + payload), np.empty_like(block)
        data[random.integers(min(len(data), 400))] = random.integers(256)
        fields = Fields(bytes(data))
        try:
            parsed = Predictor.parse(fields, 13, block.dtype)
            unpack_samples(fields.rest(), parsed, out, 16)
        except StreamError:
            continue
        assert out.tobytes() == decoded.tobytes()


def test_another_processor_decodes_the_same_bytes_from_a_read_only_install(tile, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        Path(cppca.__file__).parent, source / "cppca", ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in the cache folder's place stops even the superuser from writing there.
    for folder in [path.parent for path in source.rglob("__init__.py")]:
        (folder / "__pycache__").touch()
    data = cppca.encode(tile, max_error=6)
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {
        "PYTHONPATH": str(source),
        "NUMBA_CPU_NAME": "generic",
        "OPENBLAS_CORETYPE": "Prescott",
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    program = "import sys, cppca; sys.stdout.buffer.write(cppca.decode(sys.stdin.buffer.read()))"
    first, second = (
        subprocess.run(
            [sys.executable, "-c", program], input=data, env=environment, capture_output=True
        )
        for _ in range(2)
    )
    assert first.stdout == second.stdout == cppca.decode(data).tobytes()
    assert first.stderr.count(b"compiling") == 1 and not second.stderr


def by_the_second_reader(predictor, payload, shape, nodata):
    source = coded.Bytes(predictor.payload)
    parsed = exact.Predictor(source, shape[2], predictor.grid.dtype.str[1:])
    assert source.at == len(predictor.payload)
    return exact.read_tile(payload, parsed, *shape[:2], nodata)


@pytest.mark.parametrize(
    ("dtype", "kind", "sample", "shape", "some"),
    [
        ("i2", "spiky", "scene", (9, 18, 13), [0]),
        ("i2", "spiky", "scene", (17, 10, 13), [3]),
        ("u1", "scene", "scene", (33, 81, 1), [1]),
        ("u2", "bytes", "scene", (3, 5, 2), [0]),
        ("u4", "lattice", "lattice", (9, 18, 9), [0, 4]),
        ("i8", "wide", "wide", (9, 18, 2), [0, 1000]),
        ("f2", "scene", "scene", (9, 18, 9), [0.3]),
        ("f4", "spiky", "lattice", (9, 18, 9), [0, 2]),
        ("f4", "lattice", "lattice", (9, 18, 9), [0, 1.2]),
        ("f8", "spiky", "scene", (9, 18, 9), [0, 1e-9]),
    ],
)
def test_a_reader_written_from_the_format_page_agrees(dtype, kind, sample, shape, some):
    block = generated(kind, shape, dtype, 1)
    if kind == "scene":
        block = np.minimum(block, np.sort(block, axis=None)[-200])
    predictor = designed(generated(sample, shape, dtype, 1), np.resize(some, shape[2]), 16)
    payload, decoded = pack_samples(block, predictor, 16, is_invalid(block, 16))
    assert by_the_second_reader(predictor, payload, shape, 16) == decoded.tobytes()
