"""How a flight line is cut up: into sections that are fitted as a whole, blocks and jobs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from cppca.arrays import divide
from cppca.decoding.sources import Source

# Limits on memory: the pixels of a section, and the entries of all its sensors' matrices.
_SECTION_PIXELS, _SECTION_ENTRIES = 400_000, 6 << 20
# Limits on time and memory: the blocks of a section, and the size of all their statistics.
_MOST_BLOCKS, _BLOCKS_BYTES = 16, 1 << 25
# With fewer pixels than this to a partition, sharing partitions between strips saves little.
_SHARING_PIXELS = 4
#: Enough to pay for handing work to a thread, and few enough to keep every thread busy.
JOB_PIXELS = 1 << 14
#: A decoder that also reads the rows around its job gets more.
REFINED_PIXELS = 30_000


@dataclass(frozen=True, eq=False)
class Job:
    """Strips for one worker to decode, with no lost rows between them."""

    strips: range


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


def sections_of(source: Source, *, single_model: bool = False) -> list[range]:
    """The strips of each section, which is as long as a fit can afford."""
    sensor, runs = source.sensor, sensor_runs(source, range(len(source.spans)))
    if single_model:
        return runs
    n_matrices = max(1, _SECTION_ENTRIES // (sensor.n_bands * sensor.n_measurements))
    most_pixels = min(_SECTION_PIXELS, n_matrices) if is_sparse(source) else _SECTION_PIXELS
    most_sensors = max(2, n_matrices // sensor.n_partitions)
    sections = []
    for group in divide(range(len(runs)), -(-len(runs) // most_sensors)):
        strips = range(runs[group[0]].start, runs[group[-1]].stop)
        sections += divide(strips, -(-count_pixels(source, strips) // most_pixels))
    return sections


def blocks_of(source: Source, section: range) -> list[range]:
    """The runs of a section whose statistics are taken apart. Its model may change between them."""
    sensor = source.sensor
    block_bytes = 1 if is_sparse(source) else 8 * sensor.n_partitions * sensor.n_measurements**2
    # With every band measured, one model is as good as several.
    count = 2 if sensor.invertible else max(2, min(_MOST_BLOCKS, _BLOCKS_BYTES // block_bytes))
    runs = sensor_runs(source, section)
    return [block for run in runs for block in divide(run, count * len(run) // len(section))]


def job_runs(source: Source, strips: range, rows: range, n_pixels: int) -> Iterator[range]:
    """Cut strips into runs of about `n_pixels`, and at lost rows; give those that meet `rows`."""
    spans = source.spans
    breaks = [index for index in strips[1:] if spans[index - 1].stop < spans[index].start]
    for unbroken in map(range, [strips.start, *breaks], [*breaks, strips.stop]):
        count = 2 * round(count_pixels(source, unbroken) / n_pixels / 2)  # Even, for two threads.
        yield from meeting(rows, spans, divide(unbroken, count))


def meeting(rows: range, spans: Sequence[range], runs: Iterable[range]) -> list[range]:
    """The runs of strips that hold some of these rows."""
    return [run for run in runs if overlap(rows_of(spans, run), rows)]


def rows_of(spans: Sequence[range], strips: range) -> range:
    return range(spans[strips[0]].start, spans[strips[-1]].stop)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
