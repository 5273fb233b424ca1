"""A bit budget that holds after every line, for an encoder that cannot look ahead."""

from collections.abc import Callable

from cppca.encoding.strip_encoder import Outcome
from cppca.errors import TargetError
from cppca.stream.packets import HEADER_SIZE
from cppca.stream.writer import END_SIZE

MAX_STEP = 1e30
_MOST_TRIALS, _MOST_RESCUES = 8, 56


class Budget:
    """The bytes that a stream may still spend.

    The allowance for headers is a loan: strips pay it back, so that later frames can draw on it.
    """

    def __init__(self, bits_per_sample: float, allowance: int) -> None:
        self.bits_per_sample, self._allowance = bits_per_sample, allowance
        #: With the closing packets already paid for.
        self._credit = float(allowance - END_SIZE)

    def spare(self, n_samples: int) -> float:
        """What a new basis may take before a strip of this size."""
        return self._credit + self._share(n_samples) / 2

    def spend(self, n_bytes: int) -> None:
        self._credit -= n_bytes

    def fit(
        self,
        code: Callable[[float], tuple[bytes, Outcome]],
        coded: tuple[bytes, Outcome],
        n_samples: int,
        finest: float,
    ) -> tuple[bytes, Outcome]:
        """Move a strip's step until it takes about its share, and never more than there is."""
        share = self._share(n_samples)
        most = self._credit + share
        owed = min(max(self._allowance - self._credit, -share / 4), share / 12)
        target = min(share - owed, 0.98 * most)
        # At high rates the size changes ever less with the step.
        stride = 1.2 if self.bits_per_sample < 2 else 3
        for trial in range(_MOST_TRIALS + _MOST_RESCUES):
            outcome, urgent = coded[1], trial >= _MOST_TRIALS
            size = outcome.size + HEADER_SIZE
            exact = size < target and (outcome.step <= finest or not outcome.error)
            if size <= most and (0.9 * target <= size <= 1.06 * target or exact or urgent):
                self._credit = most - size
                return coded
            factor = 4.0 if urgent else min(max((size / max(target, 1)) ** stride, 0.1), 10)
            coded = code(min(max(outcome.step * factor, finest), MAX_STEP))
        raise TargetError(
            f"The masks and headers of these lines alone take {size:,} bytes, which is over the "
            f"budget; it needs {8 * size / n_samples:.3g} bits per sample here."
        )

    def _share(self, n_samples: int) -> float:
        return self.bits_per_sample * n_samples / 8
