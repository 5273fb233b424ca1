import ast
import re
from pathlib import Path

import cppca

SOURCE = Path(cppca.__file__).parent
LAYERS = {
    "sensing": 0,
    "formats": 1,
    "stream": 1,
    "decoders": 1,
    "pipeline": 2,
    "evaluation": 3,
    "cli": 4,
}


def test_every_public_name_loads_and_is_in_the_stub():
    stub = ast.parse((SOURCE / "__init__.pyi").read_text())
    declared = [
        a.name for node in stub.body if isinstance(node, ast.ImportFrom) for a in node.names
    ]
    assert sorted(declared) == cppca.__all__
    assert all(getattr(cppca, name).__doc__ for name in cppca.__all__)


def test_imports_point_one_way():
    for layer, rank in LAYERS.items():
        for path in (SOURCE / layer).rglob("*.py"):
            used = set(re.findall(r"from cppca(?:\.| import )(\w+)", path.read_text("utf-8")))
            allowed = {name for name in LAYERS if LAYERS[name] < rank and layer != "formats"}
            assert used & LAYERS.keys() <= allowed | {layer}, path
