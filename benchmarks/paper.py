"""The paper's experiment on the nearest available scenes, beside its printed results."""

from common import DOCS, scene, table

import cppca
from cppca.evaluation import plots
from cppca.evaluation.experiment import sweep_rows

# Tables 1 to 5 of Li and Fowler: α, then L and SNR for the best L, the fitted α and α = 1.
PRINTED = {
    "cuprite": (
        0.8545,
        "4 8 15 22",
        "14.40 15.57 17.26 18.41",
        "7 11 14 18",
        "13.78 15.51 17.21 18.41",
        "8 12 17 21",
        "13.61 15.45 17.22 18.41",
    ),
    "moffett": (
        0.9219,
        "5 10 13 21",
        "16.67 23.17 25.07 26.92",
        "8 11 15 19",
        "16.54 23.13 25.04 26.87",
        "8 12 17 21",
        "16.54 23.13 24.95 26.92",
    ),
    "jasper_ridge": (
        1.0961,
        "7 9 19 28",
        "16.55 20.02 21.47 23.54",
        "11 14 18 23",
        "16.41 19.81 21.42 23.45",
        "8 12 17 21",
        "16.51 19.87 21.42 23.42",
    ),
    "muufl_gulfport": (
        0.9191,
        "2 3 6 12",
        "7.11 9.60 11.06 11.77",
        "3 5 6 8",
        "6.89 9.52 11.06 11.58",
        "3 5 7 8",
        "6.89 9.52 10.98 11.58",
    ),
}


def tables():
    results = cppca.sweep({name: scene(name) for name in PRINTED})
    (DOCS / "images" / "sweep.png").write_bytes(plots.png(plots.sweep_curves(results)))
    made = {}
    for result in results:
        header, *rows = sweep_rows(result)
        for row, printed in zip(rows, PRINTED[result.name][1:], strict=False):
            row[1:] = [
                f"{ours} ({theirs})" for ours, theirs in zip(row[1:], printed.split(), strict=True)
            ]
        made[f"paper {result.name}"] = table(header, rows)
    alphas = [[r.name, r.n_bands, f"{r.alpha:.2f} ({PRINTED[r.name][0]:.2f})"] for r in results]
    return made | {"paper alpha": table(["Scene", "Bands", "α"], alphas)}
