"""File formats, behind one lazy cube type. Each format's module is imported on first use."""

from cppca.formats.cube import Cube
from cppca.formats.labels import Labels, label
from cppca.formats.metadata import Metadata
from cppca.formats.sources import DaskCube, as_cube, write
from cppca.formats.tables import create, read
from cppca.formats.writer import Writer

__all__ = [
    "Cube",
    "DaskCube",
    "Labels",
    "Metadata",
    "Writer",
    "as_cube",
    "create",
    "label",
    "read",
    "write",
]
