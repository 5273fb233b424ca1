"""A Gaussian for each material, since what a prediction misses differs between them."""

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.posterior import Component, Tile

_MOST_CLASSES = 8
_FEWEST_PIXELS = 300
_ITERATIONS = 3
_LEADING_SCORES = 6


def estimate(prediction: Tensor, whole: Component) -> Tensor:
    """The posterior mean, with `whole` split into classes."""
    tile, xp = whole.tile, whole.tile.xp
    residuals = tile.residuals(prediction)
    scores = _leading_scores(prediction + whole.estimate(whole.innovations(residuals)), tile)
    n_classes = min(_MOST_CLASSES, 1 + tile.groups.n_pixels // _FEWEST_PIXELS)
    labels = _cluster(scores, tile.groups.used, n_classes)
    memberships = [tile.device.put(labels[..., None] == label) for label in np.unique(labels)]
    classes = [whole] * len(memberships)
    for _ in range(_ITERATIONS):
        evidence = []
        for index, membership in enumerate(memberships):
            weights, old = membership * tile.groups.weights, classes[index]
            classes[index] = new = old.refitted(old.innovations(residuals), weights, whole)
            likelihood = new.log_likelihood(new.scales(new.innovations(residuals)))
            evidence.append(likelihood + xp.log(xp.sum(weights) + 1))
        stacked = xp.stack(evidence)
        # The floor keeps later products clear of subnormal numbers, which are slow.
        odds = xp.exp(xp.clip(stacked - xp.max(stacked, axis=0), min=-30.0))
        memberships = list(xp.unstack(odds / xp.sum(odds, axis=0)))
    parts = (
        membership * component.estimate(component.innovations(residuals))
        for membership, component in zip(memberships, classes, strict=True)
    )
    return sum(parts, prediction)


def _leading_scores(spectra: Tensor, tile: Tile) -> Array:
    """Principal scores, half whitened so that brightness does not decide everything."""
    variances, axes = np.linalg.eigh(tile.root.T @ tile.root)
    readout = (axes * np.abs(variances / variances[-1]) ** 0.25)[:, -_LEADING_SCORES:]
    return tile.device.fetch(spectra @ tile.device.put(readout))


def _cluster(scores: Array, used: Array, n_classes: int) -> Array:
    """Labels by k-means, from equal slices along the first principal axis."""
    points = scores[used]
    slices = np.array_split(points[np.argsort(points[:, -1], kind="stable")], n_classes)
    centres = np.array([members.mean(axis=0) for members in slices])
    for _ in range(10):
        labels: Array = (scores @ centres.T - np.vecdot(centres, centres) / 2).argmax(axis=2)
        members = labels[used] == np.unique(labels)[:, None]
        centres = members @ points / members.sum(axis=1, keepdims=True)
    return labels
