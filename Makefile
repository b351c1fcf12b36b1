PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint bench gpu

demo: .venv/installed
	$(BIN)/treadle classify

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m bench.matrix

gpu: .venv/installed-dev .venv/installed-bench
	TREADLE_TEST_DEVICE=cuda $(BIN)/pytest -q -n 4 --durations 5 tests/engine/test_cuda.py
	$(BIN)/python -m bench.matrix --device cuda --short

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
