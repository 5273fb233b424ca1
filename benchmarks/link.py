"""What lost radio frames cost, with and without small packets."""

import numpy as np
from common import RATE_SCENES, mirrored, scene, table

import cppca

FRAME_BYTES, LOST_SHARE, N_TRIALS = 1024, 0.01, 10
N_BANDS, SHAPE = 120, (256, 512)


def long_pass(name):
    return mirrored(scene(name)[..., :N_BANDS], *SHAPE)


def streamed(cube, packet_bytes):
    encoder = cppca.StreamEncoder(
        *cube.shape[1:], cube.dtype, max_error=8, packet_bytes=packet_bytes
    )
    return encoder.push(cube) + encoder.finish()


def share_lost(data, seed):
    frames = [data[start : start + FRAME_BYTES] for start in range(0, len(data), FRAME_BYTES)]
    kept = np.random.default_rng(seed).random(len(frames)) >= LOST_SHARE
    try:
        cube = cppca.DecodedCube(b"".join(np.array(frames, object)[kept]), salvage=True)
    except cppca.StreamError:
        return 1.0
    return 1 - (len(cube) * SHAPE[1] - cube.lost_pixels) / np.prod(SHAPE)


def tables():
    cubes, rows, plain = [long_pass(name) for name in RATE_SCENES], [], None
    whole = np.array([len(cppca.encode(cube, max_error=8)) for cube in cubes])
    for packet_bytes in (None, 16384, 4096, 1024):
        streams = [streamed(cube, packet_bytes) for cube in cubes]
        sizes = np.array([len(data) for data in streams])
        plain = sizes if plain is None else plain
        lost = [np.mean([share_lost(data, seed) for seed in range(N_TRIALS)]) for data in streams]
        figures = (sizes / plain - 1, sizes / whole - 1, lost)
        rows.append(
            [packet_bytes or "None", *(f"{np.mean(x):.1%} ({max(x):.1%})" for x in figures)]
        )
    header = ["`packet_bytes`", "More bytes than whole strips", "More than `encode`", "Pixels lost"]
    return {"lost frames": table(header, rows)}
