"""Every decoder on the same measurements, and how well the error is estimated."""

import numpy as np
from common import AWKWARD_SCENES, SCORE_SCENES, reference, scene, snr, table

import cppca

SUBRATES = (0.1, 0.2, 0.3, 0.4, 0.5)
COLUMNS = {
    "classic_snr": "Paper's set-up*",
    "classic": "`classic`",
    "validate": "`classic`, validated L",
    "speca_snr": "SpeCA*",
    "wiener": "`wiener`",
    "oracle_linear_snr": "Oracle linear*",
    "adaptive": "`adaptive`",
    "pca_snr": "True PCA*",
    "smooth wiener": "`wiener`, smooth design",
    "smooth adaptive": "`adaptive`, smooth design",
}


def measure(row):
    cube = scene(row["scene"])
    m = cppca.project(cube, subrate=float(row["subrate"]))
    scores = {key: float(value) for key, value in row.items() if key != "scene"}
    for method in ("classic", "wiener", "adaptive"):
        scores[method] = snr(cube, cppca.reconstruct(m, method=method))
    scores["validate"] = snr(cube, cppca.reconstruct(m, method="classic", n_components="validate"))
    smooth = cppca.project(cube, subrate=float(row["subrate"]), design="smooth")
    for method in ("wiener", "adaptive"):
        scores[f"smooth {method}"] = snr(cube, cppca.reconstruct(smooth, method=method))
    estimate = cppca.estimate_snr_interval(m)
    inside = estimate.low <= scores["wiener"] <= estimate.high
    return scores | {
        "scene": row["scene"],
        "miss": estimate.snr - scores["wiener"],
        "inside": inside,
    }


def means(results):
    return [f"{np.mean([result[key] for result in results]):.2f}" for key in COLUMNS]


def robustness(name):
    """What `adaptive` gains over `wiener`, and what quantising at a subrate loses."""
    cube = scene(name)
    sources = [
        cppca.project(cube),
        cppca.encode(cube, subrate=0.2, design="uniform"),
        cppca.encode(cube, subrate=0.2, design="uniform", bits_per_sample=0.25),
    ]
    decoders = cppca.reconstruct, cppca.decode, cppca.decode
    wiener, adaptive = (
        np.array(
            [
                snr(cube, decode(s, method=method))
                for decode, s in zip(decoders, sources, strict=True)
            ]
        )
        for method in ("wiener", "adaptive")
    )
    estimate = cppca.estimate_snr_interval(sources[0])
    return [
        name,
        f"{wiener[0]:.2f}",
        "{:.1f} ({:.1f} to {:.1f})".format(*estimate),
        f"{wiener[1] - wiener[0]:+.2f}",
        *(f"{gain:+.2f}" for gain in adaptive - wiener),
    ]


def cameras():
    """Both decoders behind the masks of snapshot cameras, on the middle of a laboratory scene."""
    cube = scene("cave_chart_toy")[64:192, 64:192].astype(float)
    n_rows, n_columns, n_bands = cube.shape
    code = np.random.default_rng(0).integers(0, 2, (n_rows, n_columns + n_bands - 1, 6))
    masks = np.lib.stride_tricks.sliding_window_view(code, n_bands, axis=1).mT
    setups = {f"Coded aperture, {n} shot{'s' * (n > 1)}": masks[..., :n] for n in (1, 2, 3, 6)}
    centres = np.linspace(0, n_bands - 1, 16).reshape(4, 4, 1, 1)
    filters = np.exp(-((np.arange(n_bands)[:, None] - centres) ** 2) / 2)
    setups["Mosaic of 4 × 4 filters"] = np.tile(filters, (n_rows // 4, n_columns // 4, 1, 1))
    rows = []
    for name, matrices in setups.items():
        m = cppca.Measurements(np.einsum("rcb,rcbk->rck", cube, matrices), matrices)
        results = (cppca.reconstruct(m, method=method) for method in ("wiener", "adaptive"))
        rows.append([name, *(f"{snr(cube, result):.1f}" for result in results)])
    return table(["Camera", "`wiener`", "`adaptive`"], rows)


def tables():
    results = [measure(row) for row in reference("quality")]
    by_subrate = [[r, *means([x for x in results if x["subrate"] == r])] for r in SUBRATES]
    by_scene = [[n, *means([x for x in results if x["scene"] == n])] for n in SCORE_SCENES]
    misses = np.abs([result["miss"] for result in results])

    def gaps(first, second, lowest=0.0):
        values = [x[first] - x[second] for x in results if x["subrate"] >= lowest]
        return f"{np.mean(values):+.2f}", f"{min(values):+.2f}"

    margins = [
        [
            "`classic` over the paper's set-up, subrates 0.2 to 0.5",
            *gaps("classic", "classic_snr", 0.2),
        ],
        ["Validated L over the heuristic", *gaps("validate", "classic")],
        ["`wiener` over `classic`", *gaps("wiener", "classic")],
        ["`wiener` over the oracle linear filter", *gaps("wiener", "oracle_linear_snr")],
        ["`adaptive` over `wiener`", *gaps("adaptive", "wiener")],
        ["`adaptive` over SpeCA", *gaps("adaptive", "speca_snr")],
        ["`adaptive` over `wiener`, smooth design", *gaps("smooth adaptive", "smooth wiener")],
        ["`adaptive` with the smooth design over SpeCA", *gaps("smooth adaptive", "speca_snr")],
    ]
    held = f"{sum(result['inside'] for result in results)} of {len(results)}"
    header = [
        "Scene",
        "`wiener`",
        "Its estimate",
        "As a stream",
        "`adaptive` gains",
        "on that stream",
        "at 0.25 bit",
    ]
    return {
        "decoders": table(["Subrate", *COLUMNS.values()], [*by_subrate, ["All", *means(results)]]),
        "decoders by scene": table(["Scene", *COLUMNS.values()], by_scene),
        "margins": table(["Difference, dB", "Mean", "Worst case"], margins),
        "cameras": cameras(),
        "estimate": table(
            ["Median miss", "Largest miss", "Truth inside the interval"],
            [[f"{np.median(misses):.2f} dB", f"{misses.max():.2f} dB", held]],
        ),
        "all scenes": table(header, [robustness(name) for name in SCORE_SCENES + AWKWARD_SCENES]),
    }
