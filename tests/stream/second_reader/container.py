"""The format page's packets, setups and companion arrays. It shares no code with the package."""

import io
import json
import math
import zlib

import numpy as np
from PIL import Image

from .basis import gram_schmidt, read_basis
from .coded import Bytes
from .designs import DESIGNS
from .exact import Predictor, read_tile, short_floats
from .tiles import LossyTile, read_error_map


def section(source):
    data = source.take(*source.unpack("I"))
    return zlib.decompress(data) if data else b""


def packets(data):
    """Each packet's header, kind, fields a to e, and payload."""
    source, identities = Bytes(data), set()
    while source.at < len(data):
        header = source.take(41)
        magic, version, kind, identity, *fields, length, checksum, own = Bytes(header).unpack(
            "5sBcIIIHIIIII"
        )
        payload = source.take(length)
        identities.add(identity)
        assert (magic, version, len(identities)) == (b"CPPCA", version, 1) and version in (2, 3)
        assert (zlib.crc32(header[:37]), zlib.crc32(payload)) == (own, checksum)
        yield header, kind, fields, payload


class Setup:
    def __init__(self, payload, every=()):
        source = Bytes(payload)
        self.n_rows, self.n_columns, self.n_bands, code, flags = source.unpack("IIH2sB")
        self.code, self.flat, self.exact = code.decode(), flags & 1, flags & 2
        metadata, _, companions = section(source).decode().partition("\n")
        self.metadata, self.companions = (
            json.loads(metadata or "{}"),
            json.loads(companions or "[]"),
        )
        self.nodata = float(self.metadata["nodata"]) if "nodata" in self.metadata else None
        self.tables = self.read_tables(source, every) if flags & 4 else None
        if self.exact:
            self.predictor = Predictor(source, self.n_bands, self.code)
        else:
            self.read_sensor(source)
        assert source.at == len(payload)

    def read_tables(self, source, every):
        (identity,), integers = source.unpack("I"), np.zeros((self.n_columns, 2, self.n_bands))
        q, u, dark, gain, level = (np.array(short_floats(source, self.n_bands)) for _ in range(5))
        for _, kind, (a, _, _, d, e), payload in every:
            if (kind, a) == (b"T", identity):
                integers.flat[d : d + e] = Bytes(payload).changes(e)
        j, i = integers.swapaxes(0, 1)
        return np.array([np.clip(gain + i * u, 1 / 8, 8), dark + j * q - i * u * level])

    def read_sensor(self, source):
        k, j, self.shift, n_learned, design, custom, weighted, seed, noise = source.unpack(
            "HIIHB2sBQd"
        )
        n, arrays = self.n_bands, Bytes(section(source))
        self.weights = np.array(arrays.unpack(f"{n}f")) if weighted else np.ones(n)
        learned = [source.changes(n) for _ in range(n_learned)]
        if custom == bytes(2):
            rows = [learned + DESIGNS[design](seed, p, k - n_learned, n) for p in range(j)]
        else:
            entries = arrays.take(j * n * k * int(custom[1:]))
            rows = np.frombuffer(entries, "<" + custom.decode()).reshape(j, n, k).mT
            n_learned = int(np.argmin((rows == rows[0]).all(axis=(0, 2))))
        self.invertible = k == n and not noise
        sensors = [gram_schmidt(np.array(directions, float)) for directions in rows]
        self.offset, self.matrices = read_basis(source, sensors, n_learned, self.invertible)

    def samples(self, payload, h, columns):
        source, w = Bytes(payload), len(columns)
        tables = None if self.tables is None else self.tables[:, columns]
        if not self.predictor.lossless:
            read_error_map(source, h, w)
        nodata = self.nodata if self.nodata is None or self.code[0] == "f" else int(self.nodata)
        data = read_tile(payload[source.at :], self.predictor, h, w, nodata, tables)
        return np.frombuffer(data, "<" + self.code).reshape(h, w, -1)

    def tile(self, payload, rows, columns):
        j, n, k = self.matrices.shape
        pattern = (np.array(columns) + self.shift * np.array(rows)[:, None]) % j
        return LossyTile(payload, pattern, n, k, "<" + self.code)


class Stream:
    """`samples` is the cube, unless it takes a decoder. `values` are each pixel's measurements,
    taken back to the bands, and `figures` those of the end packet."""

    def __init__(self, data):
        every = list(packets(data))
        pieces = {}
        for _, kind, (checksum, _, _, start, _), payload in every:
            if kind == b"S":
                pieces.setdefault(checksum, {})[start] = payload
        payloads = {
            key: b"".join(part for _, part in sorted(found.items()))
            for key, found in pieces.items()
        }
        assert all(zlib.crc32(payload) == key for key, payload in payloads.items())
        setups = {key: Setup(payload, every) for key, payload in payloads.items()}
        self.setup = first = next(iter(setups.values()))
        shape = self.read_end(every, len(data)), first.n_columns, first.n_bands
        self.samples, self.values = np.zeros(shape, first.code), np.zeros(shape)
        parts, self.overview = {}, None
        for _, kind, (a, b, c, d, e), payload in every:
            if kind == b"C":
                parts.setdefault(a, []).append((c, payload))
            elif kind == b"V":
                self.overview = read_overview(Bytes(payload), payload)
            elif kind == b"R":
                self.read_tile(setups[a], payload, range(b, b + c), range(d, d + e))
        self.companions = {
            name: np.concatenate([read_part(*part, code, shape) for part in parts[number]])
            for number, (name, code, shape, _, _) in enumerate(first.companions)
        }

    def read_end(self, every, size):
        *earlier, (_, kind, fields, payload) = every
        n_bytes, digest, index_size, *self.figures = Bytes(payload).unpack("QIIffdHf")
        headers = [packet[0] for packet in earlier]
        assert (kind, n_bytes) == (b"E", size - 79)
        self.checksum = fields[3] if fields[4] else None
        origin = earlier[0][3] if earlier[0][1] == b"O" else b""
        self.source, *self.left_out = origin.decode().split("\0")
        assert digest == zlib.crc32(b"".join(header[37:] for header in headers))
        if index_size:
            assert (earlier[-1][1], earlier[-1][3]) == (b"I", b"".join(headers[:-1]))
            assert index_size == 41 * len(headers)
        return fields[1]

    def read_tile(self, setup, payload, rows, columns):
        place = np.ix_(rows, columns)
        if setup.exact:
            self.samples[place] = setup.samples(payload, len(rows), columns)
            return
        tile = setup.tile(payload, rows, columns)
        self.values[place] = np.einsum(
            "rcnk,rck->rcn", setup.matrices[tile.partitions], tile.values
        )
        if setup.invertible:
            spectra = (self.values[place] + setup.offset) / setup.weights
            if setup.tables is not None:
                spectra = spectra * setup.tables[0, columns] + setup.tables[1, columns]
            self.samples[place] = tile.finish(spectra, setup.nodata)


def read_overview(source, payload):
    mask = np.unpackbits(np.frombuffer(section(source), np.uint8))
    picture = np.array(Image.open(io.BytesIO(payload[source.at :])))
    return picture, mask[: picture.size // 3].reshape(picture.shape[:2])


def read_part(count, payload, code, shape):
    size, rest = int(code[1]), math.prod(shape[1:])
    by_place = np.frombuffer(zlib.decompress(payload), np.uint8).reshape(size, -1).T.copy()
    changes = by_place.view(f"<u{size}").reshape(count, rest)
    return np.cumsum(changes, axis=0, dtype=changes.dtype).view("<" + code).reshape(-1, *shape[1:])
