"""ENVI: a text header beside a file of raw samples."""
