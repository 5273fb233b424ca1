"""The format page's error map and lossy tile, in NumPy. It shares no code with the package."""

import numpy as np

from .aside import Aside
from .coded import Bytes
from .planes import read_planes


def read_error_map(source, h, w):
    """(h, w): the squared error of each pixel's spectrum."""
    tall, wide = 64 // min(8, w), 64 // min(8, h)
    shape = len(range(0, h, tall)), len(range(0, w, wide))
    codes = np.reshape(source.changes(shape[0] * shape[1]), shape)
    errors = np.where(codes > 0, 2.0 ** (codes / 6 - 500), 0)
    return errors[np.arange(h)[:, None] // tall, np.arange(w) // wide]


class LossyTile:
    """`partitions` is the sensor's (h, w) pattern at the tile's place."""

    def __init__(self, payload, partitions, n_bands, n_measurements, dtype):
        source, (h, w), self.dtype = Bytes(payload), partitions.shape, np.dtype(dtype)
        flags, size = source.byte(), self.dtype.itemsize
        self.aside = Aside(source, h * w, n_bands, size)
        self.range = np.frombuffer(source.take(2 * size), dtype) if flags & 1 else None
        self.partitions = partitions + (
            np.reshape(source.changes(h * w), (h, w)) if flags & 2 else 0
        )
        codes = np.array(source.changes(n_measurements))
        self.errors = read_error_map(source, h, w)
        planes, step = read_planes(source, h, w, n_measurements)
        self.values, self.distortion = planes.transpose(1, 2, 0), step**2 * 2 ** (codes / 2)
        self.flagged = np.zeros((h, w, 0))
        if count := len(self.aside.flagged):
            if flags & 4:
                lows, highs = source.unpack("2d")
                units = 2.0 ** (np.array(source.changes(count)) / 8)
                centres = np.array(source.changes(count)) / 16 * units
            else:
                centres, units, lows, highs = np.reshape(source.unpack(f"{4 * count}d"), (4, count))
            planes = read_planes(source, h, w, count)[0].transpose(1, 2, 0)
            self.flagged = np.clip(centres + units * planes, lows, highs)
        assert source.at == len(payload)

    def finish(self, spectra, nodata=None):
        """The tile's samples, from (h, w, bands) estimates of its spectra."""
        whole = self.dtype.kind != "f"
        limits = np.iinfo(self.dtype) if whole else np.finfo(self.dtype)
        spectra = np.clip(
            spectra, *((limits.min, limits.max) if self.range is None else self.range)
        )
        spectra[..., self.aside.flagged] = self.flagged
        samples = (np.rint(spectra) if whole else spectra).astype(self.dtype)
        if nodata is not None:
            value, towards = np.array([nodata, 0 if nodata else 1], self.dtype)
            beside = nodata + (-1 if nodata > 0 else 1) if whole else np.nextafter(value, towards)
            samples[samples == value] = beside
        bits = samples.view(f"u{self.dtype.itemsize}").ravel().tolist()
        self.aside.put_into(bits)
        return np.array(bits, f"u{self.dtype.itemsize}").view(self.dtype).reshape(samples.shape)
