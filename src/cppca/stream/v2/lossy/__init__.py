"""Lossy tiles: planes of measurements, transformed in space and quantised."""
