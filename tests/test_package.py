import ast
import graphlib
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest

import cppca

SOURCE = Path(cppca.__file__).parent
LAYERS = {
    "cube": 0,
    "parallel": 0,
    "screening": 1,
    "sensing": 2,
    "formats": 3,
    "stream": 3,
    "recovery": 3,
    "decoding": 4,
    "inputs": 5,
    "analysis": 6,
    "encoding": 6,
    "evaluation": 7,
    "integrations": 7,
    "batches": 8,
    "cli": 9,
}


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in SOURCE.rglob("*.py")}


def imports(module):
    """The package's modules that this one imports, inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found


def test_imports_point_one_way():
    for module in MODULES:
        layer = f"{module}.".split(".")[1]
        used = {f"{name}.".split(".")[1] for name in imports(module)} & LAYERS.keys() - {layer}
        if layer != "__main__":
            assert all(LAYERS[other] < LAYERS.get(layer, 0) for other in used), module


def test_imports_form_no_circle():
    order = graphlib.TopologicalSorter({module: imports(module) for module in MODULES})
    assert set(order.static_order()) == MODULES.keys()


def test_the_mathematics_touches_no_file():
    for module in filter(re.compile(r"cppca\.(screening|sensing|recovery)").match, MODULES):
        assert "cppca.files" not in imports(module), module


def test_no_folder_holds_more_than_fourteen_modules():
    counts = Counter(path.parent for path in MODULES.values())
    assert max(counts.values()) <= 14, counts.most_common(1)


def is_error(name):
    return inspect.isclass(value := getattr(cppca, name)) and issubclass(value, Exception)


@pytest.mark.parametrize("name", [name for name in dir(cppca) if not is_error(name)])
def test_a_public_name_explains_its_parameters_with_an_example(name):
    value = getattr(cppca, name)
    # Read from the source, since dataclasses and named tuples make up a docstring of their own.
    written = ast.get_docstring(ast.parse(inspect.getsource(value)).body[0])
    assert written
    if inspect.isfunction(value):
        assert ">>> " in written
        for parameter in inspect.signature(value).parameters.values():
            assert parameter.kind is not parameter.VAR_KEYWORD
            assert re.search(rf"\b{parameter.name}\b", written), parameter.name
