"""The adaptive decoder: what one Gaussian for all pixels, each on its own, leaves unused."""
