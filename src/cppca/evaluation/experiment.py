"""The paper's experiment: how many components should the classic decoder recover?"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.checks import real_array, whole_number
from cppca.cube.cube import Cube
from cppca.decoding.decode import reconstruct
from cppca.encoding.project import project
from cppca.errors import InputError
from cppca.evaluation.metrics import Comparison, Reference
from cppca.formats.arrays import as_cube
from cppca.inputs.open import open_input
from cppca.parallel import Progress, Workers, start_workers
from cppca.recovery import classic
from cppca.recovery.statistics import Statistics, pool
from cppca.sensing.designs import check_design
from cppca.sensing.measurements import Measurements
from cppca.sensing.sensor import count_measurements

#: As in the paper.
SUBRATES, _N_PARTITIONS = (0.2, 0.3, 0.4, 0.5), 20
# A cube is held in memory and decoded hundreds of times.
_MAX_SAMPLES = 1 << 27

#: A researcher's decoder: measurements to a cube of their `shape`.
Decode: TypeAlias = Callable[[Measurements], Any]


class Choice(NamedTuple):
    """A number of components, and the paper's per-pixel SNR with it, in dB."""

    n_components: float
    snr: float


@dataclass(frozen=True)
class SweepPoint:
    """One subrate of a `Sweep`. Every SNR is the paper's per-pixel one, in dB, averaged over seeds.

    Attributes:
        subrate (float)
        n_measurements: K, the measurements of each pixel.
        curve (list of float): The classic decoder's SNR with L = 1, 2, … components.
        optimal, fitted, heuristic, validated ((n_components, snr)): The classic decoder with the
            best L; with L = round(α K / ln N) for the cube's own α, and for α = 1; and with the L
            that validation chose.
        wiener_snr (float)
        decoder_snrs (dict of str to float): The SNR of each of your own decoders.

    Examples:
        >>> import cppca
        >>> (result,) = cppca.sweep(cppca.synthetic_scene(30, 40, 20), subrates=[0.5], n_seeds=1)
        >>> result.points[0].n_measurements, result.points[0].heuristic.n_components
        (10, 3)
    """

    subrate: float
    n_measurements: int
    curve: list[float]
    optimal: Choice
    fitted: Choice
    heuristic: Choice
    validated: Choice
    wiener_snr: float
    decoder_snrs: dict[str, float]


@dataclass(frozen=True)
class Sweep:
    """What `sweep` found on one cube.

    Attributes:
        name (str)
        n_bands (int)
        alpha: The slope, through the origin, of the best L against K / ln N.
        points (list of SweepPoint): One for each subrate.
        design: The design of the matrices.

    Examples:
        >>> import cppca
        >>> (result,) = cppca.sweep({"fields": cppca.synthetic_scene(30, 40, 20)}, n_seeds=1)
        >>> result.name, [point.subrate for point in result.points]
        ('fields', [0.2, 0.3, 0.4, 0.5])
    """

    name: str
    n_bands: int
    alpha: float
    points: list[SweepPoint]
    design: str


def sweep(
    cubes: Any,
    *,
    subrates: Sequence[float] = SUBRATES,
    n_seeds: int = 3,
    design: str = "uniform",
    decoders: Decode | Mapping[str, Decode] | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> list[Sweep]:
    """Run the paper's experiment, and score other decoders on the same measurements.

    Each cube is projected at each subrate with 20 partitions. The classic decoder then tries
    every number of components L from 1 to 30, and `wiener` is scored beside it. Returns a `Sweep`
    for each cube, which `sweep_tables` prints.

    Args:
        cubes (cube, list of cubes, or mapping of names to cubes): Arrays, paths or `Cube`s, each of
            at most 2²⁷ samples.
        subrates: The shares of measurements to keep.
        n_seeds: Figures are means over the seeds 0, 1, ….
        design: The matrices, as for `project`. The paper's are "uniform".
        decoders (function, or mapping of names to functions, optional): Your own. Each is called
            with `Measurements`, one call at a time, and returns an array of their `shape`. What
            `project` set aside is put back into it, as it is for ours.
        jobs, progress: As for `encode`.

    Examples:
        >>> import numpy as np
        >>> import cppca
        >>> def transpose(m):
        ...     return np.einsum("rcbk,rck->rcb", m.matrices[m.assignment], m.values)
        >>> cube = cppca.synthetic_scene(30, 40, 20)
        >>> (result,) = cppca.sweep(cube, subrates=[0.5], n_seeds=1, decoders=transpose)
        >>> result.points[0].decoder_snrs["transpose"] < result.points[0].wiener_snr
        True
    """
    opened, named = _open_cubes(cubes), _name_decoders(decoders)
    seeds = range(whole_number("n_seeds", n_seeds, 1, 1000))
    if not opened or not len(subrates):
        raise InputError("There is nothing to sweep; give at least one cube and one subrate.")
    check_design(design)
    results = []
    for name, cube in opened.items():
        n_bands, scores = cube.shape[2], []
        counts = [count_measurements(subrate, n_bands) for subrate in subrates]
        cases = [(subrate, seed) for subrate in subrates for seed in seeds]
        with start_workers(jobs, None, progress) as workers:
            trials = _Trials(cube, design, workers)
            for score in workers.map(trials.ours, cases):
                scores.append(score)
                workers.report(f"Sweeping {name}", len(scores), len(cases))
        seeded = (zip(*scores[i : i + n_seeds], strict=True) for i in range(0, len(cases), n_seeds))
        means = [[np.mean(figure, axis=0).tolist() for figure in figures] for figures in seeded]
        best = [int(np.argmax(curve[: classic.SEARCH_LIMIT])) + 1 for curve, _, _ in means]
        predictors = np.array(counts) / math.log(n_bands)
        alpha, points = float(predictors @ best / (predictors @ predictors)), []
        for subrate, count, mean, optimal in zip(subrates, counts, means, best, strict=True):
            # Theirs run on the caller's thread and BLAS settings: they may not be thread-safe.
            theirs = {
                title: fmean(trials.theirs(title, decode, subrate, seed) for seed in seeds)
                for title, decode in named.items()
            }
            rule, (curve, validated, wiener) = classic.heuristic_components, mean
            tried = optimal, rule(count, n_bands, alpha), rule(count, n_bands)
            by_best, fitted, heuristic = (Choice(min(n, len(curve)), curve[:n][-1]) for n in tried)
            choices = by_best, fitted, heuristic, Choice(*validated)
            points.append(SweepPoint(float(subrate), count, curve, *choices, wiener, theirs))
        results.append(Sweep(name, n_bands, alpha, points, design))
    return results


def _open_cubes(cubes: Any) -> dict[str, Cube]:
    if not isinstance(cubes, Mapping):
        listed = cubes if isinstance(cubes, list | tuple) else [cubes]
        cubes = {f"cube {number}": cube for number, cube in enumerate(listed, start=1)}
    opened = {str(name): open_input(cube).as_cube() for name, cube in cubes.items()}
    for name, cube in opened.items():
        if cube.shape[2] < 2 or math.prod(cube.shape) > _MAX_SAMPLES:
            raise InputError(
                f"{name} has shape {cube.shape}; a sweep decodes a cube hundreds of times, so "
                f"give a crop of at most {_MAX_SAMPLES:,} samples, with two bands or more."
            )
    return opened


def _name_decoders(decoders: Any) -> dict[str, Decode]:
    if callable(decoders):
        name = getattr(decoders, "__name__", "")
        decoders = {name if name.isidentifier() and name != "wiener" else "yours": decoders}
    decoders = {} if decoders is None else decoders
    if not isinstance(decoders, Mapping) or not all(map(callable, decoders.values())):
        raise InputError(
            "decoders must be a function from Measurements to a cube, or a mapping of names to "
            "such functions."
        )
    if "wiener" in decoders:
        raise InputError("A decoder is named 'wiener', as ours is; give it another name.")
    return {str(name): decode for name, decode in decoders.items()}


class _Trials:
    """Holds the cube in memory. Every figure is the paper's per-pixel SNR."""

    def __init__(self, cube: Cube, design: str, workers: Workers) -> None:
        self._original = cube
        self._cube = self._like(np.ascontiguousarray(cube.read_rows(0, len(cube))))
        self._reference = Reference(self._cube, workers)
        self._project = partial(project, design=design, n_partitions=_N_PARTITIONS, jobs=1)

    def ours(self, case: tuple[float, int]) -> tuple[list[float], Choice, float]:
        """The classic decoder's SNR for each L, its choice by validation, and wiener's SNR."""
        subrate, seed = case
        measurements = self._project(self._cube, subrate=subrate, seed=seed)
        strips = [measurements.strip(index) for index in range(len(measurements.spans))]
        statistics = pool(map(Statistics.of, strips))
        if not statistics.n_pixels:
            raise InputError("The cube has no pixels that differ; give a real scene.")
        data = statistics.occupied()

        def score(model: classic.Subspace) -> float:
            linear = model.filter(strips[0].projection)
            spectra = np.concatenate([linear.apply(strip) for strip in strips])
            return self._compare(self._restored(spectra, measurements)).pixel_snr

        heuristic = classic.heuristic_components(measurements.n_measurements, measurements.n_bands)
        most = min(max(classic.SEARCH_LIMIT, heuristic), measurements.n_measurements)
        mean = data.least_squares_mean()
        axes = classic.recover_axes(data, mean, most)
        counts = range(1, axes.shape[1] + 1)
        curve = [score(classic.with_axes(data, mean, axes[:, :count])) for count in counts]
        validated = classic.fit(statistics, "validate")
        wiener = self._compare(reconstruct(measurements, jobs=1)).pixel_snr
        return curve, Choice(validated.axes.shape[1], score(validated)), wiener

    def theirs(self, name: str, decode: Decode, subrate: float, seed: int) -> float:
        """The SNR of a researcher's decoder, which gets its own copy of the same measurements."""
        measurements = self._project(self._cube, subrate=subrate, seed=seed)
        values = real_array(f"What the decoder {name} returns", decode(measurements))
        if values.shape != measurements.shape:
            raise InputError(
                f"The decoder {name} returned shape {values.shape}; return a cube of the "
                f"measurements' shape, {measurements.shape}."
            )
        result = self._compare(self._restored(values.astype(np.float64), measurements))
        if result.n_lost:
            raise InputError(
                f"The decoder {name} returned {result.n_lost:,} NaN or infinite samples, which "
                "no SNR counts; return a number for each."
            )
        return result.pixel_snr

    def _restored(self, values: Array, measurements: Measurements) -> Array:
        """With all that the sensor set aside back in place."""
        cube = np.ascontiguousarray(values).reshape(self._cube.shape)
        for index, rows in enumerate(measurements.spans):
            pixels = cube[rows.start : rows.stop].reshape(-1, measurements.n_bands)
            measurements.strip(index).aside.restore(pixels, self._cube.validity)
        return cube

    def _compare(self, values: Array) -> Comparison:
        with start_workers(1) as workers:
            return self._reference.compare(self._like(values), workers)

    def _like(self, values: Array) -> Cube:
        """Values as a cube that marks invalid samples as the original does."""
        cube = as_cube(values.reshape(len(values), -1) if self._original.flat else values)
        cube.metadata, cube.companions = self._original.metadata, self._original.companions
        return cube


def sweep_rows(result: Sweep) -> list[list[str]]:
    """One of the paper's Tables 1 to 4, with rows for `validate` and the other decoders added."""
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
    snrs = [{"wiener": point.wiener_snr} | point.decoder_snrs for point in points]
    return rows + [[f"{name} SNR (dB)", *(f"{s[name]:.2f}" for s in snrs)] for name in snrs[0]]


def sweep_tables(results: Sequence[Sweep]) -> str:
    """The paper's tables as text: one for each cube, and then one of α.

    Args:
        results (list of Sweep): What `sweep` returned.

    Examples:
        >>> import cppca
        >>> results = cppca.sweep({"fields": cppca.synthetic_scene(30, 40, 20)}, n_seeds=1)
        >>> print(*cppca.sweep_tables(results).splitlines()[:2], sep="\\n")
        Table 1: SNR and L for fields
        subrate                     0.20        0.30        0.40        0.50
    """
    tables = []
    for result in results:
        design = "" if result.design == "uniform" else f", {result.design} design"
        tables.append((f"SNR and L for {result.name}{design}", sweep_rows(result)))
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
    return {"measure": "pixel_snr", "partitions": _N_PARTITIONS, "cubes": cubes}
