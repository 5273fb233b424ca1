"""How a flight line is cut up: into sections that are fitted as a whole, blocks and runs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Protocol

from cppca.cube.metadata import Metadata
from cppca.cube.validity import Validity
from cppca.sensing.layout import Layout
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip

_SECTION_PIXELS = 400_000
# A fit holds the matrices of all the sensors in its section.
_SECTION_ENTRIES = 6 << 20
_MOST_BLOCKS, _BLOCKS_BYTES = 16, 1 << 25
# With fewer pixels than this to a partition, sharing partitions between strips saves little.
_SHARING_PIXELS = 4


class Source(Protocol):
    """Measurements in memory, or a stream."""

    #: The first strip's. Others have the same sizes and weights.
    sensor: Sensor
    layout: Layout
    spans: Sequence[range]

    @property
    def sensor_numbers(self) -> Sequence[int] | None:
        """For each strip, a number that is equal for equal sensors; None if there is just one."""

    def strip(self, index: int) -> Strip: ...


def validity_of(source: Source) -> Validity:
    return Validity(Metadata.from_json(source.layout.metadata, bands=source.layout.n_bands))


def count_pixels(source: Source, strips: range) -> int:
    return sum(len(source.spans[index]) for index in strips) * source.layout.n_columns


def is_sparse(source: Source) -> bool:
    """Whether there is about a matrix for each pixel, so that a strip uses only a few of them."""
    n_pixels = min(source.layout.n_rows * source.layout.n_columns, _SECTION_PIXELS)
    return n_pixels < _SHARING_PIXELS * source.sensor.n_partitions


def sensor_runs(source: Source, strips: range) -> list[range]:
    """Runs of strips that one sensor measured."""
    numbers = source.sensor_numbers
    changes = [i for i in strips[1:] if numbers is not None and numbers[i - 1] != numbers[i]]
    return [range(*ends) for ends in pairwise([strips.start, *changes, strips.stop])]


def sections_of(source: Source) -> list[range]:
    """The strips of each section, which is as long as a fit can afford."""
    sensor, runs = source.sensor, sensor_runs(source, range(len(source.spans)))
    n_matrices = max(1, _SECTION_ENTRIES // (sensor.n_bands * sensor.n_measurements))
    most_pixels = min(_SECTION_PIXELS, n_matrices) if is_sparse(source) else _SECTION_PIXELS
    most_sensors = max(2, n_matrices // sensor.n_partitions)
    sections = []
    for group in divide(range(len(runs)), -(-len(runs) // most_sensors)):
        strips = range(runs[group[0]].start, runs[group[-1]].stop)
        sections += divide(strips, -(-count_pixels(source, strips) // most_pixels))
    return sections


def blocks_of(source: Source, section: range) -> list[range]:
    """The runs of a section between which its model may change."""
    sensor = source.sensor
    block_bytes = 1 if is_sparse(source) else 8 * sensor.n_partitions * sensor.n_measurements**2
    # With every band measured, one model is as good as several.
    count = 2 if sensor.invertible else max(2, min(_MOST_BLOCKS, _BLOCKS_BYTES // block_bytes))
    runs = sensor_runs(source, section)
    return [block for run in runs for block in divide(run, count * len(run) // len(section))]


def unbroken(source: Source, strips: range) -> Iterator[range]:
    """Runs of strips with no lost rows between them."""
    spans = source.spans
    breaks = [index for index in strips[1:] if spans[index - 1].stop < spans[index].start]
    return (range(*ends) for ends in pairwise([strips.start, *breaks, strips.stop]))


def divide(items: range, count: int) -> list[range]:
    """About `count` runs of nearly equal length, none empty."""
    count = max(1, min(count, len(items)))
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]
