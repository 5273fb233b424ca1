"""The default decoder: a Gaussian fitted to the measurements, and its Wiener filter."""
