"""What the format page says that a tile sets aside. Samples are kept as their unsigned bits."""


def read_set(source):
    n_runs, members = source.varint(), []
    for gap, length in zip(source.changes(n_runs), source.changes(n_runs), strict=True):
        start = gap + (members[-1] + 1 if members else 0)
        members += range(start, start + length + 1)
    return members


class Aside:
    def __init__(self, source, n_pixels, n_bands, itemsize):
        def samples(count):
            return [value % 256**itemsize for value in source.changes(count)]

        present, self.n_bands = source.byte(), n_bands
        #: By pixel, by band and by position.
        self.fills, self.constants, self.singles, self.flagged = {}, {}, {}, []
        if present & 1:
            spectra, n_runs, labels = samples(source.varint() * n_bands), source.varint(), []
            for label, length in zip(source.changes(n_runs), source.changes(n_runs), strict=True):
                labels += [label] * (length + 1)
            assert len(labels) == n_pixels
            for pixel, label in enumerate(labels):
                if label:
                    self.fills[pixel] = spectra[(label - 1) * n_bands : label * n_bands]
        if present & 2:
            bands = read_set(source)
            self.constants = dict(zip(bands, samples(len(bands)), strict=True))
        if present & 4:
            width, members = source.varint(), read_set(source)
            height = n_pixels * n_bands // width
            positions = [member % height * width + member // height for member in members]
            self.singles = dict(zip(positions, samples(len(members)), strict=True))
        if present & 8:
            self.flagged = read_set(source)

    def put_into(self, bits):
        """`bits` lists the tile's samples in the order (rows, cols, bands)."""
        n_bands = self.n_bands
        for band, value in self.constants.items():
            bits[band::n_bands] = [value] * (len(bits) // n_bands)
        for pixel, fill in self.fills.items():
            bits[pixel * n_bands : (pixel + 1) * n_bands] = fill
        for position, value in self.singles.items():
            bits[position] = value
