PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu-check install

demo: install
	$(BIN)/dali-pipes demo

test: install
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p dali_pipes
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/dali-pipes bench

# WITH=python3 uses an environment that is already set up, and installs nothing.
gpu-check: $(if $(WITH),,install)
	$(or $(WITH),$(BIN)/python) -m tests.gpu.check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@
