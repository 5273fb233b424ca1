"""What coding and decoding do to analysis: a matched filter, anomaly detection, classification."""

from functools import cache

import numpy as np
from common import FULL_SHAPE, RATE_SCENES, enlarged, scene, table
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import cppca

METHODS = ("classic", "wiener", "adaptive")
SUBRATES = (0.1, 0.2, 0.3)
ANOMALY_SCENES = ("hydice_urban", "abu_airport_1")
FIELD_SCENES = ("indian_pines", "salinas_a")
#: Side of the squares that go to training or to testing, and the unused margin inside each.
BLOCK, MARGIN = 20, 2
TRAINING_PIXELS = 2000

#: Where each plume's absorption lies, as a share of the bands, and its width in bands.
DIPS, DIP_WIDTH = (0.3, 0.6, 0.9), 1.5
PLUME_SIDE, PLUME_STRENGTH, FALSE_ALARMS = 15, 6, 0.001
MODES = {
    "lossless": {},
    '`max_error="noise"`': {"max_error": "noise"},
    "`max_error=8`": {"max_error": 8},
    "`max_error=32`": {"max_error": 32},
    "`bits_per_sample=2`": {"bits_per_sample": 2},
    "`bits_per_sample=1`": {"bits_per_sample": 1},
    "`bits_per_sample=0.25`": {"bits_per_sample": 0.25},
    "`snr=40`": {"snr": 40},
    "`subrate=0.4`": {"subrate": 0.4},
    "`subrate=0.2`": {"subrate": 0.2},
}


def whitened(cube, targets):
    """The pixels about their mean, and Σ⁻¹t for each target."""
    pixels = cube.reshape(-1, cube.shape[2]).astype(np.float64)
    pixels -= pixels.mean(axis=0)
    precision = np.linalg.pinv(pixels.T @ pixels / len(pixels), rtol=1e-12, hermitian=True)
    return pixels, targets @ precision


def matched_filter(cube, targets):
    """The textbook filter with the cube's own covariance: an image for each target."""
    pixels, filters = whitened(cube, targets)
    return (filters @ pixels.T).reshape(-1, *cube.shape[:2])


@cache
def planted(name):
    """The scene at full size with a square plume for each dip, the dips, and each pixel's or −1."""
    cube = enlarged(name, *FULL_SHAPE[:2])
    n_rows, n_columns, n_bands = cube.shape
    distances = np.arange(n_bands) - n_bands * np.array(DIPS)[:, None]
    dips = -np.exp(-0.5 * (distances / DIP_WIDTH) ** 2)
    dips *= PLUME_STRENGTH / np.sqrt(np.vecdot(whitened(cube, dips)[1], dips))[:, None]
    plumes, random = np.full((n_rows, n_columns), -1), np.random.default_rng(0)
    for number, dip in enumerate(dips):
        top, left = (size * (number + 1) // (len(dips) + 1) for size in (n_rows, n_columns))
        square = np.s_[top : top + PLUME_SIDE, left : left + PLUME_SIDE]
        # Rounded at random, so that a dip of a few counts keeps its shape on average.
        cube[square] += np.floor(dip + random.random(cube[square].shape)).astype(cube.dtype)
        plumes[square] = number
    return cube, dips, plumes


def judge(images, plumes):
    """For each plume: its contrast, and the percent of it above the false-alarm threshold."""
    figures = []
    for number, image in enumerate(images):
        inside, outside = image[plumes == number], image[(plumes < 0) & np.isfinite(image)]
        found = inside > np.quantile(outside, 1 - FALSE_ALARMS)
        figures.append([(inside.mean() - outside.mean()) / outside.std(), 100 * found.mean()])
    return np.array(figures)


def both_ways(source, decoded, dips, plumes):
    """(decoding first or `detect`, plume, contrast or percent found)."""
    direct = [cppca.detect(source, dip, pixel_noise=True) for dip in dips]
    return np.array([judge(matched_filter(decoded, dips), plumes), judge(direct, plumes)])


def plume_cells(figures):
    (first, direct), (found_first, found_direct) = figures.T
    return [f"{first:.1f}", f"{direct:.1f}", f"{found_first:.0f}%", f"{found_direct:.0f}%"]


def stream_tables():
    columns = ["Contrast, decoded", "Contrast, `detect`", "Found, decoded", "Found, `detect`"]
    by_mode, by_scene = [], []
    for mode, options in MODES.items():
        rates, figures = [], []
        for name in RATE_SCENES:
            cube, dips, plumes = planted(name)
            data = cppca.encode(cube, **options)
            rates.append(8 * len(data) / cube.size)
            figures.append(both_ways(data, cppca.decode(data), dips, plumes))
            if "snr" in options:
                found = [" / ".join(f"{f:.0f}%" for f in way[:, 1]) for way in figures[-1]]
                by_scene.append([f"`{name}`", f"{rates[-1]:.2f}", *found])
        by_mode.append([mode, f"{np.mean(rates):.2f}", *plume_cells(np.mean(figures, axis=(0, 2)))])
    return {
        "plume_modes": table(["Mode", "Bits per sample", *columns], by_mode),
        "plume_40_db": table(["Scene", "Bits per sample", *columns[2:]], by_scene),
    }


def measurement_table(subrates=(0.2, 0.4)):
    contrasts = {}
    for name in RATE_SCENES:
        cube, dips, plumes = planted(name)
        sets = [cppca.project(cube, subrate=subrate) for subrate in subrates]
        figures = [both_ways(m, cppca.reconstruct(m), dips, plumes) for m in sets]
        contrasts[f"`{name}`"] = np.mean(figures, axis=2)[..., 0]
    contrasts["Mean"] = np.mean(list(contrasts.values()), axis=0)
    rows = [
        [name, *(cell for a, b in pairs for cell in (f"{a:.2f}", f"{b:.2f} ({b / a:.2f}×)"))]
        for name, pairs in contrasts.items()
    ]
    titles = [
        f"{way}, subrate {subrate}" for subrate in subrates for way in ("Decoded", "`detect`")
    ]
    return table(["Scene", *titles], rows)


def rx_auc(cube, labels):
    """The area under the ROC curve of the global RX detector, a Mahalanobis distance."""
    pixels, precision = whitened(cube, np.eye(cube.shape[2]))
    return auc(np.vecdot(pixels @ precision, pixels), labels)


def auc(scores, labels):
    return f"{roc_auc_score(labels.ravel() > 0, np.nan_to_num(scores.ravel())):.4f}"


def anomaly_snr(original, cube, labels):
    """SNR in dB over the labelled pixels alone, about the whole scene's mean spectrum."""
    signal = np.sum((original - original.mean(axis=(0, 1)))[labels > 0] ** 2)
    error = np.sum((original - cube)[labels > 0] ** 2)
    return f"{10 * np.log10(signal / error):.2f}"


def accuracy(cube, labels):
    """Percent right for an SVM trained on a chessboard's black squares, then on its white."""
    squares, within = np.divmod(np.indices(labels.shape), BLOCK)
    usable = (labels > 0) & ((within >= MARGIN) & (within < BLOCK - MARGIN)).all(axis=0)
    black = squares.sum(axis=0) % 2 == 0
    hits = []
    for side in (black, ~black):
        train, test = usable & side, usable & ~side
        chosen = np.random.default_rng(0).permutation(train.sum())[:TRAINING_PIXELS]
        classifier = make_pipeline(StandardScaler(), SVC(C=100))
        classifier.fit(cube[train][chosen], labels[train][chosen])
        hits.append(classifier.predict(cube[test]) == labels[test])
    return f"{100 * np.concatenate(hits).mean():.1f}"


def decodings(names):
    """Each scene at each subrate. All decoders get the same measurements."""
    for name in names:
        original, labels = scene(name).astype(np.float64), scene(name, "labels")
        for subrate in SUBRATES:
            measurements = cppca.project(original, subrate=subrate)
            cubes = [cppca.reconstruct(measurements, method=method) for method in METHODS]
            yield [f"`{name}`", subrate], original, measurements, cubes, labels


def decoder_tables():
    areas, errors, accuracies, baselines = [], [], [], {}
    for title, original, measurements, cubes, labels in decodings(ANOMALY_SCENES):
        direct = auc(cppca.detect(measurements), labels)
        areas.append([*title, *(rx_auc(cube, labels) for cube in (original, *cubes)), direct])
        errors.append([*title, *(anomaly_snr(original, cube, labels) for cube in cubes)])
    for title, original, _, cubes, labels in decodings(FIELD_SCENES):
        baselines[title[0]] = baselines.get(title[0]) or accuracy(original, labels)
        accuracies.append([*title, baselines[title[0]], *(accuracy(c, labels) for c in cubes)])
    methods = [f"`{method}`" for method in METHODS]
    return {
        "anomaly_auc": table(["Scene", "Subrate", "Original", *methods, "`detect`"], areas),
        "anomaly_snr": table(["Scene", "Subrate", *methods], errors),
        "classification": table(["Scene", "Subrate", "Original", *methods], accuracies),
    }


def tables():
    return {**stream_tables(), "plume_measurements": measurement_table(), **decoder_tables()}
