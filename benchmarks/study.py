"""What decoding does to analysis: anomaly detection and classification, decoder by decoder."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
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

#: (original, decoded, labels) → a cell of a table.
Measure = Callable[[np.ndarray, np.ndarray, np.ndarray], str]


def load(name: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(Path(os.environ["CPPCA_SHARED"]) / "scenes" / f"{name}.npz") as archive:
        return archive["cube"].astype(np.float64), archive["labels"]


def rx_auc(_: np.ndarray, cube: np.ndarray, labels: np.ndarray) -> str:
    """The area under the ROC curve of the global RX detector, a Mahalanobis distance."""
    pixels = cube.reshape(-1, cube.shape[2])
    pixels = pixels - pixels.mean(axis=0)
    precision = np.linalg.pinv(pixels.T @ pixels, rtol=1e-12, hermitian=True)
    return f"{roc_auc_score(labels.ravel() > 0, np.vecdot(pixels @ precision, pixels)):.4f}"


def anomaly_snr(original: np.ndarray, cube: np.ndarray, labels: np.ndarray) -> str:
    """SNR in dB over the labelled pixels alone, about the whole scene's mean spectrum."""
    signal = np.sum((original - original.mean(axis=(0, 1)))[labels > 0] ** 2)
    error = np.sum((original - cube)[labels > 0] ** 2)
    return f"{10 * np.log10(signal / error):.2f}" if error else "∞"


def accuracy(_: np.ndarray, cube: np.ndarray, labels: np.ndarray) -> str:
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


def study(scenes: tuple[str, ...], **measures: Measure) -> dict[str, str]:
    """One Markdown table for each measure. All decoders get the same measurements."""
    header = ["Scene", "Subrate", "Original", *(f"`{method}`" for method in METHODS)]
    rows = {key: [header, ["---", *["---:"] * (len(header) - 1)]] for key in measures}
    for name in scenes:
        original, labels = load(name)
        judges = {key: partial(measure, original) for key, measure in measures.items()}
        baselines = {key: judge(original, labels) for key, judge in judges.items()}
        for subrate in SUBRATES:
            measurements = cppca.project(original, subrate=subrate)
            cubes = [cppca.reconstruct(measurements, method=method) for method in METHODS]
            for key, judge in judges.items():
                cells = [judge(cube, labels) for cube in cubes]
                rows[key].append([f"`{name}`", str(subrate), baselines[key], *cells])
    return {key: "\n".join(f"| {' | '.join(row)} |" for row in rows[key]) for key in measures}


def tables() -> dict[str, str]:
    return {
        **study(ANOMALY_SCENES, anomaly_auc=rx_auc, anomaly_snr=anomaly_snr),
        **study(FIELD_SCENES, classification=accuracy),
    }


if __name__ == "__main__":
    for title, table in tables().items():
        print(f"{title}\n\n{table}\n")
