"""One self-contained HTML page that shows what a reconstruction lost."""

import base64
import math
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from cppca.cube.cube import Cube
from cppca.decoding.decode import DecodedCube
from cppca.evaluation import plots
from cppca.evaluation.metrics import Comparison, compare
from cppca.files import PathLike, atomic_output
from cppca.inputs.open import open_input
from cppca.parallel import Progress
from cppca.stream.container.reader import StreamReader

# A band this far under the whole cube's SNR, and under this SNR, is called weak.
_WEAK_MARGIN, _WEAK_SNR = 10, 20
# A longer name of a band would not fit its column.
_NAME_LENGTH = 60
_TILE = "<div><dt>{}</dt><dd>{}</dd><small>{}</small></div>"
_ROW = "<tr><td>{}</td><td>{}</td><td>{}</td><td>{:.4g}</td><td>{}</td></tr>"


def write_report(
    original: Any,
    decoded: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare two cubes as `compare` does, and show the result on one HTML page.

    The page holds its own images: both cubes, a map of the error, each band's error, and the
    spectra of a typical pixel and of the worst.

    Args:
        original, decoded, jobs, progress: As for `compare`.
        path (str or path): The page to write.
        overwrite: Replace a file that exists.

    Examples:
        >>> import cppca
        >>> cube = cppca.synthetic_scene(40, 50, 30)
        >>> cppca.write_report(cube, cppca.project(cube, subrate=0.3), "report.html").n_valid
        60000
    """
    first, second = open_input(original).as_cube(), open_input(decoded).as_cube()
    with atomic_output(path, overwrite=overwrite, protect=first.files + second.files) as temporary:
        comparison = compare(first, second, jobs=jobs, progress=progress)
        temporary.write_text(_page(comparison, first, second), "utf-8", errors="xmlcharrefreplace")
    return comparison


def _page(comparison: Comparison, original: Cube, decoded: Cube) -> str:
    preview, nanometres = comparison.preview, original.metadata.nanometres()
    exact = comparison.exact and not comparison.differences

    def decibels(value: float) -> str:
        return "exact" if exact else f"{value:.1f} dB".replace("inf", "∞")

    tiles = (
        ("SNR", decibels(comparison.snr), "about the mean spectrum"),
        ("Per-pixel SNR", decibels(comparison.pixel_snr), "mean over pixels"),
        ("PSNR", decibels(comparison.psnr), "against the range of values"),
        ("RMS error", f"{comparison.rmse:.4g}", "in stored units"),
        ("Largest error", f"{comparison.max_error:.4g}", "of any one sample"),
        ("Spectral angle", f"{comparison.spectral_angle:.3g}°", "mean over pixels"),
    )
    names, stride = original.metadata.band_names, preview.stride
    rows = ""
    for band, snr, nm in comparison.worst_bands:
        name = escape(names[band][:_NAME_LENGTH]) if names else "–"
        place, error = f"{nm:.1f} nm" if nm else "–", comparison.band_rmse[band]
        rows += _ROW.format(band, place, decibels(snr), error, name)
    shown = (f"{nanometres[b]:.0f} nm" if nanometres else f"band {b}" for b in preview.bands)
    texts = {
        "original": original.files[0].name if original.files else "the original",
        "decoded": decoded.files[0].name if decoded.files else "the decoded cube",
        "cube": "{:,} rows × {:,} columns × {:,} bands".format(*original.shape)
        + f", {original.dtype}",
        "findings": " ".join(_findings(comparison, original, decoded)),
        "colours": ", ".join(shown),
        "thinning": f" One row and column in {stride} is shown." if stride > 1 else "",
    }
    figures = {
        "images": plots.decoders({"Decoded": comparison}),
        "bands": plots.band_errors(comparison, original),
        "spectra": plots.spectra(preview, original, decoded),
    }
    return Template(files(__package__).joinpath("report.html").read_text("utf-8")).substitute(
        {name: escape(text) for name, text in texts.items()},
        **{name: base64.b64encode(plots.png(figure)).decode() for name, figure in figures.items()},
        tiles="".join(_TILE.format(*tile) for tile in tiles),
        rows=rows,
    )


def _findings(comparison: Comparison, original: Cube, decoded: Cube) -> list[str]:
    findings = [f"{comparison.n_valid:,} valid samples were compared."]
    if isinstance(decoded, DecodedCube) and isinstance(decoded.source, StreamReader):
        size, n_samples = decoded.source.n_bytes, math.prod(original.shape)
        findings.append(
            f"The stream is {size:,} bytes: {8 * size / n_samples:.3g} bits per sample, "
            f"{n_samples * original.dtype.itemsize / size:.1f} times smaller than the cube."
        )
    if comparison.n_lost:
        findings.append(f"{comparison.n_lost:,} valid samples are no-data in the decoded cube.")
    if comparison.n_invented:
        findings.append(f"{comparison.n_invented:,} no-data samples came back as values.")
    for subject, text in comparison.differences.items():
        findings.append(f"The cubes differ in {subject}: {text}.")
    limit = min(comparison.snr - _WEAK_MARGIN, _WEAK_SNR)
    if n_weak := int((comparison.band_snr < limit).sum()):
        findings.append(
            f"Bands under {limit:.0f} dB: {n_weak}. If they matter, bound each band's error with "
            "--max-error FILE, or weight them in a lossy stream with --weights."
        )
    return findings
