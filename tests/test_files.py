import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cppca import files
from cppca.errors import FileError
from cppca.files import atomic_output, atomic_outputs, check_output


def test_the_output_appears_only_at_the_end(tmp_path):
    path = tmp_path / f"{'long' * 60}.png"
    with atomic_output(path) as temporary:
        temporary.write_text("whole")
        assert (temporary.suffix, path.exists()) == (".png", False)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "whole")


def test_an_input_is_protected_under_any_name(tmp_path):
    source = tmp_path / "source"
    source.write_text("mine")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in ("source", "soft", "hard", f"../{tmp_path.name}/source"):
        with pytest.raises(FileError, match="input"):
            check_output(tmp_path / name, overwrite=True, protect=[source])
    with pytest.raises(FileError, match="input"):
        check_output(tmp_path / "inside", protect=[tmp_path])
    with pytest.raises(FileError, match="input"):
        check_output(tmp_path, overwrite=True, protect=[source], folder=True)


def test_a_folder_is_not_replaced_by_a_file(tmp_path):
    with pytest.raises(FileError, match="not an ordinary file"):
        check_output(tmp_path, overwrite=True)


def test_a_read_only_folder_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root ignores permissions.
    with pytest.raises(FileError, match="read-only"):
        check_output(tmp_path / "out")


def write_pair(folder, text):
    with atomic_outputs([folder / "data", folder / "header"], overwrite=True) as temporaries:
        for temporary in temporaries:
            temporary.write_text(text)


def test_a_pair_is_never_mixed_even_if_renaming_is_interrupted(tmp_path, monkeypatch):
    write_pair(tmp_path, "old")
    rename = Path.replace

    def interrupt(source, target):
        if target.name == "header" and source.read_text() == "new":
            assert not target.exists()
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_pair(tmp_path, "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


def test_racing_writers_leave_one_whole_pair(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: write_pair(tmp_path, str(index)), range(20)))
    first, second = (path.read_text() for path in tmp_path.iterdir())
    assert first == second


def test_a_lock_left_by_a_killed_writer_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.02)
    files.lock_of(tmp_path / "header").mkdir()
    with files.atomic_output(tmp_path / "header") as temporary:
        temporary.write_text("new")
    assert [path.name for path in tmp_path.iterdir()] == ["header"]
