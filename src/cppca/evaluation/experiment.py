"""The paper's experiment: how many components should the classic decoder recover?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.checks import whole_number
from cppca.cube.cube import Cube
from cppca.errors import InputError
from cppca.evaluation.trials import N_PARTITIONS, Decode, Trials
from cppca.inputs.open import open_cube
from cppca.parallel import Progress, start_workers
from cppca.recovery import classic
from cppca.sensing.designs import check_design
from cppca.sensing.sensor import count_measurements

SUBRATES = (0.2, 0.3, 0.4, 0.5)
_MAX_SAMPLES = 1 << 27


class Choice(NamedTuple):
    """A number of components, and the paper's per-pixel SNR with it, in dB."""

    n_components: float
    snr: float


@dataclass(frozen=True)
class SweepPoint:
    """One subrate of a `Sweep`. Every SNR is the paper's per-pixel one, in dB, averaged over seeds.

    Attributes
    ----------
    subrate : float
    n_measurements : int
        K, the measurements of each pixel.
    curve : list of float
        The classic decoder's SNR with L = 1, 2, … components.
    optimal, fitted, heuristic, validated : (n_components, snr)
        The classic decoder with the best L; with L = round(α K / ln N) for the cube's own α, and
        for α = 1; and with the L that validation chose.
    wiener_snr : float
    decoder_snrs : dict of str to float
        The SNR of each of your own decoders.

    Examples
    --------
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

    Attributes
    ----------
    name : str
    n_bands : int
    alpha : float
        The slope, through the origin, of the best L against K / ln N.
    points : list of SweepPoint
        One for each subrate.
    design : str
        The design of the matrices.

    Examples
    --------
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
    every number of components L from 1 to 30, and `wiener` is scored beside it.

    Parameters
    ----------
    cubes : cube, list of cubes, or mapping of names to cubes
        Arrays, paths or `Cube`s, each of at most 2²⁷ samples.
    subrates : sequence of float
        The shares of measurements to keep.
    n_seeds : int
        Figures are means over the seeds 0, 1, ….
    design : str
        The matrices, as for `project`. The paper's are "uniform".
    decoders : function, or mapping of names to functions, optional
        Your own. Each is called with `Measurements`, one call at a time, and returns an array of
        their `shape`. What `project` set aside is put back into it, as it is for ours.
    jobs : int, optional
        Threads to use; by default one a core.
    progress : callable, optional
        Called with what is being done, how much of it is done, and how much there is.

    Returns
    -------
    list of Sweep
        One for each cube. `sweep_tables` prints them.

    Examples
    --------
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
        counts = [count_measurements(subrate, cube.shape[2]) for subrate in subrates]
        cases, ours = [(subrate, seed) for subrate in subrates for seed in seeds], []
        with start_workers(jobs, None, progress) as workers:
            trials = Trials(cube, design, workers)
            for figures in workers.map(trials.ours, cases):
                ours.append(figures)
                workers.report(f"Sweeping {name}", len(ours), len(cases))
        # Theirs run on the caller's thread and BLAS settings, since they may not be thread-safe.
        theirs = [
            {
                title: float(np.mean([trials.theirs(title, decode, (subrate, s)) for s in seeds]))
                for title, decode in named.items()
            }
            for subrate in subrates
        ]
        means = [np.mean(ours[i : i + n_seeds], axis=0) for i in range(0, len(cases), n_seeds)]
        results.append(_summarise(name, cube.shape[2], design, subrates, counts, means, theirs))
    return results


def _open_cubes(cubes: Any) -> dict[str, Cube]:
    if not isinstance(cubes, Mapping):
        listed = cubes if isinstance(cubes, list | tuple) else [cubes]
        cubes = {f"cube {number}": cube for number, cube in enumerate(listed, start=1)}
    opened = {str(name): open_cube(cube) for name, cube in cubes.items()}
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


def _summarise(
    name: str,
    n_bands: int,
    design: str,
    subrates: Sequence[float],
    counts: list[int],
    means: list[Array],
    theirs: list[dict[str, float]],
) -> Sweep:
    best = [int(np.argmax(mean[:-3][: classic.SEARCH_LIMIT])) + 1 for mean in means]
    predictors = np.array(counts) / math.log(n_bands)
    alpha = float(predictors @ best / (predictors @ predictors))
    points = []
    for subrate, count, optimal, mean, others in zip(
        subrates, counts, best, means, theirs, strict=True
    ):
        *curve, validated, validated_snr, wiener = mean.tolist()
        wanted = optimal, *(classic.heuristic_components(count, n_bands, a) for a in (alpha, 1))
        first, second, third = (
            Choice(n, curve[n - 1]) for n in np.minimum(wanted, len(curve)).tolist()
        )
        choices = first, second, third, Choice(validated, validated_snr)
        points.append(SweepPoint(float(subrate), count, curve, *choices, wiener, others))
    return Sweep(name, n_bands, alpha, points, design)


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

    Parameters
    ----------
    results : list of Sweep
        What `sweep` returned.

    Returns
    -------
    str

    Examples
    --------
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
    return {"measure": "pixel_snr", "partitions": N_PARTITIONS, "cubes": cubes}
