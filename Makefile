# Each target sets up what it needs in .venv, so Python 3.11 or later is all that it takes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test bounds lint bench

demo: $(VENV)/has-core
	$(BIN)/cppca demo

test: $(VENV)/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

# Kernels that check their indices get a cache of their own, which Numba would not tell apart.
bounds: $(VENV)/has-test
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(VENV)/checked-kernels $(BIN)/pytest tests/stream/test_damage.py

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

# Rewrites the figures in the docs. PARTS="speed memory" runs only some.
bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/run.py $(PARTS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-test $(VENV)/has-bench: $(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	$(BIN)/python -m compileall -q src
	touch $@
