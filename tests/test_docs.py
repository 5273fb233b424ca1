"""The docs' examples run, in order, in an empty folder. A `bash` block is for reading only."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cppca

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for pattern in ("README.md", "CHANGELOG.md", "docs/**/*.md", "benchmarks/**/*.md")
    for path in sorted(ROOT.glob(pattern))
}
EXAMPLES = {name: page.read_text("utf-8") for name, page in PAGES.items()} | {
    f"{release.stem} {section.split()[0]}": section
    for release in (ROOT / "tests" / "released").glob("*.md")
    for section in release.read_text("utf-8").split("\n## ")[1:]
}
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.S | re.M)
# A release's examples that are still a page's own need to run only once.
DISTINCT = {tuple(BLOCK.findall(text)): name for name, text in reversed(EXAMPLES.items())}


@pytest.mark.parametrize("blocks", DISTINCT, ids=DISTINCT.values())
def test_the_examples_run(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        else:
            subprocess.run(["sh", "-ec", code], check=True)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere_and_tables_are_filled(page):
    text = page.read_text("utf-8")
    assert "-->\n<!-- end" not in text
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_documented():
    words = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text("utf-8")))
    assert set(dir(cppca)) <= words
