# make run ARGS='impl=eager seq=128'    the main job
# make test ARGS='-k verdict'           the tests; those that need a GPU run where there is one
# make profiles                         the reference results for this card, and the figures in the docs
# make blackwell                        on a B200 or B300: checks and measures its kernels, into blackwell.zip
# make lint                             ruff, mypy, import-linter and clang-format

VENV ?= .venv
BIN := $(VENV)/bin

SUPPORTED := import sys, ensurepip; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)

# The `nvcc` extra is installed unless a toolkit compiles for every card that gpu= names, as 12.9 and later do.
NVCC := $(shell for nvcc in "$$CUDA_HOME/bin/nvcc" nvcc /usr/local/cuda/bin/nvcc; do \
	"$$nvcc" --version 2>/dev/null; done | grep -E 'release (12\.9|1[3-9]\.|[2-9][0-9]\.)')
READY := $(VENV)/.ready $(if $(NVCC),,$(VENV)/.ready-nvcc)

# `make run seq=128` would set a variable of make's and run the defaults.
TYPED := $(foreach name,$(.VARIABLES),$(if $(findstring command line,$(origin $(name))),$(name)))
STRAY := $(firstword $(filter-out ARGS PYTHON VENV,$(TYPED)))
$(if $(STRAY),$(error Arguments go through ARGS, as in: make run ARGS='$(STRAY)=$($(STRAY))'))

.PHONY: run test profiles blackwell lint

run: $(READY)
	@$(BIN)/python run.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

profiles: $(READY)
	$(BIN)/python -m benchmarks.reference $(ARGS)

blackwell: $(READY)
	$(BIN)/python -m benchmarks.blackwell.first_run $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package gpt2block --package benchmarks
	$(BIN)/lint-imports
	find benchmarks gpt2block impls tests \( -name '*.cu' -o -name '*.cuh' -o -name '*.h' \) \
		-exec $(BIN)/clang-format --dry-run --Werror {} +

$(BIN)/python:
	$(if $(PYTHON),,$(error Found no Python 3.11 to 3.13 with its venv module. Install one, or name it in PYTHON=))
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --editable '.[dev]'
	touch $@

$(VENV)/.ready-nvcc: $(VENV)/.ready
	$(BIN)/python -m pip install --no-compile --editable '.[nvcc]'
	touch $@
