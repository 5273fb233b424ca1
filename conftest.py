import pytest


@pytest.fixture(autouse=True)
def docstring_examples_write_to_an_empty_folder(request, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
