"""Exact coding: every sample comes back within a bound, or bit for bit."""

from cppca.stream.v2.bounded.parameters import Predictor
from cppca.stream.v2.bounded.samples import pack_samples, unpack_samples

__all__ = ["Predictor", "pack_samples", "unpack_samples"]
