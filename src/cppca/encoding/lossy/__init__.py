"""The encoder's choices for a stream with a size, an SNR or a subrate."""
