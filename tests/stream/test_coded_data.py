import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cppca.errors import StreamError
from cppca.screening.aside import SetAside
from cppca.stream.fields import Fields
from cppca.stream.v2.aside import pack_aside, unpack_aside
from cppca.stream.v2.entropy import rans, series
from cppca.stream.v2.entropy.rans import BELL, N_TABLES, family, table_for

integers = st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), 0])


def packed(values, numbers):
    encoder = rans.RansEncoder.start(family(BELL), len(values))
    rans.put_run(encoder, values, numbers)
    return encoder.finish()


def unpacked(data, numbers, dtype, cut=0):
    decoder = rans.RansDecoder.start(family(BELL), Fields(data))
    values = np.empty(len(numbers), dtype)
    for run in (slice(cut), slice(cut, None)):
        rans.take_run(decoder, numbers[run], values[run])
    decoder.finish()
    return values


@given(st.lists(st.tuples(integers, st.integers(0, N_TABLES - 1))), st.integers(0, 9))
def test_any_value_survives_any_table(pairs, cut):
    values = np.array([value for value, _ in pairs], np.int64)
    numbers = np.array([number for _, number in pairs], np.uint16)
    assert unpacked(packed(values, numbers), numbers, np.int64, cut).tolist() == values.tolist()


@pytest.mark.parametrize("spread", [0.01, 0.17, 0.5, 3, 40, 3000])
def test_sizes_are_near_the_entropy(spread):
    values = np.rint(np.random.default_rng(0).normal(0, spread, 200_000)).astype(np.int32)
    numbers = np.full(len(values), table_for(np.float32(np.abs(values).mean())), np.uint16)
    shares = np.unique(values, return_counts=True)[1] / len(values)
    ideal = -(shares * np.log2(shares)).sum()
    assert 8 * len(packed(values, numbers)) / len(values) < 1.01 * ideal + 0.005 + 0.03 * (
        spread > 0.2
    )


def test_damaged_coded_data_is_noticed():
    random = np.random.default_rng(1)
    numbers = random.integers(30, 50, 300).astype(np.uint16)
    data = packed(random.integers(-2, 3, 300).astype(np.int32), numbers)
    for damaged in (data[:-1], data[:2] + random.bytes(len(data) - 2), b"\xff" * 30, bytes(30)):
        with pytest.raises(StreamError):
            unpacked(damaged, numbers, np.int32)


@given(st.lists(st.tuples(integers, st.integers(1, 40))))
def test_series_survive(runs):
    values = [value for value, length in runs for _ in range(length)]
    fields = Fields(series.pack_integers(np.array(values, np.int64)) + b"next")
    assert series.unpack_integers(fields, len(values)).tolist() == values
    assert fields.rest() == b"next"


SHAPE = (16, 100, 50)


def survives(aside, dtype):
    arguments = SHAPE, np.dtype(dtype)
    data = pack_aside(aside, *arguments)
    fields = Fields(data)
    found = unpack_aside(fields, *arguments)
    assert not fields
    for name in ("fills", "constants", "samples"):
        assert getattr(found, name).tobytes() == getattr(aside, name).tobytes()
    for name in ("labels", "constant_bands", "positions", "flagged_bands"):
        assert getattr(found, name).tolist() == getattr(aside, name).tolist()
    return len(data)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u8", "f2", "f4", "f8"])
def test_what_is_set_aside_keeps_every_bit(dtype):
    random = np.random.default_rng(2)
    values = np.frombuffer(random.bytes(400 * np.dtype(dtype).itemsize), dtype)
    aside = SetAside(
        fills=values[:100].reshape(2, 50),
        labels=random.integers(0, 3, 1600).astype(np.uint8),
        constant_bands=np.array([0, 1, 49]),
        constants=values[100:103],
        positions=np.sort(random.choice(80_000, 297, replace=False)),
        samples=values[103:],
        flagged_bands=np.array([7]),
    )
    survives(aside, dtype)
    assert survives(SetAside(), dtype) == 1


@pytest.mark.parametrize(
    "where",
    [np.s_[2:9, 10:60], np.s_[:, :, 7], np.s_[:, [3, 40, 77], [5, 9, 30]], np.s_[4, 5, 10:40]],
)
def test_regular_masks_are_cheap(where):
    mask = np.zeros(SHAPE, bool)
    mask[where] = True
    positions = np.flatnonzero(mask)
    aside = SetAside(positions=positions, samples=np.full(len(positions), np.nan, np.float32))
    assert survives(aside, "f4") < 70


@given(st.binary(max_size=60), st.integers(0, 15))
def test_nonsense_set_aside_is_refused_or_in_range(data, present):
    try:
        aside = unpack_aside(Fields(bytes([present]) + data), (3, 4, 5), np.dtype("i2"))
    except StreamError:
        return
    assert (aside.positions < 60).all() and (aside.constant_bands < 5).all()
