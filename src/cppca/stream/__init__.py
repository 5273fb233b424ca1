"""Quantisation, entropy coding and the .cppca container. docs/format.md specifies them."""
