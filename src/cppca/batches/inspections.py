"""Describe or verify many files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cppca.batches.running import Outcome, Resources
from cppca.inputs.info import info
from cppca.inputs.open import read


@dataclass(eq=False)
class Inspection:
    """The action of `info` on one file of many. `layout` holds the options of `read`."""

    options: Mapping[str, Any]
    layout: Mapping[str, Any]

    def __call__(self, source: Path, resources: Resources) -> Outcome:
        opened = read(source, **self.layout) if self.layout else source
        return Outcome(source, "done", result=info(opened, jobs=resources.jobs, **self.options))
