PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: example install test lint

example: $(VENV)/.installed
	$(BIN)/python train/simulated_csv.py out/simulated.csv
	$(BIN)/mlp-select train out/simulated.csv -o out/example --force
	$(BIN)/mlp-select export out/example --to library -o out/library.yaml --force
	printf '4096 1024 8192\n48 64 8192\n' > out/sizes.txt
	$(BIN)/python export/jitted_inference.py out/example out/sizes.txt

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
