"""Code a whole cube to a target, most of its strips once, with about the same step throughout.

Strips are coded in waves, each spread over the cube. What the coded strips cost predicts the rest,
and so gives the next wave's step. A strip is coded again only if the total misses the target, or
if its step or its basis turns out to be too far from the others'.
"""

from statistics import fmean

import numpy as np

from cppca.arrays import Array, spread_order
from cppca.encoding.lossy.plan import ScenePlan
from cppca.encoding.lossy.rate import Trial
from cppca.encoding.spool import Spool
from cppca.encoding.targets import LossyTarget, Totals
from cppca.quality import sum_good

# The standard deviation of the steps' logs that is left alone. It costs about 0.01 dB.
_UNEVEN = 0.05
# A basis serves steps within this factor of the one that it was chosen for.
_BASIS_REACH = 1.3
# Too large a basis makes any step look too fine, so the next is for at most this much coarser.
_BASIS_LEAP = 4
# A finer basis is taken only so often, or a tight budget could swing between two for ever.
_MOST_REFINEMENTS = 2
# A wave stays as it is if the total that it predicts is within this factor of the target.
_NEAR = 1.35
# After this many waves, the search is over all the strips at once.
_MOST_WAVES = 24


class WaveCoder:
    """Drives the rate control for a cube that can be read again. A *run* is some of its strips."""

    def __init__(self, plan: ScenePlan, target: LossyTarget, spool: Spool) -> None:
        self._plan, self._target, self._spool = plan, target, spool
        self.control = plan.rate_control(target)
        self._order = spread_order(len(spool.runs))
        self._rows = np.array([sum(len(spool.spans[i]) for i in run) for run in spool.runs])
        #: Of each run: its cost, its step or else NaN, and whether it has the present basis.
        self._costs, self._steps = np.full((2, len(spool.runs)), np.nan)
        self._current = np.zeros(len(spool.runs), bool)
        #: The error that the step does not cause, once the stream has been decoded.
        self._floor: float | None = None
        self._n_refinements = 0
        self._choose_basis(self.control.step)

    def finish(self) -> None:
        """Code strips until their total meets the target, or can come no closer."""
        count, settled = len(self._order), False
        for _ in range(_MOST_WAVES):
            due = self._due()
            if not len(due) or (settled and self._current.all()):
                return
            # Waves grow as the prediction improves, shrink towards the end, and fill two threads.
            size = max(2, count // 8, min(int(self._current.sum()), len(due) // 2))
            wave = due[: size + size % 2]
            self._code(wave, due)
            settled = len(wave) == count
        self._code(self._order, self._order)

    def totals(self) -> Totals:
        """Of the whole stream, as far as the strips that are coded tell."""
        spool, plan, costs = self._spool, self._plan, self._spool.costs.values()
        size, n_pixels, error = (
            len(spool.spans) * fmean(values)
            for values in zip(*((c.size, c.n_sensed, c.error) for c in costs), strict=True)
        )
        signal, floor = n_pixels * plan.signal, n_pixels * plan.unmeasured
        rounding = n_pixels * plan.sensor.n_bands * plan.spacing**2 / 12
        if spool.signal and plan.validity:
            signal = sum_good(spool.signal.ordinary.scatter, plan.validity.bad_bands)
            signal *= len(spool.spans) / len(costs)
            floor += 0 if plan.sensor.invertible else rounding
        floor = floor if self._floor is None else self._floor
        n_samples, doubt = plan.layout.n_samples, n_pixels * plan.doubt
        return Totals(n_samples, size, spool.overhead(size), signal, error, floor, rounding, doubt)

    def confirm(self, error: float) -> bool:
        """Take in the error that decoding the stream gave, and say whether to leave it so."""
        self._floor = error - self.totals().error
        return self._target.trial(self.totals(), loose=True).fits or not len(self._due())

    def check(self) -> None:
        """Refuse a target that could not be met."""
        totals = self.totals()
        if self._target.trial(totals).over and (refusal := self._target.refusal(totals)):
            raise refusal

    def _choose_basis(self, step: float) -> None:
        plan, spool, self._basis_step = self._plan, self._spool, step
        n_pixels, flagged_step = plan.layout.n_pixels, self._target.flagged_step
        spool.encoder = plan.encoder(step, n_pixels, flagged_step, spool.companions)
        self._current[:] = False

    def _due(self) -> Array:
        """The runs to code next, most urgent first. It moves the step, and perhaps the basis."""
        control, order = self.control, self._order
        if not self._spool.costs:
            return order
        control.step = common = control.predict(self._trial(order))
        if common > self._basis_step * _BASIS_REACH:
            self._choose_basis(min(common, self._basis_step * _BASIS_LEAP))
        elif common < self._basis_step / _BASIS_REACH and self._n_refinements < _MOST_REFINEMENTS:
            self._n_refinements += 1
            self._choose_basis(common)

        # Runs that were never coded, those with an old basis, and then the rest, oddest first.
        drifts = np.log(self._steps / common)
        urgency = np.where(self._current, np.abs(drifts), np.where(np.isnan(drifts), 2e3, 1e3))
        order = order[np.argsort(-urgency[order], kind="stable")]
        least = len(order) - int(self._current.sum())
        if not (least or common in control.steps or self._target.trial(self.totals()).fits):
            least = min(2, len(order))
        costs, drifts = self._predicted()[order], np.nan_to_num(drifts[order])
        shares = costs / costs.sum() if costs.any() else costs
        # For each count of runs coded again: the drift that they need to make up for the others'.
        terms = (shares * drifts**power for power in range(3))
        kept, leaning, squares = (np.append(np.cumsum(term[::-1])[::-1], 0) for term in terms)
        variances = squares + leaning**2 / np.maximum(1 - kept, 1e-9)
        variances[0] = squares[0]
        return order[: least + int(np.argmax(variances[least:] <= _UNEVEN**2))]

    def _code(self, wave: Array, due: Array) -> None:
        """Code some of the runs that are due. If they are all of them, meet the target."""
        control, spool, last = self.control, self._spool, len(wave) == len(due)
        if spool.costs:
            control.step = control.predict(self._trial(due))

        def attempt(step: float) -> Trial:
            spool.code([spool.runs[index] for index in wave], step)
            for index in wave:
                costs = (spool.costs[strip] for strip in spool.runs[index])
                self._costs[index] = sum(self._target.cost(c.size, c.error) for c in costs)
            self._steps[wave], self._current[wave] = step, True
            return self._trial(due) if last else self._trial(self._order).widened(_NEAR)

        control.find_step(attempt)

    def _trial(self, runs: Array) -> Trial:
        """What these runs should cost at the step, and what the others leave for them."""
        _, low, high = self._target.trial(self.totals())
        spent = float(np.delete(self._costs, runs).sum())
        return Trial(float(self._predicted()[runs].sum()), low - spent, high - spent)

    def _predicted(self) -> Array:
        """Each run's cost at the step: from its own at a step nearby, or from its neighbours'."""
        drifts = np.log(self.control.step / self._steps)
        known = np.flatnonzero(np.abs(drifts) <= np.nanmin(np.abs(drifts)) + 1)
        costs = self._costs[known] * np.exp(drifts[known] * self.control.slope)
        each_row = np.interp(np.arange(len(drifts)), known, costs / self._rows[known])
        return np.asarray(each_row * self._rows)
