# make lab                 JupyterLab on the notebooks
# make test                the tests, on torch 2.13.0
# make test TORCH=2.16.0   the same on another torch, in an environment of its own
TORCH ?= 2.13.0
PYTHON ?= python3
ENV := .venvs/$(TORCH)
BIN := $(abspath $(ENV))/bin
READY := $(ENV)/.ready

.PHONY: lab test lint bench images

$(READY): pyproject.toml
	$(PYTHON) -m venv $(ENV)
	$(BIN)/python -m pip install --quiet "torch==$(TORCH)" --editable ".[test,lint]"
	touch $@

lab: $(READY)
	PATH="$(BIN):$$PATH" jupyter lab notebooks $(ARGS)

# Many tests start a fresh process, which is quicker when it finds the package compiled.
test: $(READY)
	$(BIN)/python -m compileall -q dtensor_explore
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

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
