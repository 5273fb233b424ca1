"""Let each pixel's own measurements say which of its neighbours it resembles.

One filter for the whole tile blurs edges and mixed pixels. Here a pixel is its prediction plus
some share of the step from there to each neighbour, with a Gaussian prior on the shares.
"""

import numpy as np

from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.groups import AROUND, Offset
from cppca.recovery.adaptive.posterior import Component
from cppca.sensing.partitions import UNSENSED

# The prior variance of all the shares together.
_LEEWAY = 0.15


def lean(prediction: Tensor, component: Component) -> Tensor:
    """Move `prediction`, whose errors `component` describes, towards similar neighbours."""
    tile = component.tile
    device, xp, groups = tile.device, tile.xp, tile.groups
    innovations = component.innovations(tile.residuals(prediction))
    estimate = prediction + component.estimate(innovations)

    def step(offset: Offset) -> tuple[Tensor, Tensor]:
        slots, partitions = groups.neighbours(offset)
        present = device.put((partitions != UNSENSED)[..., None])
        return groups.take(estimate, slots) - prediction, present

    columns = (component.whiteners @ tile.rows).mT
    seen = xp.stack([(steps @ columns) * present for steps, present in map(step, AROUND)], axis=2)
    normal, cross = seen @ seen.mT, xp.vecdot(seen, innovations[:, :, None, :])
    distances = xp.linalg.diagonal(normal) - 2 * cross
    distances = xp.clip(distances + xp.vecdot(innovations, innovations)[..., None], min=0.0)
    likeness = 1 / (distances + 1) ** 2
    variances = _LEEWAY * likeness / xp.sum(likeness, axis=2, keepdims=True)
    # The second term keeps the system solvable when an outlier dwarfs the prior.
    ridge = xp.sqrt(component.scales(innovations)) / variances + 1e-4 * xp.linalg.diagonal(normal)
    normal += ridge[..., None] * device.put(np.eye(len(AROUND)))
    shares = xp.linalg.solve(normal, cross[..., None])
    moves = (
        steps * (present * shares[:, :, index, :])
        for index, (steps, present) in enumerate(map(step, AROUND))
    )
    return sum(moves, prediction)
