"""Compressive hyperspectral imaging: random projections on the sensor, recovery on the ground.

Each name is imported when first used, so a sensor loads no more than it needs. `__init__.pyi`
lists the same names for type checkers.
"""

import importlib
from typing import Any

_HOMES = {
    "decoders.classic": ["heuristic_components"],
    "errors": [
        "CPPCAError",
        "FileError",
        "InputError",
        "MissingExtraError",
        "StreamError",
        "TargetError",
    ],
    "evaluation.experiment": ["sweep", "sweep_tables"],
    "evaluation.metrics": ["Comparison", "compare"],
    "evaluation.report": ["write_report"],
    "evaluation.scene": ["synthetic_scene"],
    "formats": ["Cube", "Metadata", "write"],
    "pipeline.analysis": [
        "PrincipalComponents",
        "SnrEstimate",
        "estimate_error_map",
        "estimate_snr",
        "estimate_snr_interval",
        "principal_components",
    ],
    "pipeline.camera_files": ["export_sensor", "load_measurements"],
    "pipeline.decoding": ["DecodedCube", "decode", "reconstruct"],
    "pipeline.file_decoding": ["decode_file"],
    "pipeline.encoding": ["encode", "encode_file"],
    "pipeline.inspection": ["info"],
    "pipeline.learning": ["learn_prior"],
    "pipeline.projection": ["project"],
    "pipeline.reading": ["read"],
    "pipeline.sensors": ["load_prior", "make_sensor", "save_prior"],
    "pipeline.streaming": ["StreamEncoder"],
    "sensing.measurements": ["Measurements"],
    "sensing.prior": ["Prior"],
}
_HOME = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("cppca")
    if name not in _HOME:
        raise AttributeError(f"module 'cppca' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cppca.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
