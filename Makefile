PYTHON ?= python3
BIN := .venv/bin
MARKS ?= not slow

.PHONY: bench demo docs test lint

demo: .venv/.runtime
	$(BIN)/samediff demo

test: .venv/.test
	$(BIN)/pytest -n auto -m '$(MARKS)'

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/mkdocs build

# For example: make bench ARGS='infer train/mlp --rounds 1'
bench: .venv/.bench
	$(BIN)/pip uninstall --quiet --quiet --yes openvino-telemetry
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
