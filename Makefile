PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests that touch the most of Python and of the dependencies in the least time.
QUICK := tests/converters/test_videos.py tests/converters/test_images.py \
	tests/converters/test_convert.py tests/converters/test_arrays.py tests/transforms/test_geometry.py \
	tests/store/test_versions.py tests/cli/test_cli.py tests/wrappers/test_loader.py

.PHONY: demo test test-quick lint docs bench gpu-check install

demo: $(VENV)/.core
	$(BIN)/dali-pipes demo

# The test processes fill the cores, so torch's idle threads must sleep and not spin.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

test-quick: $(VENV)/.test-quick
	$(BIN)/python -m pytest $(QUICK)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p dali_pipes -p benchmarks
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.docs
	$(BIN)/python -m mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/dali-pipes bench

# WITH=python3 uses an environment that is already set up, and installs nothing.
# STEPS="tests sweep" runs only those after the doctor.
gpu-check: $(if $(WITH),,install)
	$(or $(WITH),$(BIN)/python) -m tests.gpu.check gpu-check.json $(STEPS)

install: $(VENV)/.test

# Installs the extra that the file is named after, or none for .core.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	touch $@
