"""The format page's order of pixels and its prediction loop, in plain Python.

One operation in f64, rounded to f32, gives what that operation gives in f32.
"""

import struct

SINGLE = struct.Struct("<f")


def f32(value):
    return SINGLE.unpack(SINGLE.pack(value))[0]


def add(first, *others):
    for other in others:
        first = f32(first + other)
    return first


def tiers_of(height, width):
    """For each tier, its pixels in order, each with its four neighbours."""
    tiers = [[] for _ in range(9)]
    for r in range(height):
        for c in range(width):
            g = max(power for power in (1, 2, 4, 8, 16) if r % power == c % power == 0)
            odd = r // g % 2 and c // g % 2
            offsets = [(-g, 0), (g, 0), (0, -g), (0, g)]
            if odd:
                offsets = [(-g, -g), (g, g), (g, -g), (-g, g)]
            found = [
                [(r + down) * width + c + across]
                * (0 <= r + down < height and 0 <= c + across < width)
                for down, across in offsets
            ]
            first, second = (((found[i] + found[i + 1]) * 2)[:2] for i in (0, 2))
            tier = 8 if g == 16 else 2 * (g.bit_length() - 1) + odd
            tiers[tier].append((r * width + c, (first or second) + (second or first)))
    return tiers


def step_at(guess, start, height, below, first, first_width, second, second_width):
    above = add(guess, -start)
    parts = min(above, 0), min(max(above, 0), first_width)
    parts += (min(max(add(above, -first_width), 0), second_width),)
    slopes = below, first, second
    reach = add(height, *(f32(slope * part) for slope, part in zip(slopes, parts, strict=True)))
    return 2 * int(min(max(reach, 0), 2**21)) + 1


def predict(planes, width, next_value):
    """Each plane's codes, in row order."""
    count = len(planes[0]["holes"])
    tiers, beliefs, codes = tiers_of(count // width, width), [], []
    fast, slow, detail, size = ([0.0] * count for _ in range(4))
    usual_fast, usual_slow = [0.0] * 9, [0.0] * 9
    for plane in planes:
        step, centre, weights = plane["step"], plane["centre"], plane["spatial"]
        seen = foreseen = 65536
        beliefs.append([0.0] * count)
        codes.append([0] * count)
        for tier in range(8, -1, -1):
            s = plane["scale"]
            for _ in range(tier):
                s = f32(s * plane["growth"])
            trust, ratio = f32(1 / add(s, 0.25)), f32(seen / foreseen)
            total = add(usual_fast[tier], 0.25 * usual_slow[tier], 4)
            if tier < 8:
                total = add(total, f32(4 * f32(s * trust) * ratio))
            p, q = weights[:2] if tier == 0 else weights[2:3] * 2 if tier % 2 else weights[3:]
            for i, neighbours in tiers[tier]:
                base = add(0.0, *(f32(weight * beliefs[j][i]) for j, weight in plane["taps"]))
                near = around = 0.0
                if tier < 8:
                    a, b, c, d = neighbours
                    near = add(
                        f32(p * add(detail[a], detail[b])), f32(q * add(detail[c], detail[d]))
                    )
                    around = add(add(size[a], size[b]), add(size[c], size[d]))
                gain, dark = plane["elements"][i % width]
                guess = min(max(add(f32(add(base, near, centre) * gain), dark), -(2**21)), 2**21)
                step = step_at(guess, *plane["curve"]) if plane["curve"] else step
                shrink = f32(0.5 - f32(0.5 / step))
                expected = f32(add(fast[i], 0.25 * slow[i], around, 4) * f32(s / total))
                mean, hole = f32(expected * ratio), plane["holes"][i]
                table = (int.from_bytes(SINGLE.pack(mean), "little") >> 21) - 468
                error = next_value(0 if hole else min(max(table, 0), 127) + 128 * (step == 1))
                codes[-1][i] = code = (
                    round(guess) + (-error if guess < round(guess) else error) * step
                )
                share = f32(shrink / add(1, f32(6 * mean)))
                light = f32(add(code, -f32(f32(code - guess) * share), -dark) / gain)
                beliefs[-1][i] = add(light, -centre)
                detail[i] = add(beliefs[-1][i], -base)
                m = mean if hole else abs(error)
                size[i] = f32(min(max(m, 2**-20), add(f32(12 * mean), 1)) * trust)
                fast[i] = add(f32(0.75 * fast[i]), size[i])
                slow[i] = add(f32(63 / 64 * slow[i]), size[i])
                if tier < 8:
                    seen += int(min(f32(m * trust), 256) * 4096)
                    foreseen += int(min(f32(expected * trust), 256) * 4096)
            usual_fast[tier] = add(f32(0.75 * usual_fast[tier]), f32(s * trust))
            usual_slow[tier] = add(f32(63 / 64 * usual_slow[tier]), f32(s * trust))
    return codes
