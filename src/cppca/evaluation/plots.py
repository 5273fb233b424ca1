"""Pictures of a comparison and of a sweep."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.cube.picture import stretch
from cppca.evaluation.experiment import Sweep
from cppca.evaluation.metrics import Comparison, Preview

_INK, _ACCENT, _GREY = "#1f4e79", "#d1495b", "#8a94a0"


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return buffer.getvalue()


def decoders(comparisons: Mapping[str, Comparison]) -> Figure:
    """An original, what each named decoder made of it, and their errors on one scale."""
    first = next(iter(comparisons.values())).preview
    pictures = {"Original": first.original}
    for name, result in comparisons.items():
        pictures[f"{name}: {result.snr:.1f} dB".replace("inf dB", "∞ dB")] = result.preview.decoded
    maps = {f"{name}: RMS error": result.preview.errors for name, result in comparisons.items()}
    titles: Any = [[*pictures], [".", *maps]] if len(maps) > 1 else [[*pictures, *maps]]
    n_rows, n_columns = first.errors.shape
    height = 0.55 + 9.9 / len(titles[0]) * min(max(n_rows / n_columns, 0.35), 1.8)
    figure = Figure((11, len(titles) * height), layout="constrained")
    panels = figure.subplot_mosaic(titles, sharex=True, sharey=True)
    style: dict[str, Any] = {
        "extent": (-0.5, n_columns * first.stride - 0.5, n_rows * first.stride - 0.5, -0.5),
        "aspect": "equal" if 0.1 < n_rows / n_columns < 10 else "auto",
        "interpolation": "nearest" if max(n_rows, n_columns) < 300 else "auto",
    }
    for title, values in pictures.items():
        picture = stretch(values, like=first.original)
        panels[title].imshow(np.dstack([picture, np.uint8(255) * picture.any(axis=2)]), **style)
    top = max(_percentile(errors, 99.8) for errors in maps.values()) or 1
    for title, errors in maps.items():
        image = panels[title].imshow(errors, cmap="magma", vmin=0, vmax=top, **style)
    figure.colorbar(image, cax=panels[title].inset_axes((1.03, 0, 0.04, 1)), extend="max")
    for title, panel in panels.items():
        panel.set_title(title, fontsize=11, parse_math=False)
        panel.tick_params(labelsize=8, colors="#555")
    return figure


def band_errors(comparison: Comparison, cube: Cube) -> Figure:
    figure = Figure((11, 3.1), layout="constrained")
    ratios, errors = figure.subplots(1, 2)
    worst = [band.band for band in comparison.worst_bands]
    curves = {"SNR (dB)": comparison.band_snr, "RMS error": comparison.band_rmse}
    for panel, (label, values) in zip((ratios, errors), curves.items(), strict=True):
        positions = _spectral_axis(panel, cube, label)
        panel.plot(*_line(positions, values), ".-", color=_INK, lw=1, ms=3)
        panel.plot(positions[worst], values[worst], "o", color=_ACCENT, ms=5, label="lowest SNR")
    if np.isfinite(comparison.snr):
        ratios.axhline(comparison.snr, color=_GREY, ls="--", lw=1, label="whole cube")
    errors.set_ylim(bottom=0)
    ratios.legend(frameon=False, fontsize=9)
    return figure


def spectra(preview: Preview, original: Cube, decoded: Cube) -> Figure:
    """The pixel with the median error, and the worst one."""
    gaps = np.nan_to_num(np.abs(preview.errors - _percentile(preview.errors, 50)), nan=np.inf)
    median = [preview.stride * index for index in divmod(int(gaps.argmin()), gaps.shape[1])]
    figure = Figure((11, 4.2), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, height_ratios=(3, 1.2)).T
    pixels = {"Median": median, "Worst": list(preview.worst_pixel)}
    for (top, bottom), (name, (row, column)) in zip(panels, pixels.items(), strict=True):
        first, second = (_spectrum(cube, row, column) for cube in (original, decoded))
        positions = _spectral_axis(top, original, "Stored value")
        marker = "." if len(first) < 16 else ""
        top.plot(*_line(positions, first), color=_INK, lw=1.6, marker=marker, label="original")
        top.plot(*_line(positions, second), color=_ACCENT, lw=0.9, marker=marker, label="decoded")
        top.set_title(f"{name} pixel: row {row}, column {column}", fontsize=11)
        top.set_xlabel("")
        _spectral_axis(bottom, original, "Error")
        bottom.plot(*_line(positions, second - first), color=_GREY, lw=1, marker=marker)
    panels[0, 0].legend(frameon=False, fontsize=9)
    return figure


def sweep_curves(results: Sequence[Sweep]) -> Figure:
    """For each cube: the classic decoder's SNR against L, and every decoder's against subrate."""
    figure = Figure((11, 3.2 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 2, squeeze=False)
    for result, (left, right) in zip(results, rows, strict=True):
        points = sorted(result.points, key=lambda point: point.subrate)
        for point in points:
            counts = range(1, len(point.curve) + 1)
            left.plot(counts, point.curve, label=f"subrate {point.subrate:g}")
        left.plot(*np.transpose([p.optimal for p in points]), "ko", mfc="none", label="best L")
        left.plot(*np.transpose([p.heuristic for p in points]), "k+", label="heuristic, α = 1")
        lines = {
            "classic, best L": [point.optimal.snr for point in points],
            "wiener": [point.wiener_snr for point in points],
            **{name: [p.decoder_snrs[name] for p in points] for name in points[0].decoder_snrs},
        }
        for name, snrs in lines.items():
            right.plot([point.subrate for point in points], snrs, "o-", ms=4, label=name)
        _label_axes(left, "Components, L", "Per-pixel SNR (dB)")
        _label_axes(right, "Subrate", "Per-pixel SNR (dB)")
        for panel, title in ((left, "the classic decoder"), (right, "every decoder")):
            panel.set_title(f"{result.name}: {title}", fontsize=11, parse_math=False)
            # Given outright, since matplotlib would hide a name that starts with an underscore.
            labels = [str(line.get_label()).replace("$", r"\$") for line in panel.lines]
            panel.legend(panel.lines, labels, frameon=False, fontsize=8, ncols=2)
    return figure


def _spectrum(cube: Cube, row: int, column: int) -> Array:
    """With NaN for invalid samples."""
    block = cube.read_rows(row, row + 1)
    invalid, values = cube.validity.invalid_mask(row, block), block[0, column].astype(float)
    return values if invalid is None else np.where(invalid[0, column], np.nan, values)


def _spectral_axis(panel: Axes, cube: Cube, label: str) -> Array:
    nanometres = cube.metadata.nanometres()
    _label_axes(panel, "Wavelength (nm)" if nanometres else "Band", label)
    return np.array(nanometres or range(cube.shape[2]))


def _line(positions: Array, values: Array) -> tuple[Array, Array]:
    """Points to join, with a break where bands are missing or two detectors overlap."""
    steps = np.abs(np.diff(positions))
    breaks = np.flatnonzero(steps > 4 * np.median(steps)) + 1 if steps.size else np.zeros(0, int)
    values = np.where(np.isfinite(values), values, np.nan)
    return np.insert(positions.astype(float), breaks, np.nan), np.insert(values, breaks, np.nan)


def _label_axes(panel: Axes, across: str, up: str) -> None:
    panel.set(xlabel=across, ylabel=up)
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)


def _percentile(values: Array, percent: float) -> float:
    finite = values[np.isfinite(values)]
    return float(np.percentile(finite, percent)) if finite.size else 0.0
