"""The format page's planes, in plain NumPy. It shares no code with the package."""

from functools import cache

import numpy as np

from .coded import Coded

F = np.float32
GROUPS = {
    512: "3 2 1 0 0  2 2 1 0 0  1 1 1 0 0  0 0 0 0 0  0 0 0 0 0",
    4096: "8 7 6 1 1  7 7 6 1 1  5 5 4 2 2  3 3 2 0 0  3 3 2 0 0",
    np.inf: "21 19 17 14 13  20 18 16 15 12  9 9 10 11 5  8 8 6 4 2  7 7 3 1 0",
}


def bits(x):
    return np.asarray(x, F).view(np.int32).astype(np.int64)


def as_float(b):
    return np.asarray(b, np.int32).view(F)


@cache
def table(shape, number):
    c, q = divmod(number if number < 56 else 48 + 2 * (number % 4), 2)
    nu, sigma, z = ((39, 97, 5), (7, 79, 13), (3, 53, 26))[shape]
    m = (9 + 2 * ((c + 2) % 4)) * 2 ** ((c + 2) // 4 + 10)
    v = sigma * m**2 // 2**22
    v, p = v**2 // (v + 13000), (nu + 1) // 2
    w = [2**32 * (nu * v) ** p // (nu * v + 2**16 * max(2 * k - q, 0) ** 2) ** p for k in range(64)]
    if q:
        w[0] = min(w[0], 2**26 * z + 2**32 * 19000**2 // v**2)
    t = 2 * sum(w) - w[0]
    slots = [(8192 * weight + t) // (2 * t) for weight in w]
    slots[1] = max(slots[1], 1)
    escape = 1 + slots[63] * (64 // nu)
    slots[0] = 4096 - escape - 2 * sum(slots[1:])
    while slots[0] < max(1, 4096 * w[0] // t // 2):
        slots[0], slots[1] = slots[0] + 2, slots[1] - 1
    return [escape, *slots[:0:-1], *slots]


def one_pass(length):
    """As a matrix."""
    lines = np.eye(length)
    for at in range(4, length - 1, 4):
        a, b, c, d = lines[at - 2 : at + 2].copy()
        x, y = b - c, a - d
        x, y = x * np.cos(0.25) + y * np.sin(0.25), y * np.cos(0.25) - x * np.sin(0.25)
        lines[at - 2 : at + 2] = np.array([a + d + y, b + c + x, b + c - x, a + d - y]) / 2
    for at in range(0, length, 4):
        m = min(4, length - at)
        dct = np.sqrt(2 / m) * np.cos(np.pi * np.outer(range(m), np.arange(m) + 0.5) / m)
        dct[0] = np.sqrt(1 / m)
        lines[at : at + m] = dct @ lines[at : at + m]
    return lines


def untransform(image):
    image[::4] = one_pass(len(image[::4])).T @ image[::4]
    image[::4, ::4] = image[::4, ::4] @ one_pass(len(image[0, ::4]))
    return one_pass(len(image)).T @ image @ one_pass(len(image[0]))


def frequency(n):
    return 0 if n % 16 == 0 else 1 + n % 4


def read_points(coded, shape, classes):
    n_lanes = min(128, next(2**n for n in range(64) if 2**n > len(classes) // 128))
    states, points = [0] * n_lanes, []
    for i, c in enumerate(classes):
        q = states[i % n_lanes] % 2
        number = 2 * c + q if c < 28 else c + 28
        k = coded.value(table(shape, number), number)
        points.append(2 * k - q if k > 0 else 2 * k + q if k else 0)
        states[i % n_lanes] = (states[i % n_lanes] >> 1) ^ 5 * q ^ 2 * (k % 2)
    return np.array(points, float)


def read_planes(source, h, w, n_planes):
    """(planes, h, w) images, and the step."""
    (step,), count = source.unpack("d"), source.varint() // 2
    images, m, u = np.zeros((n_planes, h, w)), h * w, int(bits(1))
    if not count:
        return images, step
    rows = np.repeat(range(h), w)
    columns = np.tile([column for pile in range(4) for column in range(pile, w, 4)], h)
    grid = next(text for limit, text in GROUPS.items() if m < limit).split()
    groups = [
        int(grid[5 * frequency(r) + frequency(c)]) for r, c in zip(rows, columns, strict=True)
    ]
    present, groups = np.unique(groups, return_inverse=True)
    tall, wide = 8 * max(1, 8 // w), 8 * max(1, 8 // h)
    patches = rows // tall * len(range(0, w, wide)) + columns // wide

    g = np.cumsum(source.series(patches.max() + 1))[patches] * 2**19
    kinds = np.cumsum(source.series(count))
    planes, transformed = np.flatnonzero(kinds), kinds[kinds > 0] == 2
    values = iter(source.series(3 * len(planes) + (len(present) - 1) * transformed.sum()))
    trusts, shapes, first = (np.cumsum([next(values) for _ in planes]) for _ in range(3))
    levels = [first]
    for _ in present[1:]:
        levels.append(levels[-1] + [next(values) if has else 0 for has in transformed])

    coded, a = Coded(source), as_float(8 * g + u)
    before, after, t = a[:w], a[-w:], (w + 3) // 4
    for n, plane in enumerate(planes):
        s = as_float((np.array(levels)[groups, n] + 498) * 2**21 + 2**20)
        e = s * as_float(trusts[n] * g + u)
        points = read_points(coded, shapes[n], np.clip((bits(e) >> 21) - 498, 0, 99).tolist())
        p, r = np.abs(points).astype(F), F(max(8, 64 // (n + 3)) / 64)
        v = np.maximum(e, F(0.25) * p)
        a = a + (r * np.minimum(F(1.5) * v * v, 1)) * (
            np.maximum(p, np.minimum(e, F(0.375))) / s - a
        )
        a = np.clip(a, F(2**-12), F(2**12))
        b, i = np.concatenate([before, a, after]), w + np.arange(m)
        around = (b[i - w] + b[i + w]) + (b[i - t] + b[i + t])
        g = (bits(F(0.625) * a + F(0.09375) * around) - u) >> 3
        images[plane, rows, columns] = 0.58 * step * points
        if transformed[n]:
            images[plane] = untransform(images[plane])
    coded.finish()
    return images, step
