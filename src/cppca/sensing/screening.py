"""Values that must not be projected, set aside so that they come back exactly.

One NaN or −9999 would spread over every measurement of its pixel and ruin the covariance.
"""

from dataclasses import dataclass, field

import numpy as np

from cppca.arrays import Array
from cppca.sensing.moments import Moments
from cppca.sensing.partitions import convert

MAX_FILLS = 8
# Floats this large are markers such as −3.4e38, declared or not, and their squares overflow.
_HUGE = 1e30
_FEWEST_REPEATS = 8
_PROBE_BANDS = 8
_GLIMPSE = 512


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
    #: Other invalid samples, as pixel × bands + band, and their values.
    positions: Array = field(default_factory=_no_indices)
    samples: Array = field(default_factory=_no_indices)
    #: Bands flagged bad, which travel beside the measurements, and their (pixels, bands) values.
    flagged_bands: Array = field(default_factory=_no_indices)
    flagged: Array = field(default_factory=_no_indices)
    #: The least and the greatest of the other samples, if known.
    limits: tuple[float, float] | None = None

    def scenery(self, n_bands: int) -> Moments:
        """The pixels whose fill looks like a spectrum, not a marker. Invalid samples count as 0."""
        total = Moments(0, np.zeros(n_bands), np.zeros(n_bands))
        for label, fill in enumerate(self.fills, start=1):
            valid = ~invalid(fill, None)
            if np.unique(fill[valid]).size > 1:
                count = int(np.count_nonzero(self.labels == label))
                total += Moments(count, np.where(valid, fill, 0).astype(float), np.zeros(n_bands))
        return total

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


def invalid(values: Array, nodata: float | None) -> Array:
    """True where a sample is no-data, NaN, infinite or a huge marker."""
    if values.dtype.kind != "f":
        return np.zeros(values.shape, bool) if nodata is None else np.equal(values, nodata)
    mask: Array = ~(np.abs(values) <= min(_HUGE, float(np.finfo(values.dtype).max)))
    if nodata is not None:
        mask |= values == nodata
    return mask


def screen(
    block: Array,
    nodata: float | None,
    bad_bands: Array,
    typical: Array | None = None,
    *,
    marked: Array | None = None,
) -> tuple[Array, SetAside]:
    """Split (rows, cols, bands) into spectra that are safe to project and what is set aside.

    The spectra are (pixels, bands) in the stored type; those of fill pixels mean nothing. A
    band with no valid sample takes its value from the `typical` spectrum, and a bad band is 0.
    `marked`, which broadcasts to the block, is true at further invalid samples.
    """
    _, n_columns, n_bands = block.shape
    pixels = np.ascontiguousarray(block).reshape(-1, n_bands)
    bits = pixels.view(f"u{pixels.itemsize}")
    missing = invalid(pixels, nodata) if may_be_invalid(pixels, nodata) else None
    if marked is not None and marked.any():
        marks = np.broadcast_to(marked, block.shape).reshape(pixels.shape)
        missing = marks.copy() if missing is None else missing | marks
    owners, labels = _find_fills(bits, n_columns, missing)
    sensed = np.flatnonzero(labels == 0)
    constant = _constant_bands(bits, sensed)
    constants = pixels[sensed[:1]][:, constant].ravel()
    flagged_bands = np.setdiff1d(bad_bands, constant) if sensed.size else _no_indices()

    clean, positions = pixels, _no_indices()
    if missing is not None:
        for label, owner in enumerate(owners, start=1):
            members = labels == label
            missing[members] = bits[members] != bits[owner]
        empty = constant[missing[:, constant][sensed].all(axis=0)]
        if empty.size:
            missing[np.ix_(labels == 0, empty)] = False
        positions = np.flatnonzero(missing)
        if empty.size or positions.size:
            clean = pixels.copy()
            clean[:, empty] = 0 if typical is None else convert(typical[empty], clean.dtype)
            _impute(clean, missing, sensed, np.union1d(constant, bad_bands))
    flagged = clean[:, flagged_bands]
    if flagged_bands.size:
        flagged[labels > 0] = flagged[sensed[0]]
    if bad_bands.size:
        clean = clean.copy() if clean is pixels else clean
        clean[:, bad_bands] = 0
    return clean, SetAside(
        fills=pixels[owners],
        labels=labels if owners else _no_indices(),
        constant_bands=constant,
        constants=constants,
        positions=positions,
        samples=pixels.ravel()[positions],
        flagged_bands=flagged_bands,
        flagged=flagged.astype(np.float64),
    )


def may_be_invalid(pixels: Array, nodata: float | None) -> bool:
    """A quick look at the range, which clears most strips."""
    if pixels.dtype.kind != "f" and nodata is None:
        return False
    low, high = pixels.min().item(), pixels.max().item()
    return not (low >= -_HUGE and high <= _HUGE) or (nodata is not None and low <= nodata <= high)


def _find_fills(bits: Array, n_columns: int, missing: Array | None) -> tuple[list[int], Array]:
    """One pixel of each fill spectrum, and every pixel's label."""
    n_pixels, n_bands = bits.shape
    labels = np.zeros(n_pixels, np.uint8)
    owners: list[int] = []
    if missing is not None and (void := np.flatnonzero(missing.all(axis=1))).size:
        owners.append(int(void[0]))
        labels[void] = 1

    # Resampled scenes repeat every spectrum a few times, and few bands repeat by chance.
    many_bands = n_bands >= _PROBE_BANDS
    fewest = max(_FEWEST_REPEATS, 0 if many_bands else n_pixels // 20)
    for suspect in _suspects(bits, n_columns, many_bands):
        if labels[suspect] or len(owners) == MAX_FILLS:
            continue
        spectrum = bits[suspect]
        members = np.flatnonzero((bits[:, n_bands // 2] == spectrum[n_bands // 2]) & (labels == 0))
        members = members[(bits[members] == spectrum).all(axis=1)]
        at_edge = np.isin(members % n_columns, (0, n_columns - 1)).any()
        repeated = len(members) >= fewest and (at_edge or len(members) >= n_pixels // 50)
        if repeated or (many_bands and (spectrum == spectrum[0]).all()):
            owners.append(int(suspect))
            labels[members] = len(owners)
    return owners, labels


def _suspects(bits: Array, n_columns: int, many_bands: bool) -> Array:
    """Pixels that may hold fill: those that recur in a glimpse of the strip, and level ones."""
    n_pixels, n_bands = bits.shape
    probes = np.arange(_PROBE_BANDS) * (n_bands - 1) // (_PROBE_BANDS - 1)
    seen = np.zeros(n_pixels, bool)
    seen[:: n_pixels // _GLIMPSE | 1] = seen[::n_columns] = seen[n_columns - 1 :: n_columns] = True
    glimpse = np.flatnonzero(seen)
    factors = np.uint64(0x9E3779B97F4A7C15) ** np.arange(_PROBE_BANDS, dtype=np.uint64)
    keys = bits[glimpse[:, None], probes] @ factors
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    usual = len(glimpse) / len(counts) if len(counts) > MAX_FILLS else 0
    common = np.argsort(-counts, kind="stable")[:MAX_FILLS]
    suspects: Array = glimpse[firsts[common[counts[common] >= 4 * max(1, usual)]]]
    if many_bands:
        level = np.flatnonzero(bits[:, 0] == bits[:, -1])
        level = level[(bits[level[:, None], probes] == bits[level, :1]).all(axis=1)]
        firsts = np.unique(bits[level, 0], return_index=True)[1]
        suspects = np.concatenate([suspects, level[firsts[:MAX_FILLS]]])
    return suspects


def _constant_bands(bits: Array, sensed: Array) -> Array:
    if not sensed.size:
        return _no_indices()
    first = bits[sensed[0]]
    glimpse = bits[sensed[:: max(1, len(sensed) // 16)]]
    bands = np.flatnonzero((glimpse == first).all(axis=0))
    constant: Array = bands[(bits[:, bands][sensed] == first[bands]).all(axis=0)]
    return constant


def _impute(pixels: Array, missing: Array, sensed: Array, unusable: Array) -> None:
    """Replace missing samples by what the pixel's nearest valid bands suggest.

    It interpolates standard scores rather than values, so absorption features keep their shape.
    """
    damaged = sensed[np.count_nonzero(missing, axis=1)[sensed] > 0]
    if not damaged.size:
        return
    glimpse = sensed[:: max(1, len(sensed) // 512)]
    valid = ~missing[glimpse]
    values = np.where(valid, pixels[glimpse], 0).astype(np.float64)
    counts = np.maximum(valid.sum(axis=0), 1)
    mean = values.sum(axis=0) / counts
    spread = np.sqrt((((values - mean) * valid) ** 2).sum(axis=0) / counts)

    gaps = missing[damaged]
    usable = ~gaps & (spread > 0)
    usable[:, unusable] = False
    n_bands = pixels.shape[1]
    bands = np.arange(n_bands, dtype=np.int16)
    pixel, band = np.nonzero(gaps)
    below = np.maximum.accumulate(np.where(usable, bands, -1), axis=1)[pixel, band]
    above = np.minimum.accumulate(np.where(usable, bands, n_bands)[:, ::-1], axis=1)
    pixel, above = damaged[pixel], above[pixel, n_bands - 1 - band]
    score, total = np.zeros((2, len(band)))
    for source in (below, above):
        found = np.flatnonzero((source >= 0) & (source < n_bands))
        near = source[found]
        weight = 1 / np.abs(near - band[found])
        score[found] += weight * (pixels[pixel[found], near] - mean[near]) / spread[near]
        total[found] += weight
    estimate = mean[band] + spread[band] * score / np.where(total > 0, total, 1)
    pixels[pixel, band] = convert(estimate, pixels.dtype)


def _neighbour(nodata: float, dtype: np.dtype[np.generic]) -> float:
    """The value next to `nodata`, towards zero."""
    if dtype.kind == "f":
        towards = np.array([nodata, 0 if nodata else 1], dtype)
        return float(np.nextafter(towards[0], towards[1]))
    return int(nodata) + (-1 if nodata > 0 else 1)
