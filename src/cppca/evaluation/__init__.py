"""Measures of quality, reports, the paper's experiment and a synthetic scene."""
