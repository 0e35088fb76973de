PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: example install test lint

example: $(VENV)/.installed
	$(BIN)/mlp-select train simulated -o out/example --force
	$(BIN)/mlp-select select out/example 4096x1024x8192 48x64x8192

install: $(VENV)/.installed

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist worksteal --durations 10 --doctest-modules mlp_select tests

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev,bench]"
	touch $@
