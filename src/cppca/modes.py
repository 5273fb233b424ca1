"""The four modes of a stream, and what each promises."""

from enum import StrEnum
from typing import NamedTuple, TypeAlias

from cppca.arrays import Array
from cppca.quality import RecordedQuality


class Mode(StrEnum):
    LOSSLESS = "lossless"
    BOUNDED = "bounded"
    #: Lossy, with every band, along axes that are learned from the cube.
    TRANSFORM = "transform"
    #: Lossy, from measurements that do not fix a spectrum, so that a decoder must fit a model.
    COMPRESSIVE = "compressive"

    @property
    def exact(self) -> bool:
        """Whether tiles hold samples, each within a bound that may be 0."""
        return self in (Mode.LOSSLESS, Mode.BOUNDED)


class LevelBound(NamedTuple):
    """A bound that follows each sample's level: a percentage of it, or if that is 0, its noise."""

    percent: float = 0.0


#: A number for each band, in stored units, or a rule.
Bounds: TypeAlias = Array | LevelBound


def exact_mode(bounds: Bounds) -> Mode:
    return Mode.BOUNDED if isinstance(bounds, LevelBound) or bounds.any() else Mode.LOSSLESS


class Coding(NamedTuple):
    """What a stream's samples can be trusted to be."""

    mode: Mode
    #: In an exact mode.
    bounds: Bounds | None = None
    quality: RecordedQuality | None = None

    @property
    def lossless(self) -> bool:
        """A lossy mode too may turn out to lose nothing."""
        if self.mode.exact or self.quality is None:
            return self.mode is Mode.LOSSLESS
        return not self.quality.max_error

    @property
    def description(self) -> str:
        """In a few words."""
        if self.lossless:
            return "lossless"
        if self.mode.exact:
            return f"every sample within {self._bound}"
        return f"lossy, SNR {self.quality.snr:.2f} dB" if self.quality else "lossy"

    @property
    def guarantee(self) -> str:
        """In a sentence."""
        if self.lossless:
            return "Every sample comes back bit for bit."
        if self.mode.exact:
            return f"Every sample comes back within {self._bound}."
        return "Lossy, with no bound on any one sample."

    @property
    def _bound(self) -> str:
        assert self.bounds is not None
        if isinstance(self.bounds, LevelBound):
            percent = self.bounds.percent
            return f"{percent:.15g}% of its own magnitude" if percent else "the noise at its level"
        least, most = self.bounds.min(), self.bounds.max()
        return f"its band's bound, from {least:g} to {most:g}" if least < most else f"{most:.15g}"
