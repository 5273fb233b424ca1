"""Exact tiles: every sample comes back within a bound, or bit for bit."""
