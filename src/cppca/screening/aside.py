"""Values that must not be projected, set aside so that they come back exactly.

One NaN or −9999 would spread over every measurement of its pixel and ruin the covariance.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from cppca.arrays import Array, as_bits, convert, round_within, type_limits
from cppca.cube.validity import Validity
from cppca.screening.detector import DetectorTables
from cppca.screening.outliers import Fills, band_extremes, far_constants, find_markers, find_spikes

#: In one tile, as the format allows.
MAX_FILLS = 8
# The probe for spikes takes diagonals this far apart, so it meets every detector element.
_PROBE_ROWS = 16
# Valid samples that give each band's mean and spread: enough for 6% of the spread.
_SAMPLED_PIXELS = 256
# Between pixels, when all their samples are laid along one line.
_FAR_APART = 1 << 30


def _no_indices() -> Array:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class SetAside:
    """What a strip holds besides measurements. Pixels are numbered in row order."""

    #: (fills, bands): whole spectra, such as a border.
    fills: Array = field(default_factory=_no_indices)
    #: (pixels,): 0 for a sensed pixel, or 1 + the index of its fill. Empty without fills.
    labels: Array = field(default_factory=_no_indices)
    #: Bands with one value in all sensed pixels, and those values.
    constant_bands: Array = field(default_factory=_no_indices)
    constants: Array = field(default_factory=_no_indices)
    #: Other invalid samples and gross outliers, as pixel × bands + band, and their values.
    positions: Array = field(default_factory=_no_indices)
    samples: Array = field(default_factory=_no_indices)
    #: Bands flagged bad, which travel beside the measurements, and their (pixels, bands) values.
    flagged_bands: Array = field(default_factory=_no_indices)
    flagged: Array = field(default_factory=_no_indices)
    #: The least and the greatest of the other samples, if known.
    limits: tuple[float, float] | None = None
    #: What the samples were corrected with before they were measured.
    tables: DetectorTables | None = None

    def sensed(self, n_pixels: int) -> Array:
        """(pixels,): true for those that are not fill."""
        return self.labels == 0 if self.labels.size else np.ones(n_pixels, bool)

    def canvas(self, pixels: Array) -> Array:
        """Where to decode the spectra that `restore` will make these (pixels, bands) of."""
        if not self.tables:
            return pixels
        return np.empty(pixels.shape, np.result_type(pixels.dtype, np.float32))

    def restore(
        self, pixels: Array, validity: Validity | None, canvas: Array | None = None
    ) -> None:
        """Put everything back into decoded (pixels, bands), and keep valid samples valid."""
        if self.tables:
            assert canvas is not None
            counts = self.tables.to_counts(canvas)
            pixels[:] = round_within(counts, pixels.dtype, type_limits(pixels.dtype, counts.dtype))
        if self.limits is not None:
            low, high = np.array(self.limits, pixels.dtype)
            np.clip(pixels, low, high, out=pixels)
        if self.flagged_bands.size:
            pixels[:, self.flagged_bands] = convert(self.flagged, pixels.dtype)
        if validity:
            validity.keep_valid(pixels)
        pixels[:, self.constant_bands] = self.constants
        for label, fill in enumerate(self.fills, start=1):
            pixels[self.labels == label] = fill
        pixels[np.divmod(self.positions, pixels.shape[1])] = self.samples


def screen(
    block: Array,
    invalid: Array | None,
    bad_bands: Array | None = None,
    typical: Array | None = None,
) -> tuple[Array, SetAside]:
    """Split (rows, cols, bands) into spectra that are safe to project and what is set aside.

    The spectra are (pixels, bands) in the stored type; those of fill pixels mean nothing. A
    band with no valid sample takes its value from the `typical` spectrum, and a bad band is 0.
    `invalid` is the block's `Validity.invalid_mask`.
    """
    n_rows, n_columns, n_bands = block.shape
    pixels = np.ascontiguousarray(block).reshape(-1, n_bands)
    extremes = band_extremes(pixels)  # First, since it brings the strip into cache.
    fills = Fills(pixels, n_columns, MAX_FILLS)
    invalid = None if invalid is None else invalid.reshape(pixels.shape)
    bad = np.zeros(n_bands, bool)
    bad[[] if bad_bands is None else bad_bands.astype(int)] = True
    period = min(n_rows, _PROBE_ROWS)
    diagonals = np.equal.outer(np.arange(n_rows) % period, np.arange(n_columns) % period).ravel()
    # Pixels with no valid sample join the fill. Without them, more bands may be constant.
    for may_add_fill in (True, False):
        if not (sensed := np.flatnonzero(fills.labels == 0)).size:
            return pixels, _with_fills(pixels, fills, _no_indices())
        scene = _Scene(pixels, sensed, extremes, invalid, bad)
        probe = np.flatnonzero(diagonals[sensed])
        pixel, band = np.divmod(scene.replace_missing(typical, probe), n_bands)
        empty, n_varying = scene.empty_bands(surely=typical is None), scene.varying.sum()
        void = sensed if empty.all() else sensed[np.flatnonzero(np.bincount(pixel) == n_varying)]
        if not (may_add_fill and void.size):
            break
        fills.include(void)

    constant, flagged_bands = np.flatnonzero(~scene.varying), np.flatnonzero(bad & scene.varying)
    clean, flagged = pixels, np.zeros((len(pixels), 0))
    if pixel.size or empty.any() or bad.any():
        clean = pixels.copy()
        clean[sensed[pixel], band] = scene.spectra[pixel, band]
        flagged = clean[:, flagged_bands].astype(np.float64)
        flagged[fills.labels > 0] = flagged[sensed[0]]
        clean[:, empty] = 0 if typical is None else convert(typical[empty], clean.dtype)
        clean[:, bad] = 0
    return clean, replace(
        _with_fills(pixels, fills, sensed[pixel] * n_bands + band),
        constant_bands=constant,
        constants=pixels[sensed[0], constant],
        flagged_bands=flagged_bands,
        flagged=flagged,
    )


def screen_light(light: Array, missing: Array) -> tuple[Array, Array]:
    """Corrected (pixels, bands) with stand-ins, and the positions of those.

    The `missing` samples get them, and so do outliers that the detector's pattern had hidden.
    """
    clean, aside = screen(light[None], missing[None] if missing.any() else None)
    return clean, aside.positions


def _with_fills(pixels: Array, fills: Fills, positions: Array) -> SetAside:
    """The fills and the samples at `positions`, with those of pixels that stray from their fill."""
    if fills.strays.size:
        stray, band = np.nonzero(as_bits(pixels[fills.strays]))
        positions = np.sort(np.append(positions, fills.strays[stray] * pixels.shape[1] + band))
    spectra = np.array(fills.spectra, pixels.dtype).reshape(-1, pixels.shape[1])
    labels = fills.labels if fills.spectra else _no_indices()
    return SetAside(spectra, labels, positions=positions, samples=pixels.take(positions))


class _Scene:
    """The spectra of the `sensed` pixels, which are those that are not fill."""

    def __init__(
        self, pixels: Array, sensed: Array, extremes: Array, invalid: Array | None, bad: Array
    ) -> None:
        if len(sensed) < len(pixels):
            pixels = pixels.take(sensed, axis=0)
            invalid, extremes = None if invalid is None else invalid[sensed], band_extremes(pixels)
        self.spectra, self._extremes, self._invalid = pixels, extremes, invalid
        self.varying: Array = extremes[0] < extremes[1]
        if pixels.dtype.kind == "f" and not self.varying.all():  # NaN has many patterns; 0 has two.
            self.varying = np.not_equal(*band_extremes(as_bits(pixels)))
        self._usable = np.flatnonzero(self.varying & ~bad)

    def replace_missing(self, typical: Array | None, probe: Array) -> Array:
        """Put stand-ins for invalid samples and outliers in a copy. Return their positions."""
        missing, usable, varying = None, self._usable, np.flatnonzero(self.varying)
        if self._invalid is not None and (declared := self._invalid & self.varying).any():
            # Until markers are found too, any valid sample must do as a stand-in.
            missing, valid, spectra = declared, self.varying & ~declared, self.spectra.copy()
            np.copyto(spectra, spectra.take(valid.argmax()) if valid.any() else 0, where=missing)
            self._update(spectra)
        # Good bands go first, since junk in bad ones would hide the gap to their markers.
        for bands in (usable, varying) if len(usable) < len(varying) else (usable,):
            if (markers := find_markers(self.spectra, bands, self._extremes)) is not None:
                missing = markers if missing is None else markers | missing
        if missing is not None:
            self._update(impute(self.spectra, missing, usable, typical))
        if (found := find_spikes(self.spectra, usable, self._extremes, probe)) is not None:
            missing = found & self.varying if missing is None else found & self.varying | missing
            self._update(impute(self.spectra, missing, usable, typical))
        return _no_indices() if missing is None else np.flatnonzero(missing)

    def empty_bands(self, *, surely: bool) -> Array:
        """Whether each band is constant, and holds an invalid value or a marker."""
        empty, constant = np.zeros_like(self.varying), np.flatnonzero(~self.varying)
        if constant.size and self._usable.size:
            others = self._extremes[:, self._usable]
            empty[constant] = far_constants(self.spectra[0, constant], others, surely=surely)
        if self._invalid is not None:
            empty[constant] |= self._invalid[:, constant].all(axis=0)
        return empty

    def _update(self, spectra: Array) -> None:
        self.spectra, self._extremes = spectra, band_extremes(spectra)


def impute(pixels: Array, missing: Array, usable: Array, typical: Array | None) -> Array:
    """A copy of (pixels, bands), with missing samples made from the nearest valid `usable` bands.

    It interpolates standard scores rather than values, so absorption features keep their shape.
    """
    pixel, band = np.divmod(np.flatnonzero(missing), pixels.shape[1])
    stride = max(1, int(len(pixels) * (1 - len(band) / missing.size)) // _SAMPLED_PIXELS) | 1
    sample, valid = pixels[::stride], ~missing[::stride]
    mean, spread = _moments(sample, valid, typical)
    estimate, guides = mean[band], usable[spread[usable] > 0]
    ranks = np.full(pixels.shape[1], -1)
    ranks[guides] = np.arange(len(guides))
    guided = np.flatnonzero(ranks[band] >= 0)
    # Find the valid samples beside each run of gaps. One interpolation then serves all pixels.
    gaps = (line := pixel[guided] * _FAR_APART) + ranks[band[guided]]
    ends = np.diff(gaps, prepend=-2, append=-2) != 1
    beside = np.sort(np.append(gaps[ends[:-1]] - 1, gaps[ends[1:]] + 1))
    row, rank = np.divmod(beside[beside % _FAR_APART < len(guides)], _FAR_APART)
    if (near := guides[rank]).size:
        scores = ((known := pixels[row, near]) - mean[near]) / spread[near]
        scores = np.interp(line + band[guided], row * _FAR_APART + near, scores)
        # A band that hardly varies can give wild scores, so stand-ins keep within the values seen.
        seen = np.append(sample[:, guides][valid[:, guides]], known)
        found = estimate[guided] + spread[band[guided]] * scores
        estimate[guided] = np.clip(found, seen.min(), seen.max())
    pixels = pixels.copy()
    pixels[pixel, band] = convert(estimate, pixels.dtype)
    return pixels


def _moments(sample: Array, valid: Array, typical: Array | None) -> tuple[Array, Array]:
    values, counts = np.where(valid, sample, 0).astype(np.float64), valid.sum(axis=0)
    mean = values.sum(axis=0) / np.maximum(counts, 1)
    deviations = (values - mean) * valid
    spread = np.sqrt(np.einsum("ij,ij->j", deviations, deviations) / np.maximum(counts, 1))
    # A spread that is only the rounding of the mean would give wild scores.
    spread[spread < 1e-12 * np.abs(mean)] = 0
    return mean if typical is None else np.where(counts, mean, typical), spread
