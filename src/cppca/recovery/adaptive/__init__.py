"""The adaptive decoder: what one Gaussian for all pixels, each on its own, leaves unused."""

from cppca.recovery import Refiner
from cppca.recovery.adaptive.device import find_device
from cppca.recovery.adaptive.plan import learn

REFINER = Refiner(learn, check_device=find_device, run_pixels=30_000)
