"""Encoding line by line, in one pass, as a push-broom sensor must."""
