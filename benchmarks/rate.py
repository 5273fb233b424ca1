"""File size against other codecs at equal SNR."""

import io

import numpy as np
from common import DOCS, RATE_SCENES, reference, scene, table
from matplotlib.figure import Figure

import cppca
from cppca.stream.packets import SETUP, find_packets

BITS = (0.25, 0.5, 1)
PLOTTED_BITS = (0.06, 0.12, *BITS, 2, 3)
PEERS = {
    "ccsds123": "CCSDS 123",
    "klt_jpeg2000": "KLT + JPEG 2000",
    "sperr": "SPERR",
    "sz3": "SZ3",
    "zfp": "zfp",
}


def line_by_line(cube, bits):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, bits_per_sample=bits)
    return encoder.push(cube) + encoder.finish()


def optical(subrate):
    return lambda cube, bits: cppca.encode(
        cppca.project(cube, subrate=subrate), bits_per_sample=bits
    )


MODES = {
    "Blind, K chosen": lambda cube, bits: cppca.encode(cube, bits_per_sample=bits),
    '`prior="self"`': lambda cube, bits: cppca.encode(cube, bits_per_sample=bits, prior="self"),
    "Line by line": line_by_line,
    "Blind, subrate 0.5": optical(0.5),
    "Blind, subrate 0.3": optical(0.3),
}


def curve(name, peer):
    """(SNR, bits per sample) points."""
    rows = (r for r in reference("rate_distortion") if (r["scene"], r["codec"]) == (name, peer))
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


def plot(points):
    figure = Figure((12, 6.5), layout="constrained")
    panels = figure.subplots(2, 3).ravel()
    for panel, name in zip(panels, RATE_SCENES, strict=False):
        for peer, label in PEERS.items():
            panel.plot(*curve(name, peer).T[::-1], "--", lw=1.2, label=label)
        for mode, colour in (("Blind, K chosen", "black"), ("Blind, subrate 0.3", "grey")):
            qualities, rates, *_ = np.transpose([points[name, mode, b] for b in PLOTTED_BITS])
            panel.plot(rates, qualities, "o-", ms=3, color=colour, label=f"cppca: {mode}")
        panel.set(
            xscale="log", xlim=(0.05, 4), title=name, xlabel="Bits per sample", ylabel="SNR (dB)"
        )
        panel.set_xticks([0.1, 0.25, 0.5, 1, 2, 4], ["0.1", "0.25", "0.5", "1", "2", "4"])
        panel.grid(alpha=0.25)
    panels[-1].axis("off")
    panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.savefig(DOCS / "images" / "rate.png", dpi=90, metadata={"Software": None})


def tables():
    plotted = ("Blind, K chosen", "Blind, subrate 0.3")
    points = {
        (name, mode, bits): measure(name, mode, bits)
        for name in RATE_SCENES
        for mode in MODES
        for bits in (PLOTTED_BITS if mode in plotted else BITS)
    }
    plot(points)

    def factor(mode, peer, names=RATE_SCENES, rates=BITS):
        ratios = [advantage(name, peer, points[name, mode, b]) for name in names for b in rates]
        return f"{np.exp(np.log(ratios).mean()):.2f}×"

    modes = [
        [
            mode,
            *(factor(mode, "ccsds123", rates=[b]) for b in BITS),
            *(factor(mode, p) for p in PEERS),
        ]
        for mode in MODES
    ]
    scenes = [
        [
            name,
            *(f"{points[name, plotted[0], bits][0]:.1f} dB" for bits in BITS),
            factor(plotted[0], "ccsds123", [name]),
            factor('`prior="self"`', "klt_jpeg2000", [name]),
            f"{points[name, plotted[0], 0.5][2]:.0f}",
            f"{points[name, plotted[0], 0.5][3]:.0%}",
        ]
        for name in RATE_SCENES
    ]
    rates = [f"{bits} bit" for bits in BITS]
    return {
        "sizes": table(["Mode", *(f"CCSDS 123, {rate}" for rate in rates), *PEERS.values()], modes),
        "sizes by scene": table(
            [
                "Scene",
                *rates,
                "Blind against CCSDS 123",
                "Self against KLT + JPEG 2000",
                "Largest error / RMSE",
                "Setups' share",
            ],
            scenes,
        ),
    }
