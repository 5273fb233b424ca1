"""Open a stream or measurements, and see any input as strips of measurements to fit."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from cppca.addresses import Address, locate_stream
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.cube.validity import Validity
from cppca.decoding.camera_files import load_measurements
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.screening.aside import screen
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Projection, Strip, measure_strip
from cppca.stream.container.reader import StreamReader

_Bytes: TypeAlias = bytes | bytearray | memoryview
Decodable: TypeAlias = Measurements | StreamReader | _Bytes | PathLike | IO[bytes]


class SampleSource:
    """A cube or an exact stream as measurements of every band, less what a sensor sets aside."""

    sensor_numbers: Sequence[int] | None = None

    def __init__(self, samples: Cube | StreamReader) -> None:
        self._samples, self._validity = samples, samples.validity
        self.layout = Layout.of(samples) if isinstance(samples, Cube) else samples.layout
        self.spans = self.layout.strips() if isinstance(samples, Cube) else samples.spans
        #: A fit takes only its sizes from here, and its matrices from the strips.
        self.sensor = Sensor.seeded(self.layout.n_bands, self.layout.n_bands)

    @cached_property
    def _identity(self) -> Projection:
        return Projection(np.eye(self.layout.n_bands)[None], np.zeros(self.layout.n_bands))

    def strip(self, index: int) -> Strip:
        rows, validity, n_bands = self.spans[index], self._validity, self.layout.n_bands
        grid = len(rows), self.layout.n_columns
        if isinstance(self._samples, Cube):
            block, errors = self._samples.read_rows(rows.start, rows.stop), np.zeros(grid)
        else:
            block, errors = self._samples.samples(index)
        spectra, aside = screen(block, validity.invalid_mask(rows.start, block), validity.bad_bands)
        assignment = np.zeros(grid, np.int16)
        strip = measure_strip(rows.start, spectra, aside, assignment, self._identity, None)
        distortion = np.full(n_bands, errors.mean() / n_bands)
        return replace(strip, distortion=distortion, coding_errors=errors)


#: Strips of measurements. `sensor` is the first strip's; others have its sizes and weights.
Source: TypeAlias = Measurements | StreamReader | SampleSource


def strips_of(opened: Cube | Measurements | StreamReader) -> Source:
    """What a model is fitted to."""
    if isinstance(opened, Cube) or (isinstance(opened, StreamReader) and opened.mode.exact):
        return SampleSource(opened)
    return opened


def open_source(source: Decodable, verify: bool = True, **how: Any) -> Measurements | StreamReader:
    """An input to decode, `how` a StreamReader takes. A file of any name is taken for a stream."""
    if isinstance(source, Measurements | StreamReader):
        return source
    data: Any = locate_stream(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(data, Path) and data.suffix.lower() == ".npz":
        return load_measurements(data)
    if isinstance(data, Path | Address | _Bytes) or _is_seekable_binary(data):
        return StreamReader(bytes(data) if isinstance(data, _Bytes) else data, verify=verify, **how)
    raise InputError(
        f"This {type(source).__name__} cannot be decoded; give the result of project or "
        "encode, a stream's path, or its file: open, binary and seekable."
    )


def _is_seekable_binary(file: Any) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        file.seek(0, io.SEEK_CUR)
        return not isinstance(file, io.TextIOBase)
    return False


def float_type(source: Measurements | StreamReader) -> np.dtype[Any]:
    """The floats that hold a source's spectra without further loss."""
    stored = source.values.dtype if isinstance(source, Measurements) else source.layout.dtype
    return np.result_type(stored, np.float32)


def metadata_of(source: Measurements | StreamReader, decoder: str | None = None) -> Metadata:
    """The decoded cube's, which says how it was coded.

    `decoder` describes one whose result is not the one that the encoder measured.
    """
    if isinstance(source, Measurements):
        metadata = Metadata.from_json(source.layout.metadata, bands=source.n_bands)
        steps = [f"recovered from {source.n_measurements} measurements a pixel"]
    else:
        metadata, steps = source.metadata, ["lossy" if decoder else source.coding.description]
        steps += [f"salvaged, with {source.lost_pixels:,} pixels lost"] * bool(source.lost_pixels)
    steps[0] += f", decoded by {decoder}" if decoder else ""
    # Coding a decoded cube again does not undo what it had lost.
    steps = [step for step in (metadata.coding, *steps) if step and step != "lossless"]
    return replace(metadata, coding="; then ".join(steps) or "lossless")


def earlier_loss(source: Cube | Measurements | StreamReader) -> str | None:
    """How a cube, or the one that a stream was made from, had been coded, if that lost anything."""
    coding = None if isinstance(source, Measurements) else source.metadata.coding
    return None if coding == "lossless" else coding


def validity_of(source: Source) -> Validity:
    return Validity(Metadata.from_json(source.layout.metadata, bands=source.layout.n_bands))
