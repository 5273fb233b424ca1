import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real scenes and files, which is not part of the project."""
    folder = os.environ.get("CPPCA_SHARED")
    if not folder or not Path(folder).is_dir():
        pytest.skip("CPPCA_SHARED does not name the folder of real scenes")
    return Path(folder)


@pytest.fixture(scope="session")
def scene(shared):
    """Load a real scene's cube by name."""

    def load(name):
        with np.load(shared / "scenes" / f"{name}.npz") as archive:
            return archive["cube"]

    return load
