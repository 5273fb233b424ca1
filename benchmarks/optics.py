"""What the faults of a micromirror camera cost."""

import numpy as np
from common import scene, snr, table

import cppca

SCENES = ("jasper_ridge", "hydice_urban", "samson", "cuprite")


def column(name):
    cube, random = scene(name), np.random.default_rng(0)
    n_bands = cube.shape[2] // 3
    cube = cube[..., : 3 * n_bands].reshape(*cube.shape[:2], n_bands, 3).mean(axis=3)
    masks = random.integers(0, 2, (50, n_bands, 12)).astype(float)
    rows, columns = np.indices(cube.shape[:2])
    spread = (columns + 7 * rows) % 50

    def quality(true=masks, fault=lambda values: values, assignment=spread):
        values = fault(np.einsum("rcb,rcbk->rck", cube, true[assignment]))
        return snr(cube, cppca.reconstruct(cppca.Measurements(values, masks, assignment)))

    def lose(values):
        return np.where(random.random(values.shape) < 0.05, np.nan, values)

    return {
        "None": quality(),
        "5% of the values missing": quality(fault=lose),
        "2% of the values clipped": quality(fault=lambda y: np.minimum(y, np.quantile(y, 0.98))),
        "Closed mirrors leak 2%": quality(masks + 0.02 * (1 - masks)),
        "Each entry off by 1%": quality(masks * random.normal(1, 0.01, masks.shape)),
        "Each mask's gain off by 0.5%": quality(masks * random.normal(1, 0.005, (50, 1, 12))),
        "Each matrix covers one band of rows": quality(assignment=rows * 50 // len(rows)),
        "One matrix for the frame": quality(assignment=0 * spread),
    }


def tables():
    columns = [column(name) for name in SCENES]
    rows = [[fault, *(f"{each[fault]:.1f}" for each in columns)] for fault in columns[0]]
    return {"optics": table(["Fault", *SCENES], rows)}
