"""Files that hold several streams, or one in disorder; packets; and reading through an index."""

import io
import random
from pathlib import Path

import numpy as np
import pytest

import cppca
from cppca.stream.container.packets import TILE, find_packets

GOLDEN = Path(__file__).parents[1] / "golden"


def streamed(cube, **options):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, **options)
    return encoder.push(cube) + encoder.finish()


def pieces(data):
    return [data[p.start : p.stop] for p in find_packets(io.BytesIO(data), verify=True)]


@pytest.mark.parametrize("dark_lines", [0, 16])
@pytest.mark.parametrize("options", [{}, {"bits_per_sample": 1}])
def test_each_pass_of_a_file_can_be_taken_out_and_none_is_mixed(small, options, dark_lines):
    cubes = [np.pad(cube, ((dark_lines, 0), (0, 0), (0, 0))) for cube in (small, small[::-1])]
    first, second = (streamed(cube, **options) for cube in cubes)
    for head in (first, first[: len(first) * 2 // 3]):
        for salvage in (False, True):
            with pytest.raises(cppca.StreamError, match=r"2 streams.*--stream"):
                cppca.decode(head + second, salvage=salvage)
        assert len(cppca.info(head + second)["streams"]) == 2
        assert np.array_equal(cppca.decode(head + second, stream=1), cppca.decode(second))
        kept = cppca.decode(head + second, stream=0, salvage=True)
        assert len(kept) >= 32
        assert np.array_equal(kept, cppca.decode(first)[: len(kept)])
    with pytest.raises(cppca.InputError, match="from 0 to 1"):
        cppca.decode(first + second, stream=2)


def test_the_halves_of_two_passes_do_not_make_one(small):
    first, second = (pieces(streamed(cube, max_error=2)) for cube in (small, small[::-1]))
    with pytest.raises(cppca.StreamError, match="2 streams"):
        cppca.decode(b"".join(first[:3] + second[3:]), salvage=True)


def test_version_1_streams_are_told_apart_by_their_setups():
    paths = [GOLDEN / f"{name}.cppca" for name in ("blind", "two_frames", "learned_weighted")]
    data = b"".join(path.read_bytes() for path in paths)
    with pytest.raises(cppca.StreamError, match="3 streams"):
        cppca.decode(data, salvage=True)
    for number, path in enumerate(paths):
        assert np.array_equal(cppca.decode(data, stream=number), cppca.decode(path))


@pytest.mark.parametrize("options", [{"max_error": 3}, {"subrate": 0.5, "step": 8}])
def test_packets_are_salvaged_in_any_order(small, options):
    data = streamed(small, packet_bytes=3000, **options)
    shuffled = pieces(data)
    random.Random(0).shuffle(shuffled)
    with pytest.raises(cppca.StreamError, match="damaged"):
        cppca.decode(b"".join(shuffled))
    assert np.array_equal(cppca.decode(b"".join(shuffled), salvage=True), cppca.decode(data))


@pytest.mark.parametrize(
    "options", [{}, {"max_error": 3}, {"bits_per_sample": 1}, {"subrate": 0.4, "step": 8}]
)
def test_a_lost_packet_costs_just_its_pixels(small, snr, options):
    cube = small.copy()
    cube[:, :9], cube[:40, 30:, 3] = 77, 5
    data = streamed(cube, packet_bytes=1000, latency=8, **options)
    packets = list(find_packets(io.BytesIO(data), verify=True))
    assert max(packet.stop - packet.start for packet in packets) <= 1000
    lost, damaged = np.zeros(cube.shape[:2], bool), bytearray(data)
    for tile in [packet for packet in packets if packet.kind == TILE][1::5]:
        damaged[tile.stop - 1] ^= 1
        lost[np.ix_(tile.rows, tile.columns)] = True
    salvaged = cppca.DecodedCube(damaged, salvage=True)
    values, clean = np.asarray(salvaged), cppca.decode(data)
    assert salvaged.lost_pixels == lost.sum()
    assert np.array_equal((values == salvaged.metadata.nodata).any(axis=2), lost)
    assert snr(cube[~lost], values[~lost]) >= snr(cube[~lost], clean[~lost]) - 0.3
    assert snr(cube, clean) > 35
    assert (clean[:, :9] == 77).all()


@pytest.mark.parametrize("options", [{}, {"max_error": 8}, {"bits_per_sample": 1}])
def test_a_pass_survives_the_loss_of_both_ends(small, options):
    data = streamed(np.concatenate([small, small[::-1]]), **options)
    cube = cppca.DecodedCube(data[len(data) // 10 : -len(data) // 10], salvage=True)
    assert np.array_equal(cube[32:112], cppca.decode(data)[32:112])


@pytest.mark.parametrize("options", [{}, {"subrate": 0.5, "step": 1}])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f8"])
def test_the_least_packet_is_named_and_works(dtype, options):
    cube = (np.random.default_rng(0).random((3, 4, 12)) * 127).astype(dtype)
    with pytest.raises(cppca.InputError, match="at least") as refusal:
        streamed(cube, packet_bytes=50, **options)
    least = int(str(refusal.value).split()[-1].rstrip("."))
    data = streamed(cube, packet_bytes=least, **options)
    assert max(map(len, pieces(data))) <= least
    assert options or np.array_equal(cppca.decode(data), cube)


class Counting(io.BytesIO):
    n_bytes = n_reads = 0

    def read(self, size=-1):
        data = super().read(size)
        self.n_bytes, self.n_reads = self.n_bytes + len(data), self.n_reads + 1
        return data


def test_a_window_of_a_file_object_reads_little_more_than_its_packets():
    cube = np.random.default_rng(0).integers(0, 256, (1280, 128, 8), np.uint8)
    file = Counting(cppca.encode(cube))
    assert np.array_equal(cppca.decode(file, rows=(700, 702)), cube[700:702])
    assert file.n_bytes < 0.07 * cube.size
    assert file.n_reads < 12
    assert np.array_equal(cppca.decode(file), cube)
    assert cppca.info(file, verify=True)["coding"] == "lossless"


def test_the_headers_of_a_damaged_stream_are_scanned_once_before_every_byte(small, monkeypatch):
    scans = []

    def scan(file, *, verify):
        scans.append(verify)
        return find_packets(file, verify=verify)

    monkeypatch.setattr("cppca.stream.container.reader.find_packets", scan)
    with pytest.raises(cppca.StreamError, match="damaged"):
        cppca.DecodedCube(streamed(small)[:-1])
    assert scans == [False, True]


def test_a_file_that_cannot_be_read_as_a_stream_is_refused(tmp_path):
    closed = io.BytesIO()
    closed.close()
    for file in (io.StringIO("CPPCA"), closed):
        with pytest.raises(cppca.InputError, match="binary and seekable"):
            cppca.decode(file)


def test_the_streams_of_a_file_are_described_and_verified_in_a_few_readings(small):
    data = b"".join(cppca.encode(small[row : row + 1, :, :4]) for row in range(30))
    file = Counting(data)
    assert [each["verified"] for each in cppca.info(file, verify=True)["streams"]] == [True] * 30
    assert file.n_bytes < 4 * len(data)
    with pytest.raises(cppca.StreamError, match="damaged"):
        cppca.info(data[:-1], verify=True)


def test_a_file_that_gives_a_few_bytes_at_a_time_is_read(small):
    class Trickling(io.BytesIO):
        def read(self, size=-1):
            return super().read(min(size, 37))

    assert np.array_equal(cppca.decode(Trickling(cppca.encode(small[:8]))), small[:8])
