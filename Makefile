PYTHON ?= python3
BIN := .venv/bin

PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-slow test-all lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m bicrcl_bench.demo $(if $(DATA),"$(DATA)")

test: install
	$(PYTEST) -m 'not gpu and not slow'
	if command -v nvidia-smi > /dev/null; then $(BIN)/python -m pytest -m gpu; fi

test-slow: install
	$(PYTEST) -m 'slow and not gpu'

test-all: test test-slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
