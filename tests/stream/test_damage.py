import contextlib
import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cppca
from cppca.stream.container.packets import HEADER_SIZE, SETUP, TILE, find_packets
from cppca.stream.container.summary import END_SIZE
from cppca.stream.container.writer import StreamWriter


@pytest.fixture(scope="module", params=[{"subrate": 0.5, "weights": "equal"}, {"max_error": 4}])
def stream(request, small):
    cube = small[..., ::4].astype(np.float32)
    cube[3:5, :20], cube[40, 7, 2] = np.nan, np.inf
    data = cppca.encode(cube, **request.param)
    return data, cppca.decode(data), list(find_packets(io.BytesIO(data), verify=True))


def assert_salvages_exactly(damaged, start, stop, stream):
    """Strips that lie outside the damaged bytes are recovered; all other rows are no-data."""
    _, clean, packets = stream
    intact = [p for p in packets if p.stop <= start or p.start >= stop]
    kept = [row for p in intact if p.kind == TILE for row in p.rows]
    if not kept or not any(p.kind == SETUP for p in intact):
        with pytest.raises(cppca.StreamError):
            cppca.decode(damaged, salvage=True)
        return
    cube = cppca.DecodedCube(damaged, salvage=True)
    decoded, lost = np.asarray(cube), sorted(set(range(len(clean))) - set(kept))
    assert [row for span in cube.lost_rows for row in span] == lost
    assert np.isnan(decoded[lost]).all()
    finite = np.isfinite(clean[kept])
    assert np.array_equal(np.isfinite(decoded[kept]), finite)
    # The model is fitted to fewer rows, so the pixels are close rather than equal.
    assert np.std(decoded[kept][finite] - clean[kept][finite]) < 0.15 * np.std(clean[kept][finite])


@settings(max_examples=30)
@given(st.data())
def test_a_flipped_bit_is_refused_and_costs_one_packet(stream, data):
    hit = data.draw(st.sampled_from(stream[2]))
    position = data.draw(st.integers(hit.start, hit.stop - 1))
    damaged = bytearray(stream[0])
    damaged[position] ^= 1 << data.draw(st.integers(0, 7))
    named = f"rows {hit.rows.start} to {hit.rows.stop - 1} " if hit.rows else "damaged"
    with pytest.raises(cppca.StreamError, match=named):
        cppca.decode(damaged)
    assert_salvages_exactly(damaged, position, position + 1, stream)


@settings(max_examples=30)
@given(st.data())
def test_missing_bytes_are_refused_and_the_rest_is_salvaged(stream, data):
    size = len(stream[0])
    marks = st.integers(0, size) | st.sampled_from([size, *(p.start for p in stream[2])])
    start, stop = sorted(data.draw(st.lists(marks, min_size=2, max_size=2, unique=True)))
    damaged = stream[0][:start] + stream[0][stop:]
    with pytest.raises(cppca.StreamError):
        cppca.decode(damaged)
    assert_salvages_exactly(damaged, start, stop, stream)


def test_extra_repeated_or_swapped_bytes_are_refused(stream):
    data, _, (_, first, second, *_) = stream
    one, two = data[first.start : first.stop], data[second.start : second.stop]
    for damaged in (
        data + b"\0",
        data + data,
        data.replace(one, one * 2),
        data.replace(one + two, two + one),
    ):
        with pytest.raises(cppca.StreamError, match="damaged"):
            cppca.decode(damaged)


def test_lost_rows_of_an_integer_cube_get_a_no_data_value(small, caplog):
    data = cppca.encode(small, snr=30)
    cube = cppca.DecodedCube(data[: len(data) // 2], salvage=True)
    lost = cube.lost_rows[0].start
    assert (cube[lost:] == cube.metadata.nodata).all()
    assert (cube[:lost] != cube.metadata.nodata).all()
    cppca.decode(data[: len(data) // 2], salvage=True)
    assert f"rows {lost} to 71" in caplog.text


def reseal(packets, data, kind, change):
    """The stream with some payloads changed, and every checksum and length made right."""
    writer, output = StreamWriter(packets[0].stream), b""
    for found in packets[:-1]:
        payload = data[found.start + HEADER_SIZE : found.stop]
        payload = change(payload) if found.kind == kind else payload
        if found.kind == SETUP:
            if not output:
                writer.use(payload)
            output += writer.setup()
        else:
            output += writer.tile(found.rows, found.columns, payload)
    return output + writer.end(None)


@settings(max_examples=100)
@given(
    st.sampled_from(["first_row", "n_rows", "first_column", "n_columns", "kind", "setup"]),
    st.sampled_from([0, 1, 7, 90, 65535]) | st.integers(0, 2**32 - 1),
    st.integers(0, 9),
)
def test_forged_headers_cause_only_our_error(stream, field, value, number):
    hit = stream[2][number % len(stream[2])]
    value = {"kind": b"SRCIEP"[value % 6 :][:1], "n_rows": value % 65536}.get(field, value)
    forged = bytearray(stream[0])
    forged[hit.start : hit.start + HEADER_SIZE] = hit._replace(**{field: value}).header
    if forged != stream[0] and hit is not stream[2][-1]:  # The end vouches for the other headers.
        with pytest.raises(cppca.StreamError):
            cppca.decode(forged)
    with contextlib.suppress(cppca.CPPCAError):
        assert cppca.decode(forged, salvage=True, jobs=1).ndim == 3


@settings(max_examples=150)
@given(
    st.sampled_from([SETUP, TILE]),
    st.integers(0, 130) | st.integers(0, 3000),
    st.binary(min_size=1, max_size=4) | st.sampled_from([b"\xff" * 4, b"\0" * 4, b"\xff\x7f"]),
    st.booleans(),
)
def test_absurd_fields_with_sound_checksums_cause_only_our_error(
    stream, kind, position, junk, salvage
):
    def change(payload):
        return payload[:position] + junk + payload[position + len(junk) :]

    absurd = reseal(stream[2], stream[0], kind, change)
    tracemalloc.start()
    try:
        with contextlib.suppress(cppca.CPPCAError):
            assert cppca.decode(absurd, salvage=salvage, jobs=1).ndim in (2, 3)
        assert tracemalloc.get_traced_memory()[1] < (4e8 if salvage else 1e8)
    finally:
        tracemalloc.stop()


def test_resealing_alone_changes_nothing(stream):
    assert reseal(stream[2], stream[0], SETUP, bytes)[:-END_SIZE] == stream[0][:-END_SIZE]


def test_a_newer_version_says_to_upgrade(stream):
    head = stream[0][:5] + b"\x04" + stream[0][6 : HEADER_SIZE - 4]
    with pytest.raises(cppca.StreamError, match=r"version 4.*upgrade"):
        cppca.decode(head + struct.pack("<I", zlib.crc32(head)) + stream[0][HEADER_SIZE:])


@pytest.mark.parametrize("data", [b"", b"CPPCA", b"hello" * 100, b"CPPCA" * 5000])
def test_other_bytes_are_not_a_stream(data):
    with pytest.raises(cppca.StreamError, match="not a cppca stream"):
        cppca.decode(data)


@pytest.mark.parametrize("options", [{}, {"max_error": 2}, {"bits_per_sample": 4}])
@pytest.mark.parametrize(
    ("dtype", "ends", "salvaged_type"),
    [("u1", [255], "u1"), ("u1", [0, 255], "u2"), ("i2", [-32768, 32767], "i4")],
)
def test_no_intact_sample_is_taken_for_a_lost_one(small, options, dtype, ends, salvaged_type):
    cube = (small[:48, :, ::4] // 64 + 20).clip(20, 200).astype(dtype)
    for number, value in enumerate(ends):
        cube[:, 10 * number : 10 * number + 10] = value
    encoder = cppca.StreamEncoder(90, 10, dtype, packet_bytes=800, latency=8, **options)
    data = encoder.push(cube) + encoder.finish()
    tile = [p for p in find_packets(io.BytesIO(data), verify=True) if p.kind == TILE][3]
    lost = np.zeros(cube.shape, bool)
    lost[np.ix_(tile.rows, tile.columns)] = True
    salvaged = cppca.DecodedCube(data[: tile.start] + data[tile.stop :], salvage=True)
    values = np.asarray(salvaged)
    assert values.dtype == salvaged_type
    assert np.array_equal(values == salvaged.metadata.nodata, lost)
    assert np.array_equal(values[~lost], cppca.decode(data)[~lost])


@pytest.mark.parametrize("ending", ["hdr", "tif", "nc", "zarr", "npy"])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i8"])
def test_every_format_marks_the_lost_pixels_of_a_cube_that_fills_its_type(tmp_path, dtype, ending):
    limits = np.iinfo(dtype)
    cube = np.random.default_rng(0).integers(limits.min, limits.max, (96, 64, 3), dtype, True)
    cube[:, 0, :2] = limits.min, limits.max
    data, path = cppca.encode(cube), tmp_path / f"out.{ending}"
    result = cppca.decode_file(data[: len(data) // 2], path, salvage=True)
    copy = cppca.read(path, **({"nodata": result.nodata} if ending == "npy" else {}))
    found = cppca.compare(cube, copy)
    assert (found.n_lost, found.max_error) == (3 * result.lost_pixels, 0)
    assert "lossless" not in result.coding


def test_salvage_passes_over_a_tile_that_has_sound_checksums_and_does_not_decode(stream):
    data, clean, packets = stream
    tile = [packet for packet in packets if packet.kind == TILE][1]
    payload = data[tile.start + HEADER_SIZE : tile.stop]
    damaged = reseal(packets, data, TILE, lambda found: found[:40] if found == payload else found)
    with pytest.raises(cppca.StreamError, match="--salvage"):
        cppca.decode(damaged)
    cube = cppca.DecodedCube(damaged, salvage=True)
    assert cube.lost_rows == [tile.rows]
    assert np.isnan(cube[tile.rows.start : tile.rows.stop]).all()
    assert np.nanmedian(np.abs(np.asarray(cube) - np.nan_to_num(clean, posinf=0))) < 10
