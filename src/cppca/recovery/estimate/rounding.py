"""What rounding to integers, and clipping to their range, make of an error."""

import math

# Real errors are larger in some samples than in others. These shares of the samples have these
# multiples of the mean square.
_MIXTURE = ((0.9, 0.4), (0.1, 6.4))
# No mixture of normal errors grows by more than this factor when it is rounded.
_MOST_GROWTH = 1.4
# Errors that are all under ½ vanish. They may have a mean square of about this, and they leave at
# least this share of the likely error, unless normal errors would leave less.
_VANISHING, _LEAST_SHARE = 1 / 8, 0.1
# The share of the error that clipping takes if every sample lies at a limit: usual, and most.
_CLIPPED, _MOST_CLIPPED = 0.7, 0.85


def rounded_errors(
    likely: float, least: float, most: float, n_samples: float, extremity: float
) -> tuple[float, float, float]:
    """A summed squared error and its bounds, once the samples are rounded and clipped.

    `extremity` is the samples' variance as a share of the largest that their mean and type allow.
    """
    likely = n_samples * sum(
        share * _normal(times * likely / n_samples) for share, times in _MIXTURE
    )
    scant = min(_LEAST_SHARE * likely, n_samples * _normal(least / n_samples))
    least = max(least - _VANISHING * n_samples, scant)
    most = max(likely, min(_MOST_GROWTH * most, most + n_samples / 12))
    piled = min(1.0, extremity) ** 2
    errors = likely * (1 - _CLIPPED * piled), min(likely, least) * (1 - _MOST_CLIPPED * piled), most
    # Integers that are off by less than 1 altogether are not off at all.
    likely, least, most = (error if error > 0.5 else 0.0 for error in errors)
    return likely, least, most


def _normal(variance: float) -> float:
    """The mean square of a normal error of this variance once it is rounded."""
    if variance > 0.5:
        return variance + 1 / 12
    scale = math.sqrt(2 * variance) or math.ulp(1)
    return sum((2 * step - 1) * math.erfc((step - 0.5) / scale) for step in range(1, 6))
