"""What is learned of a whole cube before it is coded: its tables, its junk, and how to code it."""

from dataclasses import replace
from functools import partial

from cppca.cube.cube import Cube
from cppca.encoding.detector import TablePlan, corrected, learn_from_cube, lossy_errors
from cppca.encoding.exact.design import design_predictor
from cppca.encoding.exact.noise import junk_bands
from cppca.encoding.exact.tile import ExactEncoder
from cppca.encoding.lossy.plan import ScenePlan
from cppca.encoding.sample import PixelSample, sample_patches
from cppca.encoding.sensors import SensorOptions
from cppca.encoding.targets import LossyTarget
from cppca.modes import Bounds
from cppca.recovery.model import Map
from cppca.screening.detector import DetectorTables
from cppca.sensing.layout import Layout
from cppca.stream.v2.setup import ExactSetup
from cppca.stream.v2.tables import StoredTables


def prepare_exact(
    cube: Cube,
    bounds: Bounds,
    given: DetectorTables | None,
    companions: str,
    tile_pixels: int,
    map: Map,
) -> ExactEncoder:
    layout, sample, stored = Layout.of(cube), partial(sample_patches, cube, map=map), None
    if tables := given or learn_from_cube(cube, map):
        plan = TablePlan.of(tables, sample, layout.n_bands)
        stored = plan.choose(plan.exact_errors(bounds), len(cube), given=bool(given))
    whole = stored.whole if stored else None
    predictor = design_predictor(
        sample, layout.n_bands, bounds, layout.n_pixels, tile_pixels, whole, refuse=True
    )
    return ExactEncoder(ExactSetup(layout, companions, predictor, tables=stored), cube.validity)


def prepare_lossy(
    cube: Cube, target: LossyTarget, options: SensorOptions, given: DetectorTables | None, map: Map
) -> tuple[ScenePlan, StoredTables | None, float]:
    """The plan, any tables, and the least gap between a band's values."""
    layout, validity, n_bands = Layout.of(cube), cube.validity, cube.shape[2]
    sample = PixelSample.of_cube(cube, map)
    if (junk := junk_bands(sample.spectra, sample.columns)).size:
        validity = replace(validity, junk_bands=tuple(junk.tolist()))
        sampler = partial(sample_patches, cube, bad_bands=validity.bad_bands, map=map)
        sample = PixelSample.of(sampler, n_bands, map)

    def plan_for(pixels: PixelSample) -> ScenePlan:
        return ScenePlan.of_sample(pixels, layout, options.build(n_bands, pixels), validity)

    if tables := given or (None if options.compressive(n_bands) else learn_from_cube(cube, map)):
        plan = plan_for(light := corrected(sample, tables))
        errors = lossy_errors(plan.rate_control(target).step, plan.sensor)
        budget = target.bits_per_sample * layout.n_samples / 8
        if stored := TablePlan.of_light(tables, light).choose(
            errors, len(cube), budget, bool(given)
        ):
            return replace(plan, ceiling=float(sample.spectra.max(initial=0))), stored, sample.grain
    return plan_for(sample), None, sample.grain
