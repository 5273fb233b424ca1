"""The paper's experiment: how many components should the classic decoder recover?"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.adapters import as_cube
from cppca.cube.lazy import Cube
from cppca.decoding.cubes import open_cube, reconstruct
from cppca.encoding.projection import project
from cppca.errors import InputError
from cppca.evaluation.metrics import Reference
from cppca.options import whole_number
from cppca.parallel import Progress, start_workers
from cppca.recovery import classic
from cppca.recovery.statistics import Statistics
from cppca.sensing.sensor import count_measurements

SUBRATES = (0.2, 0.3, 0.4, 0.5)
N_PARTITIONS = 20
_MAX_SAMPLES = 1 << 27


class Choice(NamedTuple):
    """A number of components, and the paper's per-pixel SNR with it, in dB."""

    n_components: float
    snr: float


@dataclass(frozen=True)
class SweepPoint:
    """One subrate. Figures are means over the seeds."""

    subrate: float
    n_measurements: int
    #: The SNR for L = 1, 2, …
    curve: list[float]
    optimal: Choice
    #: The heuristic with the cube's own α, and with α = 1.
    fitted: Choice
    heuristic: Choice
    validated: Choice
    wiener_snr: float


@dataclass(frozen=True)
class Sweep:
    name: str
    n_bands: int
    #: The slope through the origin of the optimal L against K / ln N.
    alpha: float
    points: list[SweepPoint]


def sweep(
    cubes: Any,
    *,
    subrates: Sequence[float] = SUBRATES,
    n_seeds: int = 3,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> list[Sweep]:
    """Run the paper's experiment on a cube, a list of cubes, or a mapping of names to cubes.

    For each subrate, with 20 partitions and seeds 0, 1, …, it tries every L from 1 to 30.
    """
    if not isinstance(cubes, Mapping):
        listed = cubes if isinstance(cubes, list | tuple) else [cubes]
        cubes = {f"cube {number}": cube for number, cube in enumerate(listed, start=1)}
    opened = {str(name): open_cube(cube) for name, cube in cubes.items()}
    seeds = range(whole_number("n_seeds", n_seeds, 1, 1000))
    if not opened or not len(subrates):
        raise InputError("There is nothing to sweep; give at least one cube and one subrate.")
    for name, cube in opened.items():
        if cube.shape[2] < 2 or math.prod(cube.shape) > _MAX_SAMPLES:
            raise InputError(
                f"{name} has shape {cube.shape}; a sweep decodes a cube hundreds of times, so "
                f"give a crop of at most {_MAX_SAMPLES:,} samples, with two bands or more."
            )
    results = []
    with start_workers(jobs, None, progress) as workers:
        for name, cube in opened.items():
            counts = [count_measurements(subrate, cube.shape[2]) for subrate in subrates]
            loaded = as_cube(np.ascontiguousarray(cube.read_rows(0, len(cube))))
            loaded.metadata = cube.metadata
            reference, trials = Reference(loaded, workers), []
            cases = [(loaded, reference, subrate, seed) for subrate in subrates for seed in seeds]
            for trial in workers.map(lambda case: _trial(*case), cases):
                trials.append(trial)
                workers.report(f"Sweeping {name}", len(trials), len(cases))
            means = [
                np.mean(trials[i : i + n_seeds], axis=0) for i in range(0, len(cases), n_seeds)
            ]
            results.append(_summarise(name, cube.shape[2], subrates, counts, means))
    return results


def _trial(cube: Cube, reference: Reference, subrate: float, seed: int) -> list[float]:
    """The SNR for each L; then the validated L, its SNR, and the SNR of `wiener`."""
    measurements = project(cube, subrate=subrate, seed=seed, n_partitions=N_PARTITIONS, jobs=1)
    strips = [measurements.strip(index) for index in range(len(measurements.spans))]
    statistics = reduce(operator.add, map(Statistics.of, strips))
    if not statistics.n_pixels:
        raise InputError("The cube has no pixels that differ; give a real scene.")
    data = statistics.occupied()

    def score(values: Array) -> float:
        decoded = as_cube(values)
        decoded.metadata = cube.metadata
        return reference.compare(decoded, workers).pixel_snr

    def score_model(model: classic.Subspace) -> float:
        linear = model.filter(strips[0].projection)
        parts = [linear.apply(strip) for strip in strips]
        for strip, part in zip(strips, parts, strict=True):
            strip.aside.restore(part, cube.metadata.nodata)
        return score(np.concatenate(parts).reshape(cube.shape))

    n_measurements = measurements.n_measurements
    heuristic = classic.heuristic_components(n_measurements, cube.shape[2])
    mean = data.least_squares_mean()
    axes = classic.recover_axes(
        data, mean, min(max(classic.SEARCH_LIMIT, heuristic), n_measurements)
    )
    validated = classic.fit(statistics, "validate")
    with start_workers(1) as workers:
        counts = range(1, axes.shape[1] + 1)
        curve = [score_model(classic.with_axes(data, mean, axes[:, :count])) for count in counts]
        wiener = score(reconstruct(measurements, jobs=1))
        return [*curve, validated.axes.shape[1], score_model(validated), wiener]


def _summarise(
    name: str, n_bands: int, subrates: Sequence[float], counts: list[int], means: list[Array]
) -> Sweep:
    best = [int(np.argmax(mean[:-3][: classic.SEARCH_LIMIT])) + 1 for mean in means]
    predictors = np.array(counts) / math.log(n_bands)
    alpha = float(predictors @ best / (predictors @ predictors))
    points = []
    for subrate, count, optimal, mean in zip(subrates, counts, best, means, strict=True):
        *curve, validated, validated_snr, wiener = mean.tolist()
        wanted = optimal, *(classic.heuristic_components(count, n_bands, a) for a in (alpha, 1))
        first, second, third = (
            Choice(n, curve[n - 1]) for n in np.minimum(wanted, len(curve)).tolist()
        )
        points.append(
            SweepPoint(
                subrate,
                count,
                curve,
                first,
                second,
                third,
                Choice(validated, validated_snr),
                wiener,
            )
        )
    return Sweep(name, n_bands, alpha, points)


def sweep_rows(result: Sweep) -> list[list[str]]:
    """One of the paper's Tables 1 to 4, with rows for `validate` and `wiener` added."""
    points = result.points
    rows = [["subrate", *(f"{point.subrate:.2f}" for point in points)]]
    for title, choices in (
        ("optimal L", [point.optimal for point in points]),
        ("heuristic L", [point.fitted for point in points]),
        ("heuristic L: α = 1.0", [point.heuristic for point in points]),
        ("validated L", [point.validated for point in points]),
    ):
        rows.append([title, *(f"{choice.n_components:.0f}" for choice in choices)])
        rows.append(["SNR (dB)", *(f"{choice.snr:.2f}" for choice in choices)])
    return [*rows, ["wiener SNR (dB)", *(f"{point.wiener_snr:.2f}" for point in points)]]


def sweep_tables(results: Sequence[Sweep]) -> str:
    """The paper's tables as text: one for each cube, and then one of α."""
    tables = [(f"SNR and L for {result.name}", sweep_rows(result)) for result in results]
    alphas = [[result.name, str(result.n_bands), f"{result.alpha:.4f}"] for result in results]
    tables.append(("Estimation of parameter α", [["dataset", "bands (N)", "value of α"], *alphas]))
    texts = []
    for number, (title, rows) in enumerate(tables, start=1):
        width = max(len(row[0]) for row in rows)
        lines = (row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows)
        texts.append("\n".join([f"Table {number}: {title}", *lines]))
    return "\n\n".join(texts)


def sweep_figures(results: Sequence[Sweep]) -> dict[str, Any]:
    """Everything as plain values, for JSON."""

    def plain(point: SweepPoint) -> dict[str, Any]:
        return {k: v._asdict() if isinstance(v, Choice) else v for k, v in vars(point).items()}

    cubes = [vars(result) | {"points": list(map(plain, result.points))} for result in results]
    return {"measure": "pixel_snr", "partitions": N_PARTITIONS, "cubes": cubes}
