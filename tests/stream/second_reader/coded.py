"""The format page's numbers, series and entropy coder, in plain Python.

It shares no code with the package.
"""

import struct
from bisect import bisect_right
from collections import deque
from functools import cache
from itertools import accumulate, pairwise


def signed(value):
    """Modulo 2⁶⁴."""
    return (value + 2**63) % 2**64 - 2**63


class Bits:
    def __init__(self, data):
        self.data, self.at = data, 0

    def bits(self, count):
        start, self.at = self.at, self.at + count
        assert self.at <= 8 * len(self.data)
        chunk = int.from_bytes(self.data[start // 8 : (self.at + 7) // 8], "little")
        return chunk >> start % 8 & (1 << count) - 1

    def number(self):
        length = 0
        while not self.bits(1):
            length += 1
        return 1 << length - 1 | self.bits(length - 1) if length else 0

    def used_up(self):
        return (self.at + 7) // 8 == len(self.data)


class Bytes:
    def __init__(self, data):
        self.data, self.at = data, 0

    def take(self, count):
        self.at += count
        assert self.at <= len(self.data)
        return self.data[self.at - count : self.at]

    def unpack(self, layout):
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))

    def byte(self):
        return self.take(1)[0]

    def varint(self):
        byte = self.byte()
        return byte if byte < 128 else byte - 128 + 128 * self.varint()

    def plain(self, widths):
        """Values in plain bits, of these widths."""
        source = Bits(self.take((sum(widths) + 7) // 8))
        return [source.bits(width) for width in widths]

    def series(self, count):
        source, values, recent = Bits(self.take(self.varint()) if count else b""), [], 0
        while len(values) < count:
            k = max(recent - 8, 0) >> 4
            u = source.bits(k) + (source.number() << k)
            n = 16 * min(u.bit_length(), 32)
            recent = (3 * recent + n) >> 2 if values else n
            values.append(-(u + 1) // 2 if u % 2 else u // 2)
            if u == 0 and recent < 4:
                values += [0] * source.number()
        assert len(values) == count and source.used_up()
        return values

    def changes(self, count):
        lag, values = self.byte(), self.series(count)
        for index in range(lag, count if lag else 0):
            values[index] = signed(values[index] + values[index - lag])
        return values


class Coded:
    """Entropy-coded data from the front of some `Bytes`. A table is a list of 128 counts."""

    def __init__(self, source):
        n_words, n_bytes = source.varint(), source.varint()
        self.states, self.words = deque(source.unpack("4I")), deque(source.unpack(f"{n_words}H"))
        self.plain = Bits(source.take(n_bytes))

    def symbol(self, counts):
        x, ends = self.states.popleft(), list(accumulate(counts))
        symbol = bisect_right(ends, x % 4096)
        x = counts[symbol] * (x >> 12) + x % 4096 - (ends[symbol] - counts[symbol])
        self.states.append(x if x >= 2**16 else x * 2**16 + self.words.popleft())
        return symbol

    def value(self, counts, table):
        """By the table with these counts and this number."""
        shift = max((table % 128 - 52) >> 2, 0)
        symbol, low = self.symbol(counts), self.plain.bits(shift)
        coarse = symbol - 64
        if not symbol:
            excess, reach = self.plain.number(), sum(count > 0 for count in counts[65:])
            coarse = (reach + 1 + (excess >> 1)) * (-1 if excess % 2 else 1)
        return (coarse << shift) + low - (1 << shift >> 1)

    def finish(self):
        assert list(self.states) == [2**16] * 4 and not self.words and self.plain.used_up()


def tails(s, c):
    def beyond(z):
        below = 4096 * s**4 + 700 * z * s**3 + 280 * z**2 * s**2 + 50 * z**3 * s + 4 * z**4
        return 2**23 * (4096 * s**4) ** 4 // below**4

    edges = [2**15]
    while len(edges) < 64 and beyond(edges[-1] - c) - beyond(edges[-1] + 2**16 - c) >= 2048:
        edges.append(edges[-1] + 2**16)
    return [beyond(edge - c) for edge in edges], [beyond(edge + c) for edge in edges]


@cache
def exact_table(number):
    c, t = 2**14 * (number // 128), number % 128
    t = t if t < 56 else 52 + t % 4
    s = m = (9 + 2 * (t % 4)) * 2 ** (t // 4 + 3) if t else 4
    if m < 2**17:
        s = 0
        for power in range(17, 6, -1):
            s += 2**power * (sum(map(sum, tails(s + 2**power, c))) <= 256 * m)
    counts, (above, below) = [0] * 128, tails(s, c)
    for sign, side in ((1, above), (-1, below)):
        for k, (near, far) in enumerate(pairwise(side), start=1):
            counts[64 + sign * k] = max((near - far + 2048) >> 12, 1)
    counts[0] = max((above[-1] + below[-1]) >> 12, 1)
    counts[64] = 4096 - sum(counts)
    return counts
