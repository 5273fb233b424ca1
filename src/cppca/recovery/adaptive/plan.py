"""Choose a method on a sample, check it on held-out measurements, and apply it tile by tile."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from cppca.arrays import Array, divide, spread_out
from cppca.recovery import Scene
from cppca.recovery.adaptive.device import find_device
from cppca.recovery.adaptive.held_out import hold_out, judge
from cppca.recovery.adaptive.joint import JointEstimator
from cppca.recovery.adaptive.steps import StepEstimator, train
from cppca.recovery.adaptive.tile import GroupedTile, Instrument
from cppca.recovery.gaussian import Map
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import fit_gaussian
from cppca.sensing.strips import UNSENSED, Strip, join, within

# A tile's size bounds a thread's memory.
_TILE_PIXELS, _TILE_SAMPLES = 25_000, 1 << 21
# With fewer held-out values, the check sometimes passes a correction that loses a decibel.
_FEWEST_PROBES = 250
# How many times over the random directions must span the spectrum. With fewer, a refitted
# covariance can go wrong in directions that no probe sees.
_LEAST_REDUNDANCY = 3
# The joint estimate is always tried with this few measurements. Its cost grows with the entries
# of a matrix, and up to this many it is also tried where the regression cannot serve.
_FEW_MEASUREMENTS, _JOINT_ENTRIES = 4, 1 << 10
# A relative squared error that single precision cannot improve on.
_NEGLIGIBLE = 1e-9
# Past this many, a part of a scene is likely to use only some of the partitions.
_MANY_PARTITIONS = 1 << 10

# A limit on time and memory.
_N_PATCHES, _PATCH_PIXELS, _PATCH_WIDTH = 8, 2_048, 64
# A scene is taken whole up to this many pixels. Just past it the patches start with as many and
# shrink smoothly, since a sudden fall would cost up to 0.7 dB.
_WHOLE = 24_576


@dataclass(frozen=True, eq=False)
class AdaptivePlan:
    method: StepEstimator | JointEstimator
    #: The share of its correction to the Wiener filter that the probes bore out.
    trust: float

    def tiles(self, strip: Strip, rows: range) -> Iterator[tuple[range, slice, Array]]:
        """The spectra of some of a strip's rows, in rectangles: rows, columns and spectra."""
        n_columns, n_bands = strip.assignment.shape[1], strip.projection.matrices.shape[1]
        n_pixels = min(_TILE_PIXELS, _TILE_SAMPLES // n_bands)
        height, halo = max(int(n_pixels**0.5), n_pixels // n_columns), self.method.halo
        width = n_pixels // min(height, len(rows))
        held, columns = range(strip.first_row, rows.stop + halo), range(n_columns)
        runs = _runs(rows, height, halo, held.start), _runs(columns, width, halo, 0)
        for (down, tall), (across, wide) in product(*runs):
            part = cropped(strip, (within(tall, held), within(wide, columns)))
            if part.n_sensed:
                spectra = self.method.spectra(part, self.trust).reshape(*part.assignment.shape, -1)
            else:
                spectra = np.zeros((*part.assignment.shape, n_bands), part.values.dtype)
            yield down, within(across, columns), spectra[within(down, tall), within(across, wide)]
            del spectra  # Before the next tile is made.


def learn(scene: Scene, device_name: str, map: Map) -> AdaptivePlan | None:
    """How to improve on the Wiener filter here, or None if nothing is seen to."""
    device, sample, model = find_device(device_name), draw_sample(scene, map), scene.model
    strip, probes = hold_out(sample)
    if len(probes.pixels) < _FEWEST_PROBES:
        return None
    # Refit without the probes, unless they were a small part of what the model was fitted to.
    if 0 < scene.n_fitted <= 2 * sample.n_sensed:
        model = fit_gaussian(Statistics.of(strip), start=model, most_rounds=1, map=map)
    before = probes.misses(model.filter(strip.projection, map).apply(strip))
    if np.mean(before**2) * len(model.mean) <= _NEGLIGIBLE * np.trace(model.covariance):
        return None

    n_partitions, n_bands, n_measurements = sample.projection.matrices.shape
    n_random = sample.projection.random[np.unique(sample.assignment[sample.assignment >= 0])].sum(1)
    redundancy = n_random.sum() / max(1, n_bands - n_measurements + n_random.max())
    # Samples with no spatial layout are held as one column.
    laid_out = sample.assignment.shape[1] > 1
    few = n_measurements <= _FEW_MEASUREMENTS
    joint = laid_out and (few or n_bands * n_measurements <= _JOINT_ENTRIES)
    best, saved = None, 0.0
    stepwise = not joint or n_partitions <= _MANY_PARTITIONS
    if stepwise and redundancy >= _LEAST_REDUNDANCY:
        n_pixels = sum(len(span) for span in scene.spans.values()) * scene.n_columns
        tile = GroupedTile.of(strip, Instrument(strip.projection, model, device, map))
        steps, spectra = train(tile, probes, scene.model, spatial=laid_out, n_pixels=n_pixels)
        trust, saved = judge(probes, before, probes.misses(spectra))
        best = AdaptivePlan(steps, trust)
        joint &= few or trust < 1 / 2 or not steps.rounds
    if joint:
        spectra = JointEstimator(model, device).spectra(strip, 1.0)
        trust, saving = judge(probes, before, probes.misses(spectra))
        if saving > saved:
            best = AdaptivePlan(JointEstimator(scene.model, device), trust)
    return best if best and best.trust else None


def _runs(own: range, most: int, halo: int, first: int) -> Iterator[tuple[range, range]]:
    """Runs of at most `most`, each also with its halo, which starts no earlier than `first`."""
    for run in divide(own, -(-len(own) // most)):
        yield run, range(max(first, run.start - halo), run.stop + halo)


def draw_sample(scene: Scene, map: Map) -> Strip:
    """The whole scene if it is small, or else patches of it side by side."""
    numbers, ends = list(scene.spans), np.cumsum([0, *(len(span) for span in scene.spans.values())])
    n_rows, n_columns = int(ends[-1]), scene.n_columns
    if n_rows * n_columns <= _WHOLE:
        return join(list(map(scene.strip, numbers)))
    n_pixels = max(_PATCH_PIXELS, _WHOLE**2 // (n_rows * n_columns * _N_PATCHES))
    height = min(n_rows, n_pixels // min(n_columns, _PATCH_WIDTH))
    width = min(n_columns, n_pixels // height)
    patches = []
    for number, top in enumerate(spread_out(_N_PATCHES, n_rows - height + 1).tolist()):
        first, last = np.searchsorted(ends, [top, top + height - 1], side="right") - 1
        strips = list(map(scene.strip, numbers[first : last + 1]))
        place = (3 * number + 2.5) / _N_PATCHES % 1  # Each eighth of the width once, out of order.
        columns = _columns(strips[len(strips) // 2].assignment, width, place)
        patch = join([cropped(strip, np.s_[:, columns]) for strip in strips])
        patches.append(cropped(patch, np.s_[top - ends[first] : top - ends[first] + height, :]))
    sample = join(patches)
    count = _N_PATCHES if width < n_columns else 1  # A list of samples must stay one column.
    values, assignment = (np.hstack(np.split(a, count)) for a in (sample.values, sample.assignment))
    return replace(sample, values=values, assignment=assignment)


def _columns(assignment: Array, width: int, place: float) -> slice:
    """Around the pixel that lies this share of the way across the sensed ones."""
    counts = np.cumsum(np.count_nonzero(assignment != UNSENSED, axis=0))
    left = int(np.searchsorted(counts, place * counts[-1])) - width // 2
    left = min(max(left, 0), len(counts) - width)
    return slice(left, left + width)


def cropped(strip: Strip, span: tuple[slice, slice]) -> Strip:
    part = replace(strip, values=strip.values[span].copy(), assignment=strip.assignment[span])
    return part.compact() if len(part.projection.matrices) > _MANY_PARTITIONS else part
