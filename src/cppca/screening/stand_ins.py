"""Stand-ins for missing samples, so that the rest of their pixels can be projected."""

import numpy as np

from cppca.arrays import Array, convert

# Valid samples that give each band's mean and spread: enough for 6% of the spread.
_SAMPLED_PIXELS = 256


def impute(pixels: Array, missing: Array, usable: Array, typical: Array | None) -> Array:
    """A copy of (pixels, bands), with missing samples made from the nearest valid `usable` bands.

    It interpolates standard scores rather than values, so absorption features keep their shape.
    """
    pixel, band = np.divmod(np.flatnonzero(missing), pixels.shape[1])
    stride = max(1, int(len(pixels) * (1 - len(band) / missing.size)) // _SAMPLED_PIXELS) | 1
    sample, valid = pixels[::stride], ~missing[::stride]
    mean, spread = _moments(sample, valid, typical)
    estimate = mean[band]
    guides = usable[spread[usable] > 0]
    ranks = np.full(pixels.shape[1], -1)
    ranks[guides] = np.arange(len(guides))
    guided = np.flatnonzero(ranks[band] >= 0)
    row, place = pixel[guided], band[guided]
    score, total = np.zeros((2, len(guided)))
    # A band that hardly varies can give wild scores, so stand-ins keep within the values seen.
    seen = np.append(sample[:, guides][valid[:, guides]], mean[guides[:1]])
    low, high = seen.min(initial=np.inf), seen.max(initial=-np.inf)
    for source in _beside_runs(row, ranks[place], len(guides)):
        near = guides.take(source, mode="clip")
        found = (source >= 0) & (source < len(guides))
        weight = found / np.maximum(np.abs(near - place), 1)
        values = np.where(found, pixels[row, near], mean[near])
        low, high = np.minimum(low, values), np.maximum(high, values)
        score += weight * (values - mean[near]) / spread[near]
        total += weight
    estimate[guided] += spread[place] * score / np.where(total > 0, total, 1)
    estimate[guided] = np.clip(estimate[guided], low, high)
    pixels = pixels.copy()
    pixels[pixel, band] = convert(estimate, pixels.dtype)
    return pixels


def _moments(sample: Array, valid: Array, typical: Array | None) -> tuple[Array, Array]:
    values = np.where(valid, sample, 0).astype(np.float64)
    counts = valid.sum(axis=0)
    mean = values.sum(axis=0) / np.maximum(counts, 1)
    deviations = (values - mean) * valid
    spread = np.sqrt(np.einsum("ij,ij->j", deviations, deviations) / np.maximum(counts, 1))
    # A spread that is only the rounding of the mean would give wild scores.
    spread[spread < 1e-12 * np.abs(mean)] = 0
    return mean if typical is None else np.where(counts, mean, typical), spread


def _beside_runs(row: Array, rank: Array, n_ranks: int) -> tuple[Array, Array]:
    """For each of some sorted places, the ranks just before and just after its run."""
    starts = np.diff(row * (n_ranks + 1) + rank, prepend=-2) != 1
    run = np.cumsum(starts) - 1
    return rank[starts][run] - 1, rank[np.roll(starts, -1)][run] + 1
