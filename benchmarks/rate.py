"""File size against other codecs at equal SNR."""

import io

import numpy as np
from common import DOCS, LARGE_SCENE, RATE_SCENES, mirrored, reference, scene, snr, table
from matplotlib.figure import Figure

import cppca
from cppca.stream.container.packets import SETUP, find_packets

BITS = (0.25, 0.5, 1)
PLOTTED_BITS = (0.06, 0.12, *BITS, 2)
PEERS = {
    "klt_av1": "KLT + AV1",
    "ccsds123": "CCSDS 123",
    "klt_jpeg2000": "KLT + JPEG 2000",
    "sperr": "SPERR",
    "sz3": "SZ3",
    "zfp": "zfp",
}


def line_by_line(cube, bits):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, bits_per_sample=bits)
    return encoder.push(cube) + encoder.finish()


def sized(**options):
    return lambda cube, bits: cppca.encode(cube, bits_per_sample=bits, **options)


MODES = {
    "A size": sized(),
    "A size, line by line": line_by_line,
    "Subrate 0.5": sized(subrate=0.5),
    "Subrate 0.3": sized(subrate=0.3),
    "Subrate 0.3, uniform matrices": sized(subrate=0.3, design="uniform"),
}
#: The colour of each mode that is plotted.
PLOTTED = {"A size": "black", "Subrate 0.3": "grey"}


def curve(name, peer):
    """(SNR, bits per sample) points."""
    known = reference("large" if name == LARGE_SCENE else "rate_distortion")
    rows = (r for r in known if (r["scene"], r["codec"]) == (name, peer))
    return np.array([(float(row["snr"]), float(row["bits_per_sample"])) for row in rows])


def advantage(name, peer, point):
    """The peer's size over ours. Past the end of its curve, the peer gets the benefit."""
    qualities, rates = curve(name, peer).T
    return np.exp(np.interp(point[0], qualities, np.log(rates))) / point[1]


def measure(name, mode, bits):
    cube = scene(name)
    data = MODES[mode](cube, bits)
    result = cppca.compare(cube, data)
    setups = [p for p in find_packets(io.BytesIO(data), verify=False) if p.kind == SETUP]
    share = sum(p.stop - p.start for p in setups) / len(data)
    return result.snr, 8 * len(data) / cube.size, result.max_error / result.rmse, share


def large_scene():
    rows = []
    for bits in BITS:
        point = measure(LARGE_SCENE, "A size", bits)
        rows.append([bits, f"{point[0]:.2f}", f"{advantage(LARGE_SCENE, 'klt_av1', point):.2f}×"])
    return table(["Bits per sample", "SNR, dB", "KLT + AV1's size over ours"], rows)


def one_more_row(heights=(256, 257), n_columns=256):
    rows = []
    for n_rows in heights:
        cubes = (mirrored(scene(name), n_rows, n_columns) for name in RATE_SCENES)
        qualities = (snr(cube, cppca.encode(cube, bits_per_sample=0.5)) for cube in cubes)
        rows.append([f"{n_rows} × {n_columns}", *(f"{quality:.2f}" for quality in qualities)])
    return table(["Pixels", *RATE_SCENES], rows)


def plot(points):
    figure = Figure((12, 6.5), layout="constrained")
    panels = figure.subplots(2, 3).ravel()
    for panel, name in zip(panels, RATE_SCENES, strict=False):
        for peer, label in PEERS.items():
            panel.plot(*curve(name, peer).T[::-1], "--", lw=1.2, label=label)
        for mode, colour in PLOTTED.items():
            qualities, rates, *_ = np.transpose([points[name, mode, b] for b in PLOTTED_BITS])
            panel.plot(rates, qualities, "o-", ms=3, color=colour, label=f"cppca: {mode.lower()}")
        panel.set(
            xscale="log", xlim=(0.05, 4), title=name, xlabel="Bits per sample", ylabel="SNR (dB)"
        )
        panel.set_xticks([0.1, 0.25, 0.5, 1, 2, 4], ["0.1", "0.25", "0.5", "1", "2", "4"])
        panel.grid(alpha=0.25)
    panels[-1].axis("off")
    panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.savefig(DOCS / "images" / "rate.png", dpi=90, metadata={"Software": None})


def tables():
    points = {
        (name, mode, bits): measure(name, mode, bits)
        for name in RATE_SCENES
        for mode in MODES
        for bits in (PLOTTED_BITS if mode in PLOTTED else BITS)
    }
    plot(points)

    def factor(mode, peer, names=RATE_SCENES, rates=BITS):
        ratios = [advantage(name, peer, points[name, mode, b]) for name in names for b in rates]
        return f"{np.exp(np.log(ratios).mean()):.2f}×"

    modes = [[mode, *(factor(mode, peer) for peer in PEERS)] for mode in MODES]
    by_rate = [
        [label, *(factor("A size", peer, rates=[bits]) for bits in BITS)]
        for peer, label in PEERS.items()
    ]
    scenes = [
        [
            name,
            *(f"{points[name, 'A size', bits][0]:.1f} dB" for bits in BITS),
            factor("A size", "klt_av1", [name]),
            factor("A size", "ccsds123", [name]),
            f"{points[name, 'A size', 0.5][2]:.0f}",
            f"{points[name, 'A size', 0.5][3]:.0%}",
        ]
        for name in RATE_SCENES
    ]
    rates = [f"{bits} bit" for bits in BITS]
    shown = ["KLT + AV1", "CCSDS 123", "Largest error / RMSE", "Setups' share"]
    return {
        "sizes": table(["Mode", *PEERS.values()], modes),
        "sizes by rate": table(["Codec", *rates], by_rate),
        "sizes by scene": table(["Scene", *rates, *shown], scenes),
        "large scene": large_scene(),
        "one more row": one_more_row(),
    }
