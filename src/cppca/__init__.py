"""Compressive hyperspectral imaging: random projections on the sensor, recovery on the ground.

`__init__.pyi` lists the public names. Each is imported when first used, so a sensor loads no more
than it needs.
"""

import lazy_loader

__version__ = "3.0.0"
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# These two need an extra, without which `import *` would fail.
__all__ = [name for name in _names if name not in ("CPPCA", "ZarrCodec")]
