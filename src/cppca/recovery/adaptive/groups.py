"""A tile's sensed pixels in groups that share a matrix, so that each step is one batched product.

Per-pixel tensors are (groups, width, values). Spare slots repeat a real pixel and weigh nothing.
"""

from typing import TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.sensing.partitions import UNSENSED

Offset: TypeAlias = tuple[int, int]

SIDES = ((0, 1), (1, 0), (0, -1), (-1, 0))
AROUND = (*SIDES, (1, 1), (1, -1), (-1, -1), (-1, 1))


class Groups:
    def __init__(self, assignment: Array, device: Device) -> None:
        self.assignment, self.device = assignment, device
        flat = assignment.ravel()
        order = np.argsort(flat, kind="stable")[np.count_nonzero(flat == UNSENSED) :]
        _, starts, counts = np.unique(flat[order], return_index=True, return_counts=True)
        # A crowded partition takes several groups, or the others would be mostly spare slots.
        width = min(counts.max(), 2 * len(order) // len(counts))
        firsts = np.flatnonzero((np.arange(len(order)) - np.repeat(starts, counts)) % width == 0)
        ends = np.append(firsts[1:], len(order))[:, None]
        ranks = firsts[:, None] + np.arange(width)
        self.n_pixels = len(order)
        #: (groups, width): each slot's pixel, and whether the slot is in use.
        self.pixels: Array = order[np.minimum(ranks, ends - 1)]
        self.used: Array = ranks < ends
        #: (groups,)
        self.partitions: Array = flat[self.pixels[:, 0]]
        #: (rows, cols): each sensed pixel's slot.
        self.slots = np.zeros(assignment.shape, np.int64)
        self.slots.flat[self.pixels[self.used]] = np.flatnonzero(self.used)
        #: (groups, width, 1): `used`, on the device.
        self.weights = device.put(self.used[..., None])

    def take(self, tensor: Tensor, indices: Array) -> Tensor:
        """The vectors of some slots or pixels, in the shape of `indices`."""
        xp = self.device.xp
        vectors = xp.reshape(tensor, (-1, tensor.shape[-1]))
        taken = xp.take(vectors, self.device.put(indices.ravel(), np.int64), axis=0)
        return xp.reshape(taken, (*indices.shape, -1))

    def neighbours(self, offset: Offset) -> tuple[Array, Array]:
        """The slot and the partition of each slot's adjacent pixel; UNSENSED where it has none."""
        rows, columns = np.divmod(self.pixels, self.assignment.shape[1])
        at = rows + offset[0] + 1, columns + offset[1] + 1
        return np.pad(self.slots, 1)[at], np.pad(self.assignment, 1, constant_values=UNSENSED)[at]
