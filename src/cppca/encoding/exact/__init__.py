"""The encoder's choices for a lossless or bounded stream."""
