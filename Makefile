# make run ARGS='impl=eager seq=128'    the main job
# make test ARGS='-k verdict'           the tests; those that need a GPU run where there is one
# make profiles                         the reference results for this card, and the figures in the docs
# make lint                             ruff, mypy, import-linter and clang-format

VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

SUPPORTED := import sys, ensurepip; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)
NVCC := $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc)
COMMA := ,
EXTRAS := dev$(if $(strip $(NVCC)),,$(COMMA)nvcc)

# `make run seq=128` would set a variable of make's and run the defaults.
TYPED := $(foreach name,$(.VARIABLES),$(if $(findstring command line,$(origin $(name))),$(name)))
STRAY := $(firstword $(filter-out ARGS PYTHON VENV,$(TYPED)))
$(if $(STRAY),$(error Arguments go through ARGS, as in: make run ARGS='$(STRAY)=$($(STRAY))'))

.PHONY: run test profiles lint

run: $(READY)
	@$(BIN)/python run.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

profiles: $(READY)
	$(BIN)/python benchmarks/reference.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package gpt2block --package benchmarks
	$(BIN)/lint-imports
	find gpt2block impls tests \( -name '*.cu' -o -name '*.cuh' -o -name '*.h' \) \
		-exec $(BIN)/clang-format --dry-run --Werror {} +

$(BIN)/python:
	$(if $(PYTHON),,$(error Found no Python 3.11 to 3.13 with its venv module. Install one, or name it in PYTHON=))
	$(PYTHON) -m venv $(VENV)

$(READY): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --editable '.[$(EXTRAS)]'
	touch $@
