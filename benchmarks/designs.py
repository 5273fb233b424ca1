"""What each matrix design and steering gain, and what each mode asks of a payload."""

import time
import tracemalloc
from unittest.mock import patch

import imagecodecs
import numpy as np
from common import RATE_SCENES, SCORE_SCENES, full_scene, raw_passes, reference, scene, snr, table

import cppca
from cppca.encoding.lines.setups import LineCoder, PassTables
from cppca.encoding.lines.steering import Steering
from cppca.sensing.designs import DESIGNS
from cppca.stream.container.reader import StreamReader

SUBRATES, USUAL = (0.1, 0.2, 0.3, 0.4, 0.5), 0.2
STRIP = 16

# (additions, multiplications), counted by reading the encoder's loops. Subtractions, comparisons
# and absolute values are additions, and divisions are multiplications. Shifts, conversions,
# table look-ups and addressing are not counted.
#: For each sample: every band's least and greatest value.
SCREENING = (2, 0)
#: For each sample: counts to light, and in the exact modes a prediction back to counts as well.
CORRECTION = (1, 1)
#: For each coded value: its symbol, and one step of rANS.
ENTROPY = (8, 2)
#: For each value of a band or a guide, in stream/v2/exact/prediction.py, beside its taps.
PREDICTION = (40, 20)
#: For each measurement, in encoding/lossy: the peak and the energy of its plane.
SURVEY = (3, 1)
#: For each value of a plane that is coded, in encoding/lossy and stream/v2/lossy.
PLANE = {
    "transform": (14, 20),
    "levels, trust and shape": (18, 14),
    "contexts": (22, 12),
    "trellis": (56, 7),
}
#: CCSDS 123 with three prediction bands in full mode, which has six weights. Not from its code,
#: but from the steps of the algorithm.
CCSDS = {
    "local sum and differences": (7, 0),
    "inner product and prediction": (11, 6),
    "quantiser and mapping": (9, 2),
    "weight update": (24, 0),
    "entropy coder": (6, 0),
}


def total(counts):
    return np.sum(list(counts.values()), axis=0)


def quality(cube, subrate, design, method="wiener"):
    m = cppca.project(cube, subrate=subrate, design=design)
    return snr(cube, cppca.reconstruct(m, method=method))


def figures(cube, design):
    """wiener at each subrate and their mean; classic, shuffled bands and the estimate's miss."""
    wiener = {subrate: quality(cube, subrate, design) for subrate in SUBRATES}
    mixed = cube[..., np.random.default_rng(0).permutation(cube.shape[2])]
    estimate = cppca.estimate_snr(cppca.project(cube, subrate=USUAL, design=design))
    others = quality(cube, USUAL, design, "classic"), quality(mixed, USUAL, design)
    return *wiener.values(), np.mean([*wiener.values()]), *others, abs(estimate - wiener[USUAL])


def designs():
    cubes = [scene(name) for name in SCORE_SCENES]
    found = {design: np.array([figures(cube, design) for cube in cubes]) for design in DESIGNS}
    rows = []
    for design, own in found.items():
        # The first design's own figures, and the others' gains over them.
        shown, style = (own - found["uniform"], "+.2f") if rows else (own, ".2f")
        cells = (format(cell, style) for cell in shown[:, :-1].mean(axis=0))
        rows.append([f"`{design}`", *cells, f"{own[:, -1].mean():.2f} / {own[:, -1].max():.2f}"])
    last = "Mean", "`classic`", "Bands shuffled", "Miss of `estimate_snr`, mean / largest"
    return table(["Design", *SUBRATES, *last], rows)


def recorded(cube, **options):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, **options)
    return encoder.push(cube) + encoder.finish()


def spread(cube):
    return float(np.sqrt(cube.var(axis=(0, 1), dtype=float).mean()))


def steered_and_blind(cube, step):
    """Each one's squared error in every strip, and the ratio of their sizes."""
    kinds = {"prior": "self"}, {"design": "uniform"}
    streams = [recorded(cube, subrate=0.2, step=step, **kind) for kind in kinds]
    squares = [
        np.square(cppca.decode(data) - cube.astype(float)).sum(axis=(1, 2)) for data in streams
    ]
    steered, blind = np.add.reduceat(squares, range(0, len(cube), STRIP), axis=1)
    return steered, blind, len(streams[0]) / len(streams[1])


def steering():
    rows = []
    for name in SCORE_SCENES:
        cube = scene(name)
        steered, blind, ratio = steered_and_blind(cube, spread(cube) / 100)
        rows.append([10 * np.log10(blind[1:].sum() / steered[1:].sum()), ratio - 1])
    rows.append(np.mean(rows, axis=0))
    names = *SCORE_SCENES, "Mean"
    lines = [
        [n, f"{gain:+.2f}", f"{more:+.0%}"] for n, (gain, more) in zip(names, rows, strict=True)
    ]
    return table(["Scene", "Gain after 16 lines, dB", "Bytes"], lines)


def changes():
    """Three strips of one scene and then three of the next, scaled to the same spread."""
    parts = [scene(name)[: 3 * STRIP, :90, :175].astype(np.float32) for name in RATE_SCENES]
    parts = [part / spread(part) for part in parts]
    rows = []
    for place, name in enumerate(RATE_SCENES):
        steered, blind, _ = steered_and_blind(
            np.concatenate([parts[place - 1], parts[place]]), 0.01
        )
        gains = 10 * np.log10(blind / steered)[2:]
        rows.append([f"{RATE_SCENES[place - 1]} to {name}", *(f"{gain:+.1f}" for gain in gains)])
    return table(["Change", "The strip before", "First after", "Second", "Third"], rows)


def operations(data):
    """For each sample: (additions, multiplications) of the projection, and of the rest."""
    reader = StreamReader(data)
    n_bands = reader.layout.n_bands
    if reader.mode.exact:
        predictor = reader.setup.predictor
        linear = predictor.n_guides + predictor.tap_counts.sum() / n_bands
        n_planes = 1 + predictor.n_guides / n_bands
        rest = linear + np.add(PREDICTION, ENTROPY) * n_planes + SCREENING
        return np.zeros(2), rest + np.multiply(2, CORRECTION)
    sensor, strips = reader.sensor, map(reader.strip, range(len(reader.spans)))
    n_coded = sum(s.assignment.size * s.values.any(axis=(0, 1)).sum() for s in strips)
    subrate = sensor.n_measurements / n_bands
    rest = n_coded / reader.layout.n_samples * (total(PLANE) + ENTROPY)
    rest += np.multiply(SURVEY, subrate) + SCREENING + CORRECTION
    if sensor.orthonormal:
        return np.full(2, sensor.n_measurements), rest
    # Sums must still be turned to the basis in which they are coded: K × K for each pixel.
    additions = np.abs(sensor.matrices).sum(axis=2).mean()
    return np.array([additions, 0]), rest + sensor.n_measurements * subrate


def memory(lines, options):
    """The most that the encoder allocates, in MB, and its latency."""
    tracemalloc.start()
    encoder = cppca.StreamEncoder(*lines.shape[1:], lines.dtype, **options)
    for line in lines:
        encoder.push(line)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.0f}", encoder.latency


def clocked(cube, options, n_runs=3):
    """The stream, and the processor's seconds for coding and for learning; the best of some."""
    runs, learning = [], []
    recorded(cube[: 2 * STRIP], **options)  # Kernels are loaded on first use.

    def counted(function):
        def call(*arguments):
            start, result = time.process_time(), function(*arguments)
            learning.append(time.process_time() - start)
            return result

        return call

    with (
        patch.object(LineCoder, "_renew", counted(LineCoder._renew)),
        patch.object(PassTables, "observe", counted(PassTables.observe)),
        patch.object(PassTables, "review", counted(PassTables.review)),
        patch.object(Steering, "observe", counted(Steering.observe)),
    ):
        for _ in range(n_runs):
            learning.clear()
            start, data = time.process_time(), recorded(cube, **options)
            runs.append((time.process_time() - start - sum(learning), sum(learning)))
    return data, np.array(min(runs, key=sum))


def jpeg_ls_seconds(cube):
    """Lossless, with each line's bands as image rows."""
    image = (cube - cube.min()).astype(np.uint16).transpose(0, 2, 1).reshape(-1, cube.shape[1])
    start = time.process_time()
    for part in np.array_split(image, 16):
        imagecodecs.jpegls_encode(part)
    return time.process_time() - start


def line_speeds():
    """1,024 lines: down some scenes, and up them again with other noise."""
    rows = []
    for kind, names in {"One scene": RATE_SCENES[:1], "Four changes": RATE_SCENES[:3]}.items():
        cube = np.concatenate([full_scene(names), full_scene(names, seed=1)[::-1]])
        peer, compressive = jpeg_ls_seconds(cube), {"subrate": 0.2, "step": 8}
        for name, options in {
            "Lossless": {},
            "Subrate 0.2": compressive,
            "Subrate 0.2, with a model": compressive | {"model": cppca.fit(cube)},
        }.items():
            data, seconds = clocked(cube, options)
            speeds = f"{cube.size / seconds.sum() / 1e6:.0f}", f"{peer / seconds.sum():.1f}×"
            share, bits = seconds[1] / seconds.sum(), 8 * len(data) / cube.size
            rows.append([kind, name, *speeds, f"{share:.0%}", f"{bits:.3f}"])
    figures = "Million samples a second", "Against JPEG-LS", "Time spent learning"
    return table(["Pass", "Mode", *figures, "Bits per sample"], rows)


def modes(light, tables):
    """A sensor at a subrate is given the detector's tables. The others learn them."""
    compressive = {"subrate": 0.2, "step": spread(light) / 20} | tables
    return {
        "Lossless": {},
        "Within 8": {"max_error": 8},
        "0.5 bit per sample": {"bits_per_sample": 0.5},
        "A step": {"step": compressive["step"]},
        **{f"Subrate 0.2, `{design}`": compressive | {"design": design} for design in DESIGNS},
        "Subrate 0.2, steered": compressive | {"prior": "self"},
        "Subrate 0.2, with a model": compressive | {"model": cppca.fit(light)},
    }


def geometric_mean(values):
    return np.exp(np.mean(np.log(values)))


def pair(counts):
    return "{:.0f} / {:.0f}".format(*counts) if any(counts) else "none"


def wide_pass(tables):
    """Lines of 614 × 224, enough to learn tables twice: their counts, and each mode's options."""
    light = full_scene()[: 6 * STRIP]
    padding = [(0, n) for n in np.subtract(light.shape[1:], tables["dark"].shape)]
    tables = {kind: np.pad(own, padding, "wrap") for kind, own in tables.items()}
    return np.rint(light * tables["gain"] + tables["dark"]).astype(np.int16), modes(light, tables)


def trade_study():
    lights, passes, detectors = zip(*raw_passes().values(), strict=True)
    settings, rows = list(map(modes, lights, detectors)), []
    lines, wide_modes = wide_pass(detectors[-1])
    for name, options in wide_modes.items():
        runs = [clocked(cube, own[name], 1) for cube, own in zip(passes, settings, strict=True)]
        streams = [(cube, data) for cube, (data, _) in zip(passes, runs, strict=True)]
        times = 1e9 * sum(seconds for _, seconds in runs) / sum(cube.size for cube in passes)
        counts = np.mean([operations(data) for _, data in streams], axis=0)
        rate = geometric_mean([8 * len(data) / cube.size for cube, data in streams])
        mean = np.mean([snr(cube, cppca.decode(data)) for cube, data in streams])
        reached = f"{rate:.2f}", f"{mean:.1f}" if np.isfinite(mean) else "exact"
        rows.append([name, *map(pair, counts), pair(times), *memory(lines, options), *reached])
    for name, bound in (("lossless", "0"), ("within 8", "8")):
        rates = [float(r["bits_per_sample"]) for r in reference("raw") if r["max_error"] == bound]
        costs = "none", pair(total(CCSDS)), "–", f"{lines[0].nbytes / 1e6:.1f}", 0
        reached = f"{geometric_mean(rates):.2f}", "exact" if bound == "0" else "–"
        rows.append([f"CCSDS 123, {name}", *costs, *reached])
    work = "Projection, + / ×", "The rest, + / ×", "Coding / learning, ns", "Memory, MB"
    return table(["Mode", *work, "Latency, lines", "Bits per sample", "SNR, dB"], rows)


def tables():
    return {
        "designs": designs(),
        "steering": steering(),
        "changes of scene": changes(),
        "trade study": trade_study(),
        "line speeds": line_speeds(),
    }
