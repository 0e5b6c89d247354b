PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test test-full lint bench

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/python -m demo

test: setup
	$(BIN)/pytest -m "not full" --numprocesses 2 --dist loadfile

test-full: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: setup
	$(BIN)/python -m benchmarks.training recipes/trashnet.yaml --images 24 --rounds 3
	$(BIN)/python -m benchmarks.training recipes/receipts.yaml --images 16
	$(BIN)/python -m benchmarks.generation
