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
#: The one scene of real size, on which no constant is tuned.
LARGE_SCENE = "pavia_university"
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


def enlarged(name, n_rows, n_columns):
    """A scene mirrored to size, with as much noise again as each band has, so no pixel repeats."""
    cube = scene(name)
    covariance = np.cov(cube.reshape(-1, cube.shape[2]).T) + 1e-6 * np.eye(cube.shape[2])
    deviations = np.float32(np.diag(np.linalg.inv(covariance)) ** -0.5)
    noise = np.random.default_rng(0).standard_normal((n_rows, n_columns, len(deviations)), "f4")
    return np.rint(mirrored(cube, n_rows, n_columns) + noise * deviations).astype(np.int16)


def raw_passes():
    """By name: a calibrated scene, its 14-bit counts through a real detector, and those tables."""
    folder, passes = shared() / "detectors", {}
    scenes = {"pavia": scene("pavia_university"), "jasper": enlarged("jasper_ridge", 500, 200)}
    for name, cube in scenes.items():
        tables = {
            kind: np.load(folder / f"aviris_ng_{kind}.npy")[: cube.shape[1], : cube.shape[2]]
            for kind in ("dark", "gain")
        }
        counts = np.rint(cube * tables["gain"] + tables["dark"]).clip(0, 16383)
        passes[name] = cube, counts.astype(np.uint16), tables
    return passes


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
