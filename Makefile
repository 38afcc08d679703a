# make lab                 JupyterLab on the notebooks
# make test                the quick tests, which cover every part, on torch 2.13.0
# make test-all            those and the slow ones: notebooks, browser, findings, installs, gloo
# make test TORCH=2.16.0   the same on another torch, in an environment of its own
TORCH ?= 2.13.0
PYTHON ?= python3
ENV := .venvs/$(TORCH)
BIN := $(abspath $(ENV))/bin
READY := $(ENV)/.ready
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: lab test test-all lint bench images

$(READY): pyproject.toml
	$(PYTHON) -m venv $(ENV)
	$(BIN)/python -m pip install --quiet "torch==$(TORCH)" --editable ".[test,lint]"
	touch $@

lab: $(READY)
	PATH="$(BIN):$$PATH" jupyter lab notebooks $(ARGS)

test: $(READY)
	$(PYTEST) -m "not slow" $(ARGS)

# Many slow tests start a fresh process, which is quicker when it finds the package compiled.
test-all: $(READY)
	$(BIN)/python -m compileall -q dtensor_explore
	$(PYTEST) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/check.py
	$(BIN)/python benchmarks/views.py

images: $(READY)
	$(BIN)/python -m scripts.images
