"""The format page's predictor and exact tile, in plain Python. Samples are kept as their bits."""

import math
import struct
import zlib
from itertools import accumulate, product

from .aside import Aside
from .coded import Bytes, Coded, exact_table, signed
from .prediction import f32, predict

LETTERS = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q"}
LETTERS |= {"f2": "e", "f4": "f", "f8": "d"}


def clip(value, most):
    return min(max(value, -most), most)


class Type:
    def __init__(self, code):
        self.layout, self.size, self.float = "<" + LETTERS[code], int(code[1]), code[0] == "f"

    def bits(self, value):
        if not self.float:
            return value % 256**self.size
        try:
            return int.from_bytes(struct.pack(self.layout, value), "little")
        except OverflowError:
            return self.bits(math.copysign(math.inf, value))

    def value(self, bits):
        return struct.unpack(self.layout, (bits % 256**self.size).to_bytes(self.size, "little"))[0]

    def take(self, source):
        return int.from_bytes(source.take(self.size), "little")

    def next(self, bits, up):
        if not self.float:
            return self.bits(bits + (1 if up else -1))
        value = self.value(bits)
        return (
            bits + (1 if up == (value > 0) else -1) if value else self.bits(0.0 if up else -0.0) + 1
        )


def short_floats(source, count):
    zeros = source.byte() % 64
    return [Type("f8").value(value << zeros) for value in source.changes(count)]


class Predictor:
    def __init__(self, source, n_bands, code):
        self.type, self.n_bands, first = Type(code), n_bands, source.data[source.at]
        self.bounds = short_floats(source, n_bands)
        self.exponents = source.changes(n_bands) if self.type.float else [0] * n_bands
        self.lattice = source.unpack("3dB") if first >= 128 else None
        self.promise = source.unpack("2d") if first & 64 else None
        self.curves = [short_floats(source, n_bands) for _ in range(7 if first & 64 else 0)]
        self.lossless = not (any(self.bounds) or self.curves)
        self.n_guides = guides = source.byte()
        columns = [source.changes(guides + n_bands) for _ in range(9)]
        exponents, scales, growths, *spatial, counts = columns
        self.scales = [math.ldexp(1 + code % 4 / 4, code // 4) for code in scales]
        self.growths = [1 + code / 8 for code in growths]
        self.spatial = [[code / 32 for code in codes] for codes in zip(*spatial, strict=True)]
        integers = source.series(len(counts))
        for plane in range(1, len(counts)):
            rise = exponents[plane] - exponents[plane - 1]
            if abs(rise) <= 8:
                integers[plane] += (integers[plane - 1] << 8) >> (8 + rise)
        self.centres = list(map(math.ldexp, integers, exponents))

        planes = [p for rank in range(32) for p, count in enumerate(counts) if count > rank]
        sources, n_firsts = source.series(len(planes)), sum(count > 0 for count in counts)
        rises = source.changes(n_firsts) + source.series(len(planes) - n_firsts)
        self.taps, powers = [[] for _ in counts], [0] * len(counts)
        for p, v, rise, whole in zip(
            planes, sources, rises, source.series(len(planes)), strict=True
        ):
            u = 2 * v if v >= 0 else -2 * v - 1
            read = p - 1 if u == 0 else u - 1 if u <= guides else p - (u + 1 - guides)
            powers[p] += rise
            self.taps[p].append((read, math.ldexp(whole, powers[p])))

    def grid(self, band, lattice):
        """The unit and the reach."""
        unit = lattice[1] / lattice[2] if lattice else 2.0 ** self.exponents[band]
        reach = math.floor(min(self.bounds[band] / unit, 2**52))
        return unit, reach - (self.type.float and not lattice)


def cut(count, most):
    parts = -(-count // most)
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def read_tile(payload, predictor, n_rows, n_columns, nodata, tables=None):
    """The decoded samples, as little-endian bytes. `tables` are (2, columns, bands): g and d."""
    source, kind, n_bands = Bytes(payload), predictor.type, predictor.n_bands
    checksum, flags = source.unpack("IB")
    if flags == 1:
        planes = zlib.decompress(source.take(*source.unpack("I")))
        count = len(planes) // kind.size
        data = b"".join(planes[index::count] for index in range(count))
    else:
        bits = read_predicted(source, flags, predictor, n_rows, n_columns, nodata, tables)
        data = b"".join(value.to_bytes(kind.size, "little") for value in bits)
    assert zlib.crc32(data) == checksum and source.at == len(payload)
    assert len(data) == n_rows * n_columns * n_bands * kind.size
    return data


def read_predicted(source, flags, predictor, n_rows, n_columns, nodata, tables):
    kind, n_bands = predictor.type, predictor.n_bands
    aside, twins, pixel = Aside(source, n_rows * n_columns, n_bands, kind.size), {}, 0
    for move in source.series(source.varint()) if flags & 2 else []:
        pixel += move + 1 if move >= 0 else -move
        twins[pixel] = pixel - (1 if move >= 0 else n_columns)
    limits = None if predictor.lossless else [kind.take(source), kind.take(source)]

    bits, most = [0] * (n_rows * n_columns * n_bands), min(2560, 2**21 // n_bands)
    down = cut(n_rows, max(32, most // n_columns))
    for rows, columns in product(down, cut(n_columns, most // max(map(len, down)))):
        pixels = [row * n_columns + column for row in rows for column in columns]
        empty = [pixel in twins or pixel in aside.fills for pixel in pixels]
        if all(empty):
            continue
        places = [pixel * n_bands + band for pixel in pixels for band in range(n_bands)]
        live = [
            not (empty[i // n_bands] or i % n_bands in aside.constants or place in aside.singles)
            for i, place in enumerate(places)
        ]
        own = None if tables is None else tables[:, columns]
        found = read_patch(source, predictor, len(columns), empty, live, own)
        for place, value in zip(places, found, strict=True):
            bits[place] = within(kind, value, limits)

    for pixel, original in twins.items():
        bits[pixel * n_bands : (pixel + 1) * n_bands] = bits[original * n_bands :][:n_bands]
    if flags & 4:
        markers = [kind.take(source) for _ in range(source.varint())] if flags & 16 else None
        markers = list(map(kind.value, markers or [kind.bits(nodata)]))
        clashes = [place for place, value in enumerate(bits) if kind.value(value) in markers]
        for place, up in zip(clashes, source.plain([1] * len(clashes)), strict=True):
            while kind.value(bits[place]) in markers:
                bits[place] = kind.next(bits[place], bool(up))
    if flags & 8:
        least, top = kind.value(kind.take(source)), kind.value(limits[1])
        near = [place for place, value in enumerate(bits) if least <= kind.value(value) < top]
        for place, total in zip(near, accumulate(source.series(len(near))), strict=True):
            bits[place] = limits[1] if total % 2 else bits[place]
    aside.put_into(bits)
    if flags & 32:
        Aside(source, n_rows * n_columns, n_bands, kind.size).put_into(bits)
    return bits


def within(kind, sample, limits):
    """The bits of a sample, which is a float's bits or a whole integer, kept in a tile's range."""
    if not limits:
        return sample % 256**kind.size
    low, high = map(kind.value, limits)
    if kind.float:
        value = kind.value(sample)
        return limits[0] if value < low else limits[1] if value > high else sample
    if (sample - low) % 2**64 <= high - low:
        return kind.bits(sample)
    return limits[(sample - high) % 2**64 <= (low - sample) % 2**64]


def read_patch(source, predictor, width, empty, live, tables):
    kind, n_bands, guides = predictor.type, predictor.n_bands, predictor.n_guides
    flags = source.byte()
    shifts, less = (source.changes(n_bands) if flags & 2 else [0] * n_bands for _ in range(2))
    lattice, bands = None if flags & 1 else predictor.lattice, []
    gains, steps = [1] * guides, [15] * guides
    centres, scales = predictor.centres[:guides], predictor.scales[:guides]
    curves, elements = [None] * guides, [[(1, 0)] * width] * guides
    for band, shift in enumerate(shifts):
        own_unit, own_reach = predictor.grid(band, predictor.lattice)
        unit, reach = predictor.grid(band, lattice)
        ratio, reach = min(max(own_unit / unit, 2.0**-60), 2.0**60), reach - less[band]
        middle = clip(predictor.centres[guides + band], 2.0**62)
        if flags & 1:
            middle = clip(middle * ratio + predictor.lattice[0] / unit, 2.0**62)
        origin = int(middle) if abs(middle) > 2**20 else 0
        gains.append(ratio * 2.0**-shift)
        steps.append(2 * min(max(reach - (1 << shift >> 1), 0) >> shift, 2**21) + 1)
        centres.append((middle - origin) * 2.0**-shift)
        stretch = (2.0 * max(own_reach, 0) + 1) * gains[-1] / steps[-1]
        scales.append(predictor.scales[guides + band] * (1 if predictor.curves else stretch))
        zero, gap = origin * unit + (lattice[0] if lattice else 0), unit * 2**shift
        pairs = [(1, 0)] * width if tables is None else tables[:, :, band].T.tolist()
        elements.append([(f32(g), f32(clip((d + (g - 1) * zero) / gap, 2**21))) for g, d in pairs])
        curves.append(None)
        if predictor.curves and reach != -1:
            start, height, below, first, w1, second, w2 = (term[band] for term in predictor.curves)
            height -= 0 if lattice else predictor.bounds[band]
            terms = (start - zero) / gap, height / gap, below, first, w1 / gap, second, w2 / gap
            curves[-1] = [f32(clip(term, 2**40)) for term in terms]
        bands.append((unit, reach, origin, shift, min(shift, max(reach, 0).bit_length())))

    planes = [
        {
            "step": steps[p],
            "curve": curves[p],
            "elements": elements[p],
            "centre": f32(clip(centres[p], 2**21)),
            "scale": f32(min(max(scales[p], 2**-12), 2**22)),
            "growth": predictor.growths[p],
            "spatial": predictor.spatial[p],
            "taps": [(j, f32(clip(w * (gains[p] / gains[j]), 2**40))) for j, w in taps],
            "holes": empty if p < guides else [not x for x in live[p - guides :: n_bands]],
        }
        for p, taps in enumerate(predictor.taps)
    ]
    coded = Coded(source)
    codes = predict(planes, width, lambda table: coded.value(exact_table(table), table))[guides:]
    coded.finish()

    units, reaches, origins, shifts, dropped = (
        list(x) * len(empty) for x in zip(*bands, strict=True)
    )
    codes = [code for spectrum in zip(*codes, strict=True) for code in spectrum]
    lows = source.plain(
        [(s - d) * alive for s, d, alive in zip(shifts, dropped, live, strict=True)]
    )
    levels = [
        signed(origin + (code << s) + (low << d) + (1 << d >> 1))
        for origin, code, s, low, d in zip(origins, codes, shifts, lows, dropped, strict=True)
    ]
    if not kind.float:
        return [n * int(lattice[1]) + int(lattice[0]) for n in levels] if lattice else levels
    if lattice:
        exact = [alive and reach == 0 for alive, reach in zip(live, reaches, strict=True)]
        return on_lattice(source, kind, lattice, levels, exact)
    return on_plain_grid(source, kind, units, reaches, levels, live)


def on_lattice(source, kind, lattice, levels, exact):
    origin, multiplier, divisor, single = lattice
    values = [n * multiplier / divisor + origin for n in levels]
    bits = [kind.bits(f32(value) if single else value) for value in values]
    if source.byte():
        places = [place for place, chosen in enumerate(exact) if chosen]
        distinct = sorted({levels[place] for place in places})
        corrections = dict(zip(distinct, source.series(len(distinct)), strict=True))
        for place in places:
            bits[place] = (bits[place] + corrections[levels[place]]) % 256**kind.size
    return bits


def on_plain_grid(source, kind, units, reaches, levels, live):
    bits = [kind.bits(n * unit) for n, unit in zip(levels, units, strict=True)]
    places, widths = [place for place, reach in enumerate(reaches) if reach == -1], []
    zeros = source.byte() if places else 0
    for place in places:
        n = levels[place]
        whole = -n - 1 if n < 0 else max(n - 1, 0)
        low, high = (kind.bits(edge * units[place]) for edge in (whole, whole + 1))
        length = min(int(float(max(high - low - 1, 0))).bit_length(), 63)
        widths.append(max(length - zeros, 0) if n and live[place] else 0)
        bits[place] = low + (n < 0) * 256**kind.size // 2
    for place, rest in zip(places, source.plain(widths), strict=True):
        bits[place] += rest << zeros
    return bits
