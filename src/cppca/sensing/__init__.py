"""The sensor side: matrices, the partition pattern, projection and priors. NumPy only."""
