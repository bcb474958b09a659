# Each target sets up what it needs under CACHE_DIR, outside the checkout.
CACHE_DIR ?= $(HOME)/.cache/otel-torch
TORCH ?= 2.16.0
# An interpreter, or a version such as 3.10, which is taken from pyenv or else left to uv.
PYTHON ?= python3
MATRIX ?= 2.8.0:3.10 2.11.0:3.12 2.13.0:3.13 2.14.1:3.11 2.16.0:3.13
PYTEST_ARGS ?=

UV := $(CACHE_DIR)/uv/bin/uv
VENV := $(CACHE_DIR)/torch-$(TORCH)-$(notdir $(PYTHON))
INTERPRETER := $(firstword $(wildcard $(HOME)/.pyenv/versions/$(PYTHON).*/bin/python) $(PYTHON))
INSTALL := $(UV) pip install --quiet --python $(VENV)
PYTEST := $(VENV)/bin/python -m pytest $(PYTEST_ARGS)

export CACHE_DIR
export OMP_NUM_THREADS := 1
export GLOO_SOCKET_IFNAME := lo
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-stack test-matrix lint bench screenshots env dev-env stack

demo: env
	$(VENV)/bin/otel-torch run -- $(VENV)/bin/python examples/train.py

test: dev-env
	$(PYTEST) -m "not stack and not serial" -n 2 --dist loadfile
	$(PYTEST) -m "not stack and serial"

test-stack: dev-env stack
	$(PYTEST) -m stack

test-matrix:
	@failed=; for pair in $(MATRIX); do \
		$(MAKE) test TORCH=$${pair%:*} PYTHON=$${pair#*:} || failed="$$failed $$pair"; \
	done; test -z "$$failed" || { echo "failed:$$failed"; exit 1; }

lint: dev-env
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: dev-env
	$(INSTALL) torch==$(TORCH) --group peers
	$(VENV)/bin/python benchmarks/overhead.py $(BENCH)

screenshots: dev-env stack
	$(VENV)/bin/python tests/stack/screenshots.py

env: $(VENV)/bin/python
	$(INSTALL) torch==$(TORCH) numpy --editable . --reinstall-package otel-torch

dev-env: env
	$(INSTALL) torch==$(TORCH) --group dev

stack:
	tests/stack/build

$(VENV)/bin/python: | $(UV)
	$(UV) venv --quiet --clear --python $(INTERPRETER) $(VENV)

$(UV):
	python3 -m venv $(CACHE_DIR)/uv
	$(CACHE_DIR)/uv/bin/pip install --quiet uv
