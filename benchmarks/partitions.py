"""What the number of partitions is worth to each linear decoder."""

import numpy as np
from common import SCORE_SCENES, scene, snr, table

import cppca

COUNTS = (20, 32, 64, 128, 256)


def cell(cubes, subrate, count):
    scores = []
    for cube in cubes:
        m = cppca.project(cube, subrate=subrate, n_partitions=count)
        scores.append([snr(cube, cppca.reconstruct(m, method=x)) for x in ("classic", "wiener")])
    return "{:.1f} / {:.2f}".format(*np.mean(scores, axis=0))


def tables():
    cubes = [scene(name) for name in SCORE_SCENES]
    rows = [[r, *(cell(cubes, r, count) for count in COUNTS)] for r in (0.1, 0.2, 0.4)]
    return {"partitions": table(["Subrate", *(f"J = {count}" for count in COUNTS)], rows)}
