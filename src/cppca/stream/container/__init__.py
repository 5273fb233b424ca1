"""The packets around the coded data, in every format version."""
