"""The adaptive decoder: what one Gaussian for all pixels, each on its own, leaves unused."""

from cppca.recovery import Refiner
from cppca.recovery.adaptive.runs import HALO, refine

REFINER = Refiner(refine, halo=HALO, run_pixels=20_000)
