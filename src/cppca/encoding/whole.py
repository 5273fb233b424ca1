"""Code a whole cube or its measurements: sample, design a setup, code the strips, and report."""

import operator
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import IO, Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.decoding.decode import DecodedCube
from cppca.encoding import detector
from cppca.encoding.exact.design import design_predictor
from cppca.encoding.exact.tile import ExactEncoder
from cppca.encoding.lossy.plan import ScenePlan, sample_good_bands
from cppca.encoding.lossy.waves import WaveCoder
from cppca.encoding.recipe import Recipe
from cppca.encoding.sample import PixelSample, sample_patches
from cppca.encoding.scoring import Comparer
from cppca.encoding.sensors import SensorOptions
from cppca.encoding.spool import Spool
from cppca.encoding.targets import LossyTarget, choose_target
from cppca.errors import InputError
from cppca.formats.arrays import DaskCube
from cppca.formats.spectra import per_band
from cppca.inputs.open import open_input
from cppca.modes import Bounds, Coding, LevelBound
from cppca.parallel import start_workers
from cppca.quality import EXACT, BandSums, RecordedQuality, decibels, sum_good, summarise
from cppca.recovery.readings import idealised
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.stream.v2.setup import ExactSetup, LossySetup

# A compressive stream is decoded at most this often, to bring its error to the target.
_MOST_DECODES = 8
# With a step of under this many gaps between a band's values, losing nothing may cost less.
_NEARLY_LOSSLESS = 3


@dataclass(frozen=True)
class Encoded:
    """What `encode_file` wrote. Sizes count every byte of the file, and ratios are in dB.

    Attributes:
        n_bytes, bits_per_sample, ratio: The file's size; `ratio` is the stored values' over it.
        n_measurements, n_bands: The numbers kept of each pixel, and the bands that it has.
        mode: "lossless", "bounded", "transform" (along the cube's own axes) or "compressive".
        guarantee: What the decoded samples can be trusted to be, in a sentence.
        expected_snr: What `compare` gives for the `wiener` decoder, measured over the whole cube;
            infinite if `exact`. For `Measurements` there is no original, so it is an estimate.
        ordinary_snr: The same without fill, outliers, junk and flagged bands. An `snr` target is
            for this.
        max_error, worst_band, worst_band_snr: The largest error of a sample, and the band with the
            lowest SNR. None where unknown.
        exact: Whether every sample comes back equal.
        left_out: What the input's file holds that a stream cannot carry.
        junk_bands: In a lossy stream, the bands that were found to be loud noise, and coded as
            flagged ones.
        tables: Whether the stream holds detector tables, given or learned.

    Examples:
        >>> import cppca
        >>> result = cppca.encode_file(cppca.synthetic_scene(24, 24, 20), "x.cppca", max_error=3)
        >>> result.mode, result.exact, result.max_error
        ('bounded', False, 3.0)
    """

    n_bytes: int
    bits_per_sample: float
    ratio: float
    n_measurements: int
    n_bands: int
    mode: str
    guarantee: str
    expected_snr: float
    ordinary_snr: float
    max_error: float | None
    worst_band: int | None
    worst_band_snr: float | None
    exact: bool
    left_out: tuple[str, ...]
    junk_bands: tuple[int, ...] = ()
    tables: bool = False


class WholeCoder:
    """Checks its options at once. `asked` has the targets and the tables, by their names."""

    def __init__(self, cube: Any, options: SensorOptions, asked: dict[str, Any]) -> None:
        self.source = source = open_input(cube).as_uncoded()
        self._options, self._recipe = options, Recipe(source, vars(options) | asked)
        max_error, n_bands = asked["max_error"], source.shape[-1]
        self._detector = asked["dark"], asked["gain"]
        if isinstance(source, Cube):
            max_error = per_band(max_error, "max_error", n_bands, source.metadata.nanometres())
        elif named := [name for name in ("max_error", "dark", "gain") if asked[name] is not None]:
            raise InputError(
                f"{named[0]} is about the samples of a cube, and measurements do not hold those; "
                "give snr or bits_per_sample, or no target."
            )
        projected = isinstance(source, Measurements) or options.compressive(n_bands)
        lossy = {"bits_per_sample": asked["bits_per_sample"], "snr": asked["snr"]}
        self._target = choose_target(
            n_bands, projected, max_error=max_error, **lossy, subrate=options.subrate
        )

    def run(
        self, stream: IO[bytes], scratch: IO[bytes], jobs: Any, scheduler: Any, progress: Any
    ) -> Encoded:
        source, target = self.source, self._target
        if scheduler is None and isinstance(source, DaskCube):
            with suppress(KeyError, ValueError):  # Whoever made a client has imported its module.
                scheduler = sys.modules["distributed"].default_client()
        with start_workers(jobs, scheduler, progress) as self._workers:
            self._stream, self._map = stream, self._workers.map
            self._spool = partial(
                Spool, recipe=self._recipe, workers=self._workers, scratch=scratch
            )
            if isinstance(source, Measurements):
                assert isinstance(target, LossyTarget)
                return self._code_measurements(source, target)
            options = self._options.for_stream(source.shape[2], source.metadata.nanometres())
            if not isinstance(target, LossyTarget):
                return self._finish(self._code_exactly(source, target))
            return self._code_lossily(source, target, options)

    def _code_measurements(self, measurements: Measurements, target: LossyTarget) -> Encoded:
        self._options.check_taken(measurements)
        measurements = idealised(measurements, even_noise=True, map=self._map)
        spool = self._spool(measurements, fitted=True)
        coder = WaveCoder(ScenePlan.of_measurements(measurements, self._workers), target, spool)
        coder.finish()
        coder.check()
        spool.write(self._stream)
        totals = coder.totals()
        return self._report(spool, None, decibels(totals.signal, totals.error + totals.floor))

    def _code_exactly(self, cube: Cube, bounds: Bounds) -> Spool:
        """Design a predictor from a sample, and code every strip once."""
        spool, stored = self._spool(cube, fitted=False), None
        layout, sample = spool.layout, partial(sample_patches, cube, map=self._map)
        given = detector.given_tables(*self._detector, cube.shape[1:], exact=True)
        if tables := given or detector.learn_from_cube(cube, self._map):
            plan = detector.TablePlan.of(tables, sample, layout.n_bands)
            stored = plan.choose(plan.exact_errors(bounds), len(cube), given=bool(given))
        tile_pixels, tables = len(spool.spans[0]) * cube.shape[1], stored.whole if stored else None
        predictor = design_predictor(
            sample, layout.n_bands, bounds, layout.n_pixels, tile_pixels, tables, whole_cube=True
        )
        setup = ExactSetup(layout, spool.companions, predictor, tables=stored)
        spool.encoder = ExactEncoder(setup, cube.validity)
        spool.code(spool.runs)
        if cube.dtype.kind == "f" and spool.signal and not isinstance(bounds, LevelBound):
            _check_units(spool.signal.ordinary, bounds)
        return spool

    def _code_lossily(self, cube: Cube, target: LossyTarget, options: SensorOptions) -> Encoded:
        plan, grain = self._plan(cube, target, options)
        spool = self._spool(cube, fitted=not plan.sensor.invertible)
        coder = WaveCoder(plan, target, spool)
        coder.finish()
        if not plan.sensor.invertible:
            return self._confirm(cube, coder, spool)
        totals, gap = coder.totals(), max(grain, plan.steps.finest)
        if coder.control.step < _NEARLY_LOSSLESS * gap or target.trial(totals).over:
            exact = self._code_exactly(cube, np.zeros(cube.shape[2]))
            if target.prefers_lossless(exact.size + exact.overhead(exact.size), totals):
                return self._finish(exact)
        coder.check()
        return self._finish(spool)

    def _plan(
        self, cube: Cube, target: LossyTarget, options: SensorOptions
    ) -> tuple[ScenePlan, float]:
        """The plan, and the least gap between a band's values."""
        layout, n_bands = Layout.of(cube), cube.shape[2]
        patches = partial(sample_patches, cube, map=self._map)
        sample, validity = sample_good_bands(patches, cube.validity, n_bands, map=self._map)

        def plan_for(pixels: PixelSample) -> ScenePlan:
            return ScenePlan.of_sample(pixels, layout, options.build(n_bands, pixels), validity)

        tables = given = detector.given_tables(*self._detector, cube.shape[1:], exact=False)
        if not (given or options.compressive(n_bands)):
            tables = detector.learn_from_cube(cube, self._map)
        if tables:
            plan = plan_for(light := detector.corrected(sample, tables))
            errors = detector.lossy_errors(plan.rate_control(target).step, plan.sensor)
            budget = target.bits_per_sample * layout.n_samples / 8
            storing = detector.TablePlan.of_light(tables, light)
            stored = storing.choose(errors, len(cube), budget, bool(given))
            if stored:
                return replace(plan, ceiling=sample.ceiling, tables=stored), sample.grain
        return plan_for(sample), sample.grain

    def _confirm(self, cube: Cube, coder: WaveCoder, spool: Spool) -> Encoded:
        """With few measurements the error depends on the decoder's fit, so decode and compare."""
        assert spool.encoder.validity and spool.signal
        bad_bands = spool.encoder.validity.bad_bands
        for attempt in range(_MOST_DECODES):
            if attempt:
                coder.finish()
            spool.write(self._stream)
            DecodedCube(self._stream).write_to(comparer := Comparer(cube), self._workers.local())
            if coder.confirm(sum_good((errors := comparer.errors()).bands, bad_bands)):
                break
        coder.check()
        return self._report(spool, summarise(spool.signal, errors, bad_bands))

    def _finish(self, spool: Spool) -> Encoded:
        """Write strips whose errors were summed as they were coded."""
        spool.write(self._stream)
        quality = EXACT
        if spool.signal and (validity := spool.encoder.validity):
            errors = [cost.errors for _, cost in sorted(spool.costs.items()) if cost.errors]
            quality = summarise(spool.signal, reduce(operator.add, errors), validity.bad_bands)
        return self._report(spool, quality)

    def _report(self, spool: Spool, quality: RecordedQuality | None, guess: float = 0) -> Encoded:
        """Without a measured quality, the SNR is the `guess`."""
        setup, validity, layout = spool.encoder.setup, spool.encoder.validity, spool.layout
        n_bytes = spool.record(quality, self._stream)
        figures: tuple[float, float, Any, Any, Any] = quality or (guess, guess, None, None, None)
        return Encoded(
            n_bytes,
            8 * n_bytes / layout.n_samples,
            layout.n_samples * layout.dtype.itemsize / n_bytes,
            setup.sensor.n_measurements if isinstance(setup, LossySetup) else layout.n_bands,
            layout.n_bands,
            setup.mode.value,
            Coding(setup.mode, setup.bounds, quality).guarantee,
            *figures,
            quality == EXACT,
            self.source.left_out if isinstance(self.source, Cube) else (),
            validity.junk_bands if validity else (),
            setup.tables is not None,
        )


def _check_units(sums: BandSums, bounds: Array) -> None:
    """Refuse a bound that would erase a cube of floats, as one in counts does to reflectance."""
    if not (varying := (sums.lows < sums.highs) & (bounds > 0)).any():
        return
    low, high, bound = sums.lows[varying].min(), sums.highs[varying].max(), bounds[varying].min()
    if high - low < bound:
        raise InputError(
            f"max_error is {bound:g}, but the values only run from {low:g} to {high:g}, so nothing "
            "would be left of them; give it in their units, or as a percentage such as '1%'."
        )
