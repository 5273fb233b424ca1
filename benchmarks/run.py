"""Measure every figure in the docs, and write it between that table's markers.

Usage: CPPCA_SHARED=folder python benchmarks/run.py [part ...]
"""

import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import DOCS

PAGES = [*DOCS.rglob("*.md"), Path(__file__).with_name("README.md")]
PARTS = (
    "quality",
    "partitions",
    "priors",
    "optics",
    "designs",
    "bounded",
    "rate",
    "link",
    "paper",
    "study",
    "speed",
    "commands",
)


def splice(name, text):
    pattern = re.compile(rf"(<!-- table: {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    found = False
    for page in PAGES:
        new, count = pattern.subn(
            lambda m: f"{m[1]}{text.strip()}\n{m[2]}", page.read_text("utf-8")
        )
        if count:
            found = True
            page.write_text(new, "utf-8")
    if not found:
        sys.exit(f"No page has a place for the table {name}.")


def main():
    parts = sys.argv[1:] or PARTS
    if not os.environ.get("CPPCA_SHARED") or not set(parts) <= set(PARTS):
        sys.exit(f"{__doc__}\nThe parts are {', '.join(PARTS)}. benchmarks/README.md says more.")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "cppca", "demo", "-o", folder], check=True)
        shutil.copy(Path(folder, "demo.png"), DOCS / "images")
    for part in parts:
        for name, text in importlib.import_module(part).tables().items():
            print(f"\n{name}\n{text}", flush=True)
            splice(name, text)


if __name__ == "__main__":
    main()
