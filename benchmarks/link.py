"""What lost radio frames cost, with and without small packets."""

import numpy as np
from common import RATE_SCENES, mirrored, scene, snr, table

import cppca

FRAME_BYTES, LOST_SHARE, N_TRIALS = 1024, 0.01, 10
PACKETS = (None, 16384, 4096, 1024)
N_BANDS, SHAPE = 120, (256, 512)


def long_pass(name):
    return mirrored(scene(name)[..., :N_BANDS], *SHAPE)


def streamed(cube, **options):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, **options)
    return encoder.push(cube) + encoder.finish()


def share_lost(data, seed):
    frames = [data[start : start + FRAME_BYTES] for start in range(0, len(data), FRAME_BYTES)]
    kept = np.random.default_rng(seed).random(len(frames)) >= LOST_SHARE
    try:
        cube = cppca.DecodedCube(b"".join(np.array(frames, object)[kept]), salvage=True)
    except cppca.StreamError:
        return 1.0
    return 1 - (len(cube) * SHAPE[1] - cube.lost_pixels) / np.prod(SHAPE)


def lost_frames():
    cubes, rows, plain = [long_pass(name) for name in RATE_SCENES], [], None
    whole = np.array([len(cppca.encode(cube, max_error=8)) for cube in cubes])
    for packet_bytes in PACKETS:
        streams = [streamed(cube, max_error=8, packet_bytes=packet_bytes) for cube in cubes]
        sizes = np.array([len(data) for data in streams])
        plain = sizes if plain is None else plain
        lost = [np.mean([share_lost(data, seed) for seed in range(N_TRIALS)]) for data in streams]
        figures = (sizes / plain - 1, sizes / whole - 1, lost)
        rows.append(
            [packet_bytes or "None", *(f"{np.mean(x):.1%} ({max(x):.1%})" for x in figures)]
        )
    header = ["`packet_bytes`", "More bytes than whole strips", "More than `encode`", "Pixels lost"]
    return table(header, rows)


def lossy_packets():
    """What small packets take from the SNR at a budget, and add to the bytes at a step."""
    modes = {
        "1 bit per sample": lambda _: {"bits_per_sample": 1},
        "0.25 bit per sample": lambda _: {"bits_per_sample": 0.25},
        "A step": lambda step: {"step": step},
        "A step at subrate 0.2": lambda step: {"step": step, "subrate": 0.2},
    }
    cubes, rows = [mirrored(scene(name)[:48], 48, 256) for name in RATE_SCENES], []
    for name, mode in modes.items():
        figures = []
        for cube in cubes:
            options = mode(np.sqrt(cube.var(axis=(0, 1), dtype=float).mean()) / 20)
            streams = [streamed(cube, packet_bytes=size, **options) for size in PACKETS]
            if "step" in options:
                figures.append([len(data) / len(streams[0]) - 1 for data in streams[1:]])
            else:
                whole, *others = (snr(cube, cppca.decode(data)) for data in streams)
                figures.append(np.subtract(others, whole))
        style = "{:+.0%} bytes" if "step" in options else "{:+.1f} dB"
        rows.append([name, *map(style.format, np.mean(figures, axis=0))])
    return table(["`packet_bytes`", *PACKETS[1:]], rows)


def tables():
    return {"lost frames": lost_frames(), "lossy packets": lossy_packets()}
