# Every target makes its own environment in .venv. It needs Python 3.11 or later and a C compiler.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
COMPILED := pyproject.toml setup.py $(shell find lmkit -name '*.pyx' -o -name '*.[ch]')

# pip compiles nothing here, so Python must keep its bytecode, or each of the tests' processes would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench

demo: $(VENV)/.base
	$(BIN)/python examples/demo/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python -m tools.reference

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(COMPILED) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable .
	touch $@

$(VENV)/.dev: $(COMPILED) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable '.[dev]'
	touch $@ $(VENV)/.base
