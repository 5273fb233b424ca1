"""Decode some coded strips for real, to check the SNR that a plan predicts for them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from cppca.arrays import Array
from cppca.cube.lazy import Cube
from cppca.encoding.sample import Screen
from cppca.encoding.search import Controller
from cppca.encoding.targets import Goal, QualityGoal
from cppca.parallel import Workers
from cppca.recovery import wiener
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Readout
from cppca.recovery.statistics import Statistics
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.screening import invalid
from cppca.sensing.strips import Strip
from cppca.stream.v1.payloads import unpack_strip
from cppca.stream.v1.setup import Setup

_MOST_ATTEMPTS = 8
_TRIAL_STRIPS = 4


def confirm_quality(
    controller: Controller,
    goal: QualityGoal,
    restart: Callable[[Goal], Controller],
    cube: Cube,
    workers: Workers,
) -> tuple[Controller, float]:
    """A stream that really has the goal's SNR, and that SNR.

    Predictions take errors for noise, which fails for tiny cubes, heavy masks and integers that
    are nearly exact. The goal is then moved by what the prediction missed.
    """
    attempts, asked = [], goal.snr
    for attempt in range(_MOST_ATTEMPTS):
        plan, outcomes = controller.plan, controller.outcomes
        count = plan.n_strips if plan.small else min(_TRIAL_STRIPS, plan.n_strips)
        strips = [(2 * i + 1) * plan.n_strips // (2 * count) for i in range(count)]
        reached = trial_snr(cube, plan.setup, list(controller.payloads(strips)), workers)
        predicted = plan.expected_snr(outcomes)
        if count < plan.n_strips:
            there = plan.expected_snr([outcomes[index] for index in strips])
            reached = predicted + (reached - there if math.isfinite(reached + there) else 0)
        attempts.append((controller, reached))
        as_planned = not attempt and (reached == predicted or abs(reached - predicted) < 0.03)
        miss = reached - goal.snr
        if -0.2 < miss < 1.2 or (as_planned and miss > -0.5):
            return controller, reached
        # Later moves are shorter, since the SNR of a tiny cube jumps about.
        asked += min(max(0.4 - miss, -3), 20) * (1 if attempt < 2 or miss < -3 else 0.6)
        controller = restart(QualityGoal(asked))
        controller.run()
    return min(attempts, key=lambda tried: (tried[1] < goal.snr - 0.5, abs(tried[1] - goal.snr)))


def trial_snr(
    cube: Cube, setup: Setup, payloads: Sequence[tuple[range, bytes]], workers: Workers
) -> float:
    """Over the valid, sensed samples of the good bands, about the whole cube's mean."""
    sensor, rules = setup.sensor, Screen.of(cube.metadata)
    strips = list(workers.map(lambda coded: unpack_strip(coded[1], setup, coded[0]), payloads))
    model = Gaussian.standard(sensor.n_bands)
    if not sensor.invertible:
        statistics = reduce(operator.add, workers.map(Statistics.of, strips))
        model = wiener.fit(statistics, map=workers.map)
    linear = model.filter(setup.projection, Readout.unweighted(sensor.weights))
    mean = sensor.unweighted(setup.projection.offset)

    def sums(strip: Strip) -> Array:
        rows = cube.read_rows(strip.first_row, strip.first_row + len(strip.values))
        original = rows.reshape(-1, sensor.n_bands)
        decoded = linear.apply(strip, np.empty(original.shape, original.dtype))
        strip.aside.restore(decoded, rules.nodata)
        counted = ~invalid(original, rules.nodata)
        counted[strip.assignment.ravel() == UNSENSED] = counted[:, rules.bad_bands] = False
        values, misses = np.zeros((2, *original.shape))
        np.subtract(original, mean, out=values, where=counted)
        np.subtract(original, decoded, out=misses, where=counted, dtype=np.float64)
        squares = (np.einsum("ij,ij->j", terms, terms) for terms in (values, misses))
        return np.array([np.count_nonzero(counted, axis=0), values.sum(axis=0), *squares])

    counts, totals, signal, errors = np.sum(list(workers.map(sums, strips)), axis=0)
    if sum(len(rows) for rows, _ in payloads) == len(cube):
        signal = signal - totals**2 / np.maximum(counts, 1)
    if not errors.sum():
        return math.inf
    return 10 * math.log10(max(signal.sum() / errors.sum(), 1e-10))
