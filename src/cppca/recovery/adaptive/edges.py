"""Let each pixel's own measurements say which of its neighbours it resembles.

One filter for the whole tile blurs edges and mixed pixels. Here a pixel is its prediction plus
some share of the step from there to each neighbour, with a Gaussian prior on the shares.
"""

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.groups import AROUND, Tile
from cppca.recovery.adaptive.posterior import Posterior
from cppca.sensing.partitions import UNSENSED

# The prior variance of all the shares together.
_LEEWAY = 0.15


class Leaning:
    def __init__(self, whole: Posterior, basis: Array) -> None:
        """For predictions along `basis`, whose errors `whole` describes."""
        instrument, self._whitening = whole.instrument, whole.whitening
        self._gains = whole.gains(basis)
        self._mean = instrument.device.put(whole.component.mean @ basis)
        self._rows = whole.whitening.matrices @ instrument.times(instrument.rows, basis)

    def apply(self, tile: Tile, prediction: Tensor, innovations: Tensor) -> Tensor:
        """The prediction, moved towards similar neighbours."""
        device, xp = tile.device, tile.device.xp
        estimate = innovations @ tile.own(self._gains)
        estimate += prediction
        estimate += self._mean
        slots, partitions = tile.neighbours(AROUND)
        moves = []
        for batch in tile.batches():
            own = innovations[batch.span, ...]
            steps = device.take(estimate, slots[batch.pixels])
            steps -= prediction[batch.span, :, None, :]
            n_groups, width, n_steps, n_planes = steps.shape
            seen = xp.reshape(steps, (n_groups, -1, n_planes)) @ batch.own(self._rows).mT
            seen = xp.reshape(seen, (n_groups * width, n_steps, -1))
            both = xp.concat([seen, xp.reshape(own, (n_groups * width, 1, -1))], axis=1)
            # From here on the pixels run along the last axis, which keeps the loops long.
            system = device.packed(xp.permute_dims(seen @ both.mT, (1, 2, 0)))
            shares = _shares(
                system,
                xp.reshape(device.squares(own), (-1,)),
                xp.reshape(self._whitening.scales(batch, own), (-1,)),
                device.put(partitions[batch.pixels.ravel()].T != UNSENSED),
                device,
            )
            shares = xp.reshape(device.packed(shares.mT), (n_groups, width, 1, n_steps))
            moves.append((shares @ steps)[:, :, 0, :])
        return prediction + xp.concat(moves)


def _shares(
    system: Tensor, energies: Tensor, scales: Tensor, present: Tensor, device: Device
) -> Tensor:
    """(steps, pixels), from the steps' products with each other and with the innovations."""
    xp, n_steps = device.xp, system.shape[0]
    lengths = xp.stack([system[index, index, :] for index in range(n_steps)])
    distances = device.at_least(lengths - 2 * system[:, n_steps, :] + energies, 0.0) + 1
    likeness = present / (distances * distances)
    variances = likeness * (_LEEWAY / device.at_least(xp.sum(likeness, axis=0), 1e-30))
    # The second term keeps the system solvable when an outlier dwarfs the prior.
    ridges = xp.sqrt(scales) / device.at_least(variances, 1e-12) + 1e-4 * lengths
    # Gaussian elimination, which a positive definite system lets go without pivoting.
    rows = []
    for index in range(n_steps):
        row = system[0, 1:, :] / (system[0, 0, :] + ridges[index, :])
        rows.append(row)
        if index + 1 < n_steps:
            system = system[1:, 1:, :] - system[1:, :1, :] * row
    shares = rows[-1]
    for row in reversed(rows[:-1]):
        share = row[-1:, :] - xp.sum(row[:-1, :] * shares, axis=0, keepdims=True)
        shares = xp.concat([share, shares])
    return shares
