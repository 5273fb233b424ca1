"""Entropy coding: rANS with fixed tables, plain bits, and short series of integers."""
