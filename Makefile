PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test lint format demo bench soak

test: lint
	$(BIN)/pytest

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.has-test
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

demo: $(VENV)/.has-example
	@$(BIN)/python -m examples.demo

bench: $(VENV)/.has-bench
	@$(BIN)/python -m bench $(ONLY)

soak: $(VENV)/.has-test
	$(BIN)/python -m tests.soak

# Installs Caudal with one of the dependency groups in pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[all]" --group $*
	touch $@
