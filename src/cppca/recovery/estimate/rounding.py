"""What rounding to integers, and clipping to their range, make of an error."""

import math

# No mixture of normal errors grows by more than this factor when it is rounded.
_MOST_GROWTH = 1.4
# Errors that are all under ½ vanish. They may have a mean square of about this, and they leave at
# least this share of the likely error, unless normal errors would leave less.
_VANISHING, _LEAST_SHARE = 1 / 8, 0.1
# Tuned: the usual and the largest share that clipping takes, if every sample lies at a limit.
_CLIPPED, _MOST_CLIPPED = 0.7, 0.85


def rounded_errors(
    likely: float, least: float, most: float, n_samples: float, extremity: float
) -> tuple[float, float, float]:
    """A summed squared error and its bounds, once the samples are rounded and clipped.

    `extremity` is the samples' variance as a share of the largest that their mean and type allow.
    """
    likely = n_samples * _rounded_laplace(likely / n_samples)
    if_normal = n_samples * math.erfc(math.sqrt(n_samples / (8 * least))) if least else 0.0
    least = max(least - _VANISHING * n_samples, min(_LEAST_SHARE * likely, if_normal))
    most = max(likely, min(_MOST_GROWTH * most, most + n_samples / 12))
    piled = min(1.0, extremity) ** 2
    errors = likely * (1 - _CLIPPED * piled), min(likely, least) * (1 - _MOST_CLIPPED * piled), most
    # Integers that are off by less than 1 altogether are not off at all.
    likely, least, most = (error if error > 0.5 else 0.0 for error in errors)
    return likely, least, most


def _rounded_laplace(variance: float) -> float:
    """The mean square of rounded errors. Real ones have long tails, like Laplace's distribution."""
    rate = math.sqrt(2 / variance) if variance > 0 else math.inf
    return math.exp(-rate / 2) * (1 + math.exp(-rate)) / math.expm1(-rate) ** 2
