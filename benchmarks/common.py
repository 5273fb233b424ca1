"""Real scenes, reference figures, timing and Markdown tables for the benchmarks."""

import csv
import os
import time
from pathlib import Path

import numpy as np

import cppca

DOCS = Path(__file__).parents[1] / "docs"
RATE_SCENES = ("jasper_ridge", "cuprite", "indian_pines", "hydice_urban", "abu_airport_1")
SCORE_SCENES = (*RATE_SCENES, "moffett", "muufl_gulfport", "samson")
AWKWARD_SCENES = ("salinas_a", "salton_sea", "aviris_vegetation", "cave_chart_toy")
FULL_SHAPE = (512, 614, 224)


def shared():
    return Path(os.environ["CPPCA_SHARED"])


def scene(name, key="cube"):
    with np.load(shared() / "scenes" / f"{name}.npz") as archive:
        return archive[key]


def reference(name):
    with (Path(__file__).parent / "reference" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def snr(original, decoded):
    return cppca.compare(original, decoded).snr


def mirrored(cube, n_rows, n_columns):
    padding = (0, n_rows - cube.shape[0]), (0, n_columns - cube.shape[1]), (0, 0)
    return np.pad(cube, padding, mode="symmetric")


def full_scene(names=("jasper_ridge",), seed=0):
    """512 × 614 × 224 int16: the scenes one below the other, mirrored to size, with fresh noise."""
    n_rows, n_columns, n_bands = FULL_SHAPE
    parts = []
    for name, rows in zip(names, np.array_split(range(n_rows), len(names)), strict=True):
        cube = scene(name)[: len(rows)]
        cube = cube[..., np.linspace(0, cube.shape[2] - 1, n_bands).round().astype(int)]
        parts.append(mirrored(cube, len(rows), n_columns))
    noise = np.random.default_rng(seed).standard_normal(FULL_SHAPE, np.float32) * 8
    return np.rint(np.concatenate(parts) + noise).astype(np.int16)


def timed(function, repeats=5, patience=4.0):
    """The best of a few runs, in seconds, and the result. Slow functions run fewer times."""
    times = []
    while len(times) < repeats and sum(times) < patience:
        result = None
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
