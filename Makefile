PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-gpu lint bench docs lock

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python recipes/digits.py
	$(BIN)/hf-coreset prune --config recipes/digits.yaml --output-dir runs/digits
	$(BIN)/hf-coreset compare runs/digits

test: install
	$(BIN)/pytest --quiet --numprocesses 2

test-gpu: install
	HF_CORESET_TEST_GPU=1 $(BIN)/pytest --quiet tests/test_gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Uses a GPU if there is one. docs/benchmarks.md says how to build the data first.
bench: install
	$(BIN)/python -m benchmarks.scoring_speed
	$(BIN)/python -m benchmarks.gradient_norms
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.interfaces

docs: install
	$(BIN)/python docs/generate_reference.py

# Pins the latest versions, for every platform. Needs uv.
lock:
	uv pip compile --quiet --universal --upgrade --extra dev --no-header --no-annotate --output-file requirements.lock pyproject.toml
