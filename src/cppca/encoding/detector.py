"""Detector tables for a stream: given or learned from the counts, and stored as finely as pays."""

import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array, leading_axes, shortened, slices, spread_out
from cppca.checks import real_array
from cppca.cube.cube import Cube
from cppca.encoding.exact.noise import white_noise
from cppca.encoding.lossy.basis import WATER_LEVEL
from cppca.encoding.sample import Patches, PixelSample, Sampler, sample_patches
from cppca.errors import InputError
from cppca.inputs.open import open_input
from cppca.modes import Bounds, LevelBound
from cppca.recovery.gaussian import Map
from cppca.screening.aside import screen_light
from cppca.screening.detector import DetectorTables
from cppca.sensing.sensor import Sensor
from cppca.stream.v2.tables import StoredTables

# The scene is rebuilt from this many axes, or a quarter of the bands. More would take the pattern
# for scene, and fewer the scene for pattern. More passes let the gains drift.
_N_AXES, _N_PASSES = 10, 2
# A weak axis is shrunk, since the pattern along it does more harm than the scene's share of a mean
# over about this many independent rows.
_SCENE_AVERAGED = 8
# The search for a pattern looks at so many pixels, in patches this wide. It has found one if pixels
# differ this much more in variance across the track than along it.
_PROBE_PIXELS, _PROBE_WIDTH, _LEAST_CONTRAST = 1024, 32, 1.3
# Fewer rows cannot tell a pattern from the scene.
_FEWEST_ROWS = 8
# An error in the tables costs about 1.4 / rows bits a sample. The samples bound time and memory.
_MOST_ROWS, _MOST_SAMPLES = 256, 1 << 24
# An element is dead if its gain is off by this share, or its noise or its offset is this many times
# the usual.
_DEAD_SLOPE, _DEAD_NOISE, _HOT = 0.75, 5, 20
# Rounding two tables to a step q costs q² / (8 noise²) bits a sample. Halving q costs four bits an
# element, as there are two copies. Those balance at q² = this × noise² / rows.
_BALANCE = 24
# Coders already gain from a pattern's being the same in about this many rows.
_ROWS_SEEN = 4
# Learned tables must save this many times their bytes, and this many bits a sample.
_MARGIN, _LEAST_SAVING = 2, 0.02
# They take at most this share of a size.
_BUDGET_SHARE = 1 / 3
_CHUNK_PIXELS = 2048


def given_tables(
    dark: Any, gain: Any, shape: tuple[int, int], exact: bool
) -> DetectorTables | None:
    """From a user's options. Unless `exact`, the light keeps their units, to a power of two."""
    if dark is None and gain is None:
        return None
    darks = np.zeros(shape) if dark is None else _table("dark", dark, shape)
    gains = np.ones(shape) if gain is None else _table("gain", gain, shape)
    dead = ~((np.abs(darks) < 1e30) & (gains > 1e-30) & (gains < 1e30))
    if 2 * dead.sum() > dead.size:
        raise InputError("Most of dark or gain is not usable; give finite levels and gains over 0.")
    unknown = np.where(dead.all(axis=0), [[[0]], [[1]]], np.nan)
    usual_dark, usual_gain = np.nanmedian(np.where(dead, unknown, [darks, gains]), axis=1)
    dead |= np.abs(gains - usual_gain) > _DEAD_SLOPE * usual_gain
    darks, gains = np.where(dead, usual_dark, darks), np.where(dead, usual_gain, gains)
    gains /= usual_gain if exact else np.exp2(np.rint(np.log2(usual_gain)))
    return DetectorTables(gains, darks - gains * usual_dark * exact, dead)


def _table(name: str, given: Any, shape: tuple[int, int]) -> Array:
    """Several lines, such as a dark frame's, are averaged."""
    is_file = isinstance(given, str | os.PathLike)
    table = real_array(name, np.asarray(open_input(given).as_cube()) if is_file else given)
    if table.shape[-2:] != shape or table.ndim > 3:
        raise InputError(
            f"{name} has the shape {table.shape}; give (columns, bands), which is {shape}, or "
            "some lines of that shape to average."
        )
    return np.asarray(table.reshape(-1, *shape).mean(axis=0, dtype=np.float64))


def pattern_evidence(sample: Sampler) -> float:
    """Positive if pixels differ more across the track than along it, beyond the scene's spectra."""
    along, across = [], []
    for run in sample(_PROBE_PIXELS, _PROBE_WIDTH):
        zero = np.float32(0) if run.spectra.itemsize <= 2 else np.float64(0)  # It sets the type.
        # Two pixels apart, since resampling may have repeated a pixel.
        spectra, sensed = np.where(run.sensed[..., None], run.spectra, zero), run.sensed
        along.append((spectra[2:] - spectra[:-2])[sensed[2:] & sensed[:-2]])
        across.append((spectra[:, 2:] - spectra[:, :-2])[sensed[:, 2:] & sensed[:, :-2]])
    count, changes = sum(map(len, along)), np.concatenate(along + across)
    spreads = np.abs(changes).sum(axis=0) / max(1, len(changes))
    changes = (changes.compress(spreads > 0, axis=1) / spreads[spreads > 0]).astype(np.float32)
    if min(count, len(changes) - count) < _PROBE_WIDTH or changes.shape[1] < 4:
        return 0.0
    axes = leading_axes(changes, min(_N_AXES, changes.shape[1] // 4))
    left = np.abs(changes - changes @ axes @ axes.T)
    ratios = left[count:].mean(axis=0) / (left[:count].mean(axis=0) + 1e-9)
    return math.log(np.median(ratios) ** 2 / _LEAST_CONTRAST + 1e-9)


def rows_to_learn(n_columns: int, n_bands: int) -> int:
    return min(_MOST_ROWS, max(2 * _FEWEST_ROWS, _MOST_SAMPLES // (n_columns * n_bands)))


def learn_from_cube(cube: Cube, map: Map) -> DetectorTables | None:
    """From rows all over the cube, if it shows a pattern."""
    (n_rows, n_columns, n_bands), sample = cube.shape, partial(sample_patches, cube, map=map)
    if n_rows < _FEWEST_ROWS or pattern_evidence(sample) <= 0:
        return None
    runs = sample(min(n_rows, rows_to_learn(n_columns, n_bands)) * n_columns, n_columns)
    runs = [run for run in runs if len(run.columns) == n_columns]  # Others are all fill.
    return learn_tables(runs) if runs else None


def learn_tables(runs: Sequence[Patches]) -> DetectorTables:
    """By alternating least squares, from whole rows.

    Each pixel is rebuilt from the leading axes of the corrected counts, and each element's counts
    are regressed on that. Only variation along the track gives the axes, so the pattern does not.
    """
    sensed = np.concatenate([run.sensed for run in runs]).T
    n_live = sum(run.live.sum(axis=0, dtype=np.int16) for run in runs)
    counts = np.concatenate([run.spectra.swapaxes(0, 1) for run in runs], axis=1)
    counts[~sensed], n_rows = 0, np.maximum(sensed.sum(axis=1), 1)[:, None]
    means = counts.sum(axis=1, dtype=np.float64) / n_rows
    # In units of each band's spread, so that single precision is enough for any counts.
    units = np.ptp(means, axis=0) + 1e-6 * np.abs(means).max(axis=0) + 1e-300
    changes = np.empty(counts.shape, np.float32)
    for column, own in enumerate(counts):
        np.multiply(own - means[column], sensed[column, :, None] / units, out=changes[column])
    del counts
    squares, centre = np.einsum("crb,crb->cb", changes, changes), np.median(means, axis=0)
    offsets, seen = (means - centre) / units, n_rows >= _FEWEST_ROWS // 2
    gains, darks, dead = np.ones_like(means), np.zeros_like(means), 2 * n_live < n_rows
    noise = np.sqrt(squares.sum(axis=0) / n_rows.sum()) + 1e-9
    few = np.divmod(spread_out(min(2 * _CHUNK_PIXELS, sensed.size), sensed.size), sensed.shape[1])
    for number in range(1 + _N_PASSES):
        whitening = 1 / (gains * noise)
        whitened = (changes[few] * whitening[few[0]]).astype(np.float32)
        axes = leading_axes(whitened, min(_N_AXES, len(noise) // 4))
        variances, turns = np.linalg.eigh(np.atleast_2d(np.cov(whitened @ axes, rowvar=False)))
        pattern = _SCENE_AVERAGED * np.median(np.var(darks / noise, axis=0)) + 1e-20
        axes = axes @ turns * np.sqrt(variances.clip(0) / (np.abs(variances) + pattern))
        scores = changes @ (whitening[..., None] * axes).astype(np.float32)
        spectra = (axes.T * noise).astype(np.float32)
        levels = ((offsets - darks) * whitening) @ axes @ spectra
        products = ((scores.mT @ changes) * spectra).sum(axis=1)
        powers = ((scores.mT @ scores @ spectra) * spectra).sum(axis=1) + 1e-20
        left = np.maximum(squares - products**2 / powers, 0) / np.maximum(n_rows - 2, 1)
        noise = np.sqrt(np.median(left[seen[:, 0] | ~seen.any()], axis=0))
        noise = np.maximum(noise, 1e-3 * np.median(noise)) + 1e-9
        slopes, doubts, gaps = products / powers - 1, noise**2 / powers, offsets - levels
        if not number:  # The first pass only finds dead elements, and gives them stand-ins.
            dead |= np.abs(slopes) > _DEAD_SLOPE + _DEAD_NOISE * np.sqrt(doubts)
            dead |= np.abs(gaps) > _HOT * (np.median(np.abs(gaps), axis=0) + noise)
            dead |= left > (_DEAD_NOISE * noise) ** 2
            columns, bands = np.nonzero(dead)
            changes[columns, :, bands] = np.vecdot(scores[columns], spectra.T[bands, None])
            offsets[dead] = levels[dead]
            continue
        gains = 1 + _shrunk(slopes, doubts, seen & ~dead).clip(-_DEAD_SLOPE, _DEAD_SLOPE)
        darks = _shrunk(offsets - gains * levels, noise**2 / n_rows, seen & ~dead)
    return DetectorTables(gains, darks * units - (gains - 1) * centre, dead & seen & ~dead.all(0))


def _shrunk(estimates: Array, variances: Array, usable: Array) -> Array:
    """Empirical Bayes: each band's (columns,) estimates, shrunk towards 0 by their errors."""
    estimates = np.where(usable, estimates, 0)
    weights = usable / (np.median(estimates**2 + variances, axis=0) + variances + 1e-30) ** 2
    spread = np.maximum((weights * (estimates**2 - variances)).sum(0) / (weights.sum(0) + 1e-30), 0)
    return np.asarray(estimates * spread / (spread + variances + 1e-30))


def corrected(sample: PixelSample, tables: DetectorTables) -> PixelSample:
    """The sample's light. A constant band, as a flagged one is there, stays constant."""
    spectra, columns = sample.spectra, sample.columns
    if not len(spectra):
        return sample
    chunks = slices(len(spectra), _CHUNK_PIXELS)
    light = np.concatenate([tables.at(columns[part]).to_light(spectra[part]) for part in chunks])
    np.copyto(light, spectra[0], where=(spectra == spectra[0]).all(axis=0))
    return replace(sample, spectra=screen_light(light, tables.dead[columns])[0])


@dataclass(frozen=True, eq=False)
class TablePlan:
    """Tables, and each band's mean light, its spread, and its noise."""

    tables: DetectorTables
    level: Array
    spread: Array
    noise: Array

    @classmethod
    def of(cls, tables: DetectorTables, sample: Sampler, n_bands: int) -> "TablePlan":
        pixels = PixelSample.of(sample, n_bands, n_pixels=_CHUNK_PIXELS)
        return cls.of_light(tables, corrected(pixels, tables))

    @classmethod
    def of_light(cls, tables: DetectorTables, light: PixelSample) -> "TablePlan":
        few = light.spectra[:: len(light.spectra) // _CHUNK_PIXELS | 1].astype(np.float64)
        few = few if len(few) else np.zeros((1, few.shape[1]))
        return cls(tables, few.mean(axis=0), few.std(axis=0), white_noise(few))

    def exact_errors(self, bounds: Bounds) -> Array:
        """The variance that these bounds add to each band."""
        if isinstance(bounds, LevelBound):
            bounds = self.level * bounds.percent / 100 if bounds.percent else self.noise
        return np.asarray(np.minimum(np.abs(bounds), 1e30) ** 2 / 3)

    def choose(
        self,
        errors: Array,
        n_rows: int,
        budget: float = math.inf,
        given: bool = False,
        old: DetectorTables | None = None,
    ) -> StoredTables | None:
        """For so many rows, to which coding adds these variances, in a budget of bytes.

        Tables that were not `given` must save more over the `old` ones, or none, than they take.
        """
        step = np.sqrt(_BALANCE * (self.noise**2 + errors) / n_rows)
        stored = self._store(step := step + 2.0**-20 * np.ptp(self.tables.darks, axis=0) + 1e-30)
        while 2 * len(stored.payload) > _BUDGET_SHARE * budget and stored.integers.any():
            stored = self._store(step := 1.5 * step)
        cost = 2 * 8 * (len(stored.payload) + len(stored.header)) / (n_rows * stored.dead.size)
        saving = self._excess(errors, old) - self._excess(errors, stored.whole)
        return stored if given or saving > _MARGIN * cost + _LEAST_SAVING else None

    def _store(self, step: Array) -> StoredTables:
        gains, level = self.tables.gains, shortened(self.level, 6)
        usual_gain = shortened(np.median(gains, axis=0), 8)
        darks = self.tables.darks + (gains - usual_gain) * level
        usual_dark, varying = shortened(np.median(darks, axis=0), 10), self.spread > 0
        units = shortened(np.array([step, step / (self.spread + 1e-30)]).clip(2.0**-100, 1e30), 2)
        changes = np.stack([darks - usual_dark, gains - usual_gain], axis=1)
        integers = (np.rint(changes / units).clip(-(2**30), 2**30) * varying).astype(np.int32)
        terms = np.array([*units, usual_dark, usual_gain, level])
        identity = zlib.crc32(integers.tobytes(), zlib.crc32(terms.tobytes()))
        return StoredTables(identity, terms, integers, np.ones(len(gains), bool), self.tables.dead)

    def _excess(self, errors: Array, old: DetectorTables | None) -> float:
        """The bits a sample that other tables, or none, cost more, by reverse water-filling."""
        gains = self.tables.gains - (old.gains if old else 1)
        darks = self.tables.darks - (old.darks if old else 0) + gains * self.level
        pattern = np.var(darks, axis=0) + np.var(gains, axis=0) * self.spread**2
        variances = self.noise**2 + np.array([0 * pattern, _ROWS_SEEN * pattern])
        ratios = variances / (errors + 1e-6 * variances[1] + 1e-300)
        costs = np.log(np.maximum(ratios, 1)) + np.minimum(ratios, 1)
        return float(np.mean((costs[1] - costs[0]) * (self.spread > 0)) / np.log(4) / _ROWS_SEEN)


def lossy_errors(step: float, sensor: Sensor) -> Array:
    """The variance that this step adds to each band."""
    return np.asarray(WATER_LEVEL * step**2 * sensor.importance)
