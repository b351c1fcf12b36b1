PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-slow lint bench gpu

demo: .venv/installed
	$(BIN)/treadle classify

# These compile, start ranks or train examples.
SLOW := tests/libraries tests/engine/test_compile.py tests/engine/test_multistep.py tests/engine/test_ranks.py
SLOW += tests/test_examples.py tests/test_keywords.py

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup $(addprefix --ignore ,$(SLOW) tests/simulator tests/gpu)

# The simulated GPU changes torch for the whole process, so its tests get a process of their own.
test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile $(SLOW)
	$(BIN)/pytest -q -n 2 --dist loadfile -p simulator.plugin tests/simulator tests/gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m bench.matrix

gpu: .venv/installed-dev .venv/installed-bench
	TREADLE_TEST_DEVICE=cuda $(BIN)/pytest -q -n 4 --dist loadgroup --durations 5 tests/gpu
	$(BIN)/python -m bench.gpu
	$(BIN)/python -m bench.matrix --device cuda --short

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
