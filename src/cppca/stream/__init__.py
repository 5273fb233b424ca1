"""Quantisation, entropy coding and the .cppca container. docs/format/ specifies them."""
