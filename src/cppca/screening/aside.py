"""Values that must not be projected, set aside so that they come back exactly.

One NaN or −9999 would spread over every measurement of its pixel and ruin the covariance.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from cppca.arrays import Array, as_bits, convert
from cppca.screening.extremes import band_extremes, varying_bands
from cppca.screening.fill import Fills
from cppca.screening.markers import far_constants, far_values
from cppca.screening.outliers import find_spikes, probe_pixels
from cppca.screening.stand_ins import impute

MAX_FILLS = 8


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

    def restore(self, pixels: Array, nodata: float | None) -> None:
        """Put everything back into decoded (pixels, bands), and move valid samples off `nodata`."""
        if self.limits is not None:
            low, high = np.array(self.limits, pixels.dtype)
            np.clip(pixels, low, high, out=pixels)
        if self.flagged_bands.size:
            pixels[:, self.flagged_bands] = convert(self.flagged, pixels.dtype)
        if nodata is not None and (clashes := pixels == nodata).any():
            pixels[clashes] = _neighbour(nodata, pixels.dtype)
        pixels[:, self.constant_bands] = self.constants
        for label, fill in enumerate(self.fills, start=1):
            pixels[self.labels == label] = fill
        pixels[np.divmod(self.positions, pixels.shape[1])] = self.samples


def screen(
    block: Array,
    invalid: Array | None,
    bad_bands: Array | None = None,
    typical: Array | None = None,
    *,
    outliers: bool = True,
) -> tuple[Array, SetAside]:
    """Split (rows, cols, bands) into spectra that are safe to project and what is set aside.

    The spectra are (pixels, bands) in the stored type; those of fill pixels mean nothing. A
    band with no valid sample takes its value from the `typical` spectrum, and a bad band is 0.
    `invalid` is the block's `Validity.invalid_mask`. With `outliers=False` there is no search for
    spikes, which an exact coder can code as they are; undeclared markers are still set aside.
    """
    bad_bands = _no_indices() if bad_bands is None else bad_bands
    n_rows, n_columns, n_bands = block.shape
    pixels = np.ascontiguousarray(block).reshape(-1, n_bands)
    extremes = band_extremes(pixels)  # First, since it brings the strip into cache.
    fills = Fills(pixels, n_columns, MAX_FILLS)
    marks = None if invalid is None else invalid.reshape(pixels.shape)
    probe = probe_pixels(n_rows, n_columns) if outliers else _no_indices()
    good = np.ones(n_bands, bool)
    good[bad_bands.astype(int)] = False
    examine = partial(_Scene, pixels, extremes, fills.labels, marks, probe, good, typical)
    scene = examine()
    if scene.void.size:
        fills.include(scene.void)
        scene = examine()

    clean = scene.spectra
    if fills.spectra:
        clean = pixels.copy() if scene.changed else pixels
        if scene.changed:
            clean[scene.sensed] = scene.spectra
    flagged_bands = np.flatnonzero(~good & scene.varying)
    flagged = clean[:, flagged_bands]
    if flagged_bands.size:
        flagged[fills.labels > 0] = flagged[scene.sensed[0]]
    if bad_bands.size:
        clean = clean.copy() if clean is pixels else clean
        clean[:, bad_bands] = 0
    positions = scene.positions
    if fills.strays.size:
        stray, band = np.nonzero(as_bits(pixels[fills.strays]))
        positions = np.sort(np.append(positions, fills.strays[stray] * n_bands + band))
    return clean, SetAside(
        fills=np.array(fills.spectra, pixels.dtype).reshape(-1, n_bands),
        labels=fills.labels if fills.spectra else _no_indices(),
        constant_bands=scene.constant,
        constants=pixels[scene.sensed[:1]][:, scene.constant].ravel(),
        positions=positions,
        samples=pixels.take(positions),
        flagged_bands=flagged_bands,
        flagged=flagged.astype(np.float64),
    )


class _Scene:
    """The pixels that are not fill, with stand-ins for their invalid samples and outliers."""

    def __init__(
        self,
        pixels: Array,
        extremes: tuple[Array, Array],
        labels: Array,
        marks: Array | None,
        probe: Array,
        good: Array,
        typical: Array | None,
    ) -> None:
        self.sensed = np.flatnonzero(labels == 0)
        self.spectra, self.changed = pixels, False
        self.varying = np.zeros(len(good), bool)
        #: The constant bands, the positions of missing samples, and the pixels with no others.
        self.constant = self.positions = self.void = _no_indices()
        if not self.sensed.size:
            return
        if len(self.sensed) < len(pixels):
            self.spectra = pixels.take(self.sensed, axis=0)
            marks = None if marks is None else marks[self.sensed]
            probe = np.minimum(np.searchsorted(self.sensed, probe), len(self.sensed) - 1)
            extremes = band_extremes(self.spectra)
        self._extremes = extremes
        self.varying = varying_bands(self.spectra, *self._extremes)
        self.constant = np.flatnonzero(~self.varying)
        self._usable, self._typical = np.flatnonzero(self.varying & good), typical
        self._missing: Array | None = None
        if self.varying.any():
            self._find_invalid(marks)
            self._find_outliers(probe)
        if self.constant.size:
            self._replace_empty_bands(marks)
        if self._missing is not None:
            pixel, band = np.divmod(np.flatnonzero(self._missing), len(good))
            self.positions = self.sensed[pixel] * len(good) + band
            self.void = self.sensed[np.flatnonzero(np.bincount(pixel) == self.varying.sum())]

    def _find_invalid(self, marks: Array | None) -> None:
        if marks is not None and (missing := marks & self.varying).any():
            # Until far values are found too, any valid one must do as a stand-in.
            valid = self.varying & ~missing
            stand_in = self.spectra.take(valid.argmax()) if valid.any() else 0
            np.copyto(self._writable(), stand_in, where=missing)
            self._missing, self._extremes = missing, band_extremes(self.spectra)

    def _find_outliers(self, probe: Array) -> None:
        # Junk in bad bands would hide the gap to a marker in good ones.
        varying = np.flatnonzero(self.varying)
        for bands in (self._usable, varying) if len(varying) > len(self._usable) else (varying,):
            if bands.size and (far := far_values(self.spectra, bands, *self._extremes)) is not None:
                self._add(far)
        if self._missing is not None:
            self._impute(self._missing)
        if not probe.size:
            return
        if (spikes := find_spikes(self.spectra, self._usable, *self._extremes, probe)) is not None:
            self._impute(self._add(spikes & self.varying))

    def _replace_empty_bands(self, marks: Array | None) -> None:
        constants, typical = self.spectra[0, self.constant], self._typical
        empty = np.zeros(len(constants), bool)
        if marks is not None:
            empty |= marks[:, self.constant].all(axis=0)
        if empty.all() and not self.varying.any():
            self.void = self.sensed
        if self._usable.size:
            empty |= far_constants(
                constants, np.array(self._extremes)[:, self._usable], surely=typical is None
            )
        if (bands := self.constant[empty]).size:
            stand_ins = 0 if typical is None else convert(typical[bands], constants.dtype)
            self._writable()[:, bands] = stand_ins

    def _add(self, missing: Array) -> Array:
        self._missing = missing if self._missing is None else self._missing | missing
        return self._missing

    def _impute(self, missing: Array) -> None:
        impute(self._writable(), missing, self._usable, self._typical)
        self._extremes = band_extremes(self.spectra)

    def _writable(self) -> Array:
        if not self.changed:
            self.spectra, self.changed = self.spectra.copy(), True
        return self.spectra


def _neighbour(nodata: float, dtype: np.dtype[np.generic]) -> float:
    """The value next to `nodata`, towards zero."""
    if dtype.kind == "f":
        towards = np.array([nodata, 0 if nodata else 1], dtype)
        return float(np.nextafter(towards[0], towards[1]))
    return int(nodata) + (-1 if nodata > 0 else 1)
