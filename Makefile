PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test test-full test-gpu lint bench bench-gpu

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

test-gpu: setup
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'make test-gpu needs a GPU')"
	$(BIN)/pytest -m "not full and not download" --numprocesses 4 tests/ops tests/layers tests/models tests/engine tests/serve tests/training tests/cli

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: setup
	$(BIN)/python -m benchmarks.training recipes/trashnet.yaml --images 24 --rounds 3
	$(BIN)/python -m benchmarks.training recipes/receipts.yaml --images 16
	$(BIN)/python -m benchmarks.training recipes/hh-reward.yaml --pairs 24 --accumulation 1 8
	$(BIN)/python -m benchmarks.generation
	$(BIN)/python -m benchmarks.caches

bench-gpu: setup
	$(BIN)/python -m benchmarks.gpu
