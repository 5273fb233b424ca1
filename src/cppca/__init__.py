"""Compressive hyperspectral imaging."""
