"""What a right prior gains and a wrong one loses, at subrate 0.2."""

from functools import cache

import numpy as np
from common import SCORE_SCENES, scene, snr, table

import cppca


def quality(cube, prior):
    return snr(cube, cppca.reconstruct(cppca.project(cube, subrate=0.2, prior=prior)))


def learn(cube):
    return cppca.learn_prior(cppca.project(cube[: len(cube) // 2], subrate=0.4))


@cache
def cut(name, n_bands):
    """A scene's bottom half, its blind SNR, and the prior of its top half."""
    cube = scene(name)[..., :n_bands]
    bottom = cube[len(cube) // 2 :]
    return bottom, quality(bottom, None), learn(cube)


def tables():
    bands = {name: scene(name).shape[2] for name in SCORE_SCENES}
    rows = []
    for name in SCORE_SCENES:
        bottom, blind, prior = cut(name, bands[name])
        right, gains, misses = quality(bottom, prior) - blind, [], []
        for other in (other for other in SCORE_SCENES if other != name):
            common = min(bands[name], bands[other])
            bottom, blind, _ = cut(name, common)
            m = cppca.project(bottom, subrate=0.2, prior=cut(other, common)[2])
            truth = snr(bottom, cppca.reconstruct(m))
            gains.append(truth - blind)
            misses.append(abs(cppca.estimate_snr(m) - truth))
        rows.append([right, np.mean(gains), min(gains), max(misses)])
    right, mean, worst, miss = np.transpose(rows)
    rows.append([right.mean(), mean.mean(), worst.min(), miss.max()])
    lines = [
        [name, *(f"{gain:+.2f}" for gain in row[:3]), f"{row[3]:.2f}"]
        for name, row in zip([*SCORE_SCENES, "All"], rows, strict=True)
    ]
    header = [
        "Scene",
        "Its own prior",
        "Others' priors, mean",
        "Worst of them",
        "Largest miss of `estimate_snr`",
    ]
    return {"priors": table(header, lines)}
