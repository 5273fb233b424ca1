"""The format page's rules for a partition's integer directions, in plain Python.

Each function gives K lists of N integers. It shares no code with the package.
"""

from math import isqrt

MASK = (1 << 64) - 1


def draw(seed, j, k, n):
    z = (seed + ((j << 32) + (k << 16) + n // 4 + 1) * 0x9E3779B97F4A7C15) & MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & MASK
    z ^= z >> 31
    field = (z >> 16 * (n % 4)) & 0xFFFF
    return 2 * (field - 0x10000 if field & 0x8000 else field) + 1


def uniform(seed, j, n_directions, n_bands):
    return [[draw(seed, j, k, n) for n in range(n_bands)] for k in range(n_directions)]


def smooth(seed, j, n_directions, n_bands):
    length, directions = n_bands // 3 + 1, []
    for k in range(n_directions):
        walk = [isqrt(length // 2 + 1) * draw(seed, j, 2 * k, 0)]
        for n in range(1, n_bands):
            walk.append(walk[-1] - walk[-1] // length + draw(seed, j, 2 * k, n))
        white = isqrt(length // 20 + 1)
        directions.append([s + white * draw(seed, j, 2 * k + 1, n) for n, s in enumerate(walk)])
    return directions


def sums(seed, j, n_directions, n_bands):
    r = uniform(seed, j, 4, n_bands)
    n_bins = max(1, min(16, 7 * n_directions // 10))
    n_signed = n_directions - n_bins
    directions = [[0] * n_bands for _ in range(n_directions)]

    def place(n):
        return (n + r[0][0]) % n_bands * n_bins * 2**17 + r[1][n] * n_bands

    others = []
    for i, n in enumerate(sorted(range(n_bands), key=place)):
        target = directions[i * n_bins // n_bands]
        if any(target):
            others.append(n)
        target[n] = 1
    for i, n in enumerate(sorted(others, key=lambda n: r[2][n] // 8) if n_signed else []):
        first = i % n_signed
        directions[n_bins + first][n] = 1 if r[2][n] // 2 % 2 else -1
        choices = n_signed - 1 - (first if i < n_signed else 0)
        if choices:
            second = (first + 1 + r[3][n] // 2 % choices) % n_signed
            directions[n_bins + second][n] = 1 if r[2][n] // 4 % 2 else -1
    return directions


#: By the design's code.
DESIGNS = (uniform, smooth, sums)
