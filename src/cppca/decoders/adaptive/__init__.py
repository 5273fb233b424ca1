"""The adaptive decoder: what one Gaussian for all pixels, each on its own, leaves unused."""

from cppca.decoders import Refiner
from cppca.decoders.adaptive.runs import HALO, refine

REFINER = Refiner(refine, halo=HALO, run_pixels=20_000)
