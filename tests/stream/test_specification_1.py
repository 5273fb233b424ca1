"""A reader and an encoder written from docs/format/version-1.md, against the golden files."""

import bisect
import io
import itertools
import re
import struct
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from cppca.stream.container.reader import StreamReader

ROOT = Path(__file__).parents[2]
TABLE_ROWS = re.findall(
    r"^\| [aTg] \|(.*)\|$", (ROOT / "docs/format/version-1.md").read_text("utf-8"), re.M
)
SHAPES = list(zip(*(map(int, row.split("|")) for row in TABLE_ROWS), strict=True))


def cumulative(chances, likeliest):
    counts = [1 + chance * (2**24 - len(chances)) // 2**30 for chance in chances]
    counts[likeliest] += 2**24 - sum(counts)
    return [0, *itertools.accumulate(counts)]


@cache
def table(number):
    a, limit, group = SHAPES[number - 1]
    curve = [2**40 * a**6 // (a + (8 * q + 1) ** 2) ** 6 for q in range(4 * limit)]
    side = [5 * 2**38 if number <= 11 else 2**40, *curve[1:limit], sum(curve[limit:])]
    weights = [side[abs(h)] for h in range(-limit, limit + 1)]
    chances = single = [2**30 * weight // sum(weights) for weight in weights]
    for _ in range(group - 1):
        chances = [first * second // 2**30 for first in chances for second in single]
    values = list(itertools.product(range(-limit, limit + 1), repeat=group))
    return limit, values, cumulative(chances, values.index((0,) * group))


class Coded:
    def __init__(self, data):
        self.data, self.words = data, np.frombuffer(data, "<u4").tolist()
        self.state, self.history = 0, []
        self.refill()
        self.refill()

    def refill(self):
        if not self.state >> 32 and self.words:
            self.state = self.state << 32 | self.words.pop()

    def symbol(self, sums):
        symbol = bisect.bisect(sums, self.state % 2**24) - 1
        start, count = sums[symbol], sums[symbol + 1] - sums[symbol]
        self.history.append((start, count))
        self.state = (self.state >> 24) * count + self.state % 2**24 - start
        self.refill()
        return symbol

    def finish(self):
        """Nothing is left, and encoding the same symbols gives the same bytes."""
        assert (self.state, self.words) == (0, [])
        x, words = 0, []
        for start, count in reversed(self.history):
            if x >> 40 >= count:
                x, word = divmod(x, 2**32)
                words.append(word)
            x = (x // count << 24) + x % count + start
        while x:
            x, word = divmod(x, 2**32)
            words.append(word)
        assert np.array(words, "<u4").tobytes() == self.data

    def bits(self, widths):
        values = [0] * len(widths)
        for first in range(0, max(widths, default=0), 16):
            for i in (i for i, width in enumerate(widths) if width > first):
                count = 2 ** (24 - min(16, widths[i] - first))
                values[i] += self.symbol(range(0, 2**24 + 1, count)) << first
        return values

    def run(self, count, size_class):
        shift = max(0, (size_class - 15) // 2)
        limit, groups, sums = table(size_class - 2 * shift)
        high = [h for _ in range(count // len(groups[0])) for h in groups[self.symbol(sums)]]
        beyond = [i for i, h in enumerate(high) if abs(h) == limit]
        length_table = cumulative([2**29 // 2**n for n in range(50)], 0)
        lengths = [self.symbol(length_table) for _ in beyond]
        for i, n, rest in zip(beyond, lengths, self.bits(lengths), strict=True):
            high[i] += (2**n + rest - 1) * (1 if high[i] > 0 else -1)
        return np.array(high) * 2**shift + self.bits([shift] * count)

    def series(self, count):
        size_class = self.bits([7])[0] if count else 0
        return (
            self.run(count + -count % 4, size_class)[:count] if size_class else np.zeros(count, int)
        )

    def spectra(self, n_rows, n_bands):
        flags = self.bits([1] * n_rows)
        return np.array([(np.cumsum if flag else np.array)(self.series(n_bands)) for flag in flags])

    def planes(self, n_planes, n_rows, n_columns):
        n_blocks = -(-n_rows * n_columns // 64)
        classes = self.series(n_planes * n_blocks).reshape(n_planes, n_blocks)
        classes[:1] = classes[:1].cumsum(axis=1)
        classes, blocks = classes.cumsum(axis=0), np.zeros((n_planes, n_blocks, 64))
        for size_class in np.unique(classes[classes > 0]).tolist():
            chosen = classes == size_class
            blocks[chosen] = self.run(64 * int(chosen.sum()), size_class).reshape(-1, 64)
        return inverse_transform(blocks.reshape(n_planes, n_blocks * 64), n_rows, n_columns)


def inverse_transform(coefficients, n_rows, n_columns):
    def key(pixel):
        row, column = pixel
        h, w = min(32, n_rows - row // 32 * 32), min(32, n_columns - column // 32 * 32)
        return column // 128, (64 * (row % 32) // h + 8) * (64 * (column % 32) // w + 8), pixel

    def basis(n):
        u, i = np.indices((n, n))
        return np.where(u, np.sqrt(2 / n) * np.cos(np.pi * u * (i + 0.5) / n), np.sqrt(1 / n))

    planes = np.zeros((len(coefficients), n_rows, n_columns))
    for place, (row, column) in enumerate(sorted(np.ndindex(n_rows, n_columns), key=key)):
        planes[:, row, column] = coefficients[:, place]
    for top, left in itertools.product(range(0, n_rows, 32), range(0, n_columns, 32)):
        tile = planes[:, top : top + 32, left : left + 32]
        tile[:] = basis(tile.shape[1]).T @ tile @ basis(tile.shape[2])
    return planes.transpose(1, 2, 0)


def gram_schmidt(vectors):
    done = []
    for vector in np.array(vectors, float):
        for earlier in done:
            vector -= earlier * (earlier @ vector)
        done.append(vector / np.linalg.norm(vector))
    return np.array(done).T


def random_integer(seed, j, k, n):
    z = (seed + ((j << 32) + (k << 16) + n // 4 + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    field = (z ^ z >> 31) >> 16 * (n % 4) & 0xFFFF
    return 2 * (field - (field >> 15 << 16)) + 1


def unpack(file, layout):
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def array(file, count, code):
    return np.frombuffer(file.read(count * int(code[1])), "<" + code)


def section(file):
    packed = file.read(*unpack(file, "<I"))
    return io.BytesIO(zlib.decompress(packed) if packed else b"")


def read_setup(file):
    _, n_columns, n, k, n_partitions, shift, n_learned, n_guides = unpack(file, "<II6H")
    sample, own, flags, seed, _, base, unit = unpack(file, "<2s2sBQddd")
    section(file)
    arrays, coded = section(file), Coded(file.read())
    weights = array(arrays, n, "f4") if flags & 2 else None
    levels, *axes = coded.spectra(1 + n_learned + n_guides, n)
    coded.finish()
    guides = axes[n_learned:]
    if own == b"\0\0":
        sensors = [
            axes[:n_learned]
            + [
                [random_integer(seed, j, d, band) for band in range(n)]
                for d in range(k - n_learned)
            ]
            for j in range(n_partitions)
        ]
    else:
        sensors = array(arrays, n_partitions * n * k, own.decode()).reshape(n_partitions, n, k).mT
        n_learned = next((i for i in range(k) if (sensors[:, i] != sensors[0, i]).any()), 0)
    frames = list(map(gram_schmidt, sensors))
    for frame in frames:
        random = frame[:, n_learned:]
        spare = np.eye(k - n_learned)[: k - n_learned - n_guides]
        random[:] = random @ gram_schmidt([*(random.T @ guide for guide in guides), *spare])
    return n_columns, shift, sample.decode(), weights, np.array(frames), base + unit * levels


def check_strip(file, rows, setup, strip):
    n_columns, shift, sample, _, frames, offset = setup
    n_partitions, n, k = frames.shape
    assert np.allclose(frames, strip.projection.matrices, atol=1e-9)
    assert np.array_equal(offset, strip.projection.offset)
    step, n_planes, _ = unpack(file, "<dHB")
    extras, coded, n_pixels = section(file), Coded(file.read()), len(rows) * n_columns
    counts = unpack(extras, "<BBHHI") if extras.getvalue() else (0,) * 5
    listed, n_fills, n_constants, n_flagged, n_samples = counts
    aside = strip.aside
    for count, code, expected in (
        (n_fills * n, sample, aside.fills.ravel()),
        (n_pixels * (n_fills > 0), "u1", aside.labels),
        (n_constants, "u2", aside.constant_bands),
        (n_constants, sample, aside.constants),
        (n_flagged, "u2", aside.flagged_bands),
    ):
        assert np.array_equal(array(extras, count, code), expected, equal_nan=True)
    centres, steps = array(extras, 2 * n_flagged, "f8").reshape(2, n_flagged)
    gaps = 256 ** np.arange(4) @ array(extras, 4 * n_samples, "u1").reshape(4, n_samples)
    assert np.array_equal(gaps.cumsum(), aside.positions)
    assert np.array_equal(array(extras, n_samples, sample), aside.samples, equal_nan=True)
    partitions = (np.arange(n_columns) + shift * np.array(rows)[:, None]).ravel() % n_partitions
    partitions = array(extras, n_pixels, "i2") if listed else partitions
    sensed = aside.labels == 0 if n_fills else slice(None)
    assert np.array_equal(partitions[sensed], strip.assignment.ravel()[sensed])

    assert np.allclose(step**2 * 2 ** (coded.series(k).cumsum() / 2), strip.distortion, atol=0)
    values = step * coded.planes(n_planes, len(rows), n_columns)
    assert np.allclose(values, strip.values, rtol=0, atol=step / 100)
    if n_flagged:
        flagged = centres + steps * coded.planes(n_flagged, len(rows), n_columns)
        assert np.allclose(flagged.reshape(n_pixels, -1), aside.flagged)
    coded.finish()


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/golden").glob("*.cppca")), ids=lambda path: path.stem
)
def test_the_page_says_enough_to_read_every_golden_stream(path):
    file, reader = io.BytesIO(path.read_bytes()), StreamReader(path)
    setups, kinds = {}, b""
    while head := file.read(25):
        magic, kind, identity, first_row, n_rows, length, checksum = struct.unpack(
            "<6scIIHII", head
        )
        assert (magic, zlib.crc32(head)) == (b"CPPCA\1", *unpack(file, "<I"))
        payload = io.BytesIO(file.read(length))
        assert zlib.crc32(payload.getvalue()) == checksum
        if kind == b"S":
            setups[checksum] = read_setup(payload)
            assert np.array_equal(setups[checksum][3], reader.sensor.weights)
        elif kind == b"R":
            rows = range(first_row, first_row + n_rows)
            check_strip(payload, rows, setups[identity], reader.strip(kinds.count(b"R")))
        else:
            assert (first_row, *unpack(payload, "<Q")) == (reader.layout.n_rows, file.tell() - 37)
        kinds += kind
    assert re.fullmatch(b"(S(R+S)+)+E", kinds)
