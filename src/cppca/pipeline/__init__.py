"""Strips through sensing, the stream and the decoders, on threads or on Dask."""
