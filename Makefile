PYTHON ?= python3
PARAMS ?= params/quick.yaml
JOBS ?= 2
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install run test lab notebooks

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# For example: make run PARAMS=photos ARGS="--set data.root=/data"
run: install
	$(BIN)/hyplib run $(PARAMS) $(ARGS)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist worksteal tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadscope --nbval notebooks

lab: install
	$(BIN)/jupyter lab notebooks

# Refreshes the committed outputs and figures/. It needs Chrome or Chromium, to draw the PNG files.
notebooks: install
	$(BIN)/python notebooks/refresh.py $(ARGS)
