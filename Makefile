PYTHON ?= python3
RECIPE ?= cpu
MODEL ?=
MATRIX ?=
ARGS ?=
ONLY ?=

BIN := .venv/bin
INSTALLED := .venv/.installed
DEV := .venv/.dev
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# The converter's packages are large, so the harness runs this only when a recipe needs them.
export LLAMA_HARNESS_INSTALL_CONVERTER = $(MAKE) -C $(call quote,$(CURDIR)) converter

# A value reaches the shell as one word, whatever it holds.
quote = '$(subst ','\'',$(1))'

.PHONY: help verify self-test nightly release-check setup converter test test-real test-long fuzz lint schemas benchmark

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

verify: $(INSTALLED) ## Build, run and judge a recipe: [RECIPE=cpu] [MODEL=file.gguf] [ARGS='--json']
	@$(BIN)/llama-harness verify $(call quote,$(value RECIPE)) $(if $(value MODEL),--model $(call quote,$(value MODEL))) $(ARGS)

self-test: $(INSTALLED) ## Prove the harness on this host: [RECIPE=cpu] [MODEL=file.gguf] [ARGS='--deep']
	@$(BIN)/llama-harness self-test $(call quote,$(value RECIPE)) $(if $(value MODEL),--model $(call quote,$(value MODEL))) $(ARGS)

nightly: $(INSTALLED) ## Run every cell of a matrix that this host can: [MATRIX=file.yaml] [ARGS='--slurm']
	@$(BIN)/llama-harness matrix $(if $(value MATRIX),$(call quote,$(value MATRIX))) $(ARGS)

release-check: $(INSTALLED) ## Has every required cell a passing record? [MATRIX=file.yaml] [ARGS='--pin v0.7.0']
	@$(BIN)/llama-harness gate $(if $(value MATRIX),$(call quote,$(value MATRIX))) $(ARGS)

setup: $(INSTALLED) ## Only set up .venv

converter: $(INSTALLED) ## Install what converting safetensors needs; `make verify` does so when it must
	$(PIP) '.[convert]'

test: $(DEV) ## The quick tests, which build no llama.cpp: [ARGS='--log-corpus=DIR']
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 tests $(ARGS)

test-real: $(DEV) converter ## Tests against real CPU and Vulkan builds
	$(BIN)/pytest -m 'real and not long' $(ARGS)

test-long: $(DEV) converter ## Real tests that need more builds, downloads or time; then fuzz
	$(BIN)/pytest -m long $(ARGS)
	$(MAKE) fuzz

fuzz: $(DEV) ## Fuzz each parser for ten minutes: [ONLY='gguf log'] [ARGS='--seconds 60']
	$(PIP) '.[fuzz]'
	$(BIN)/python -m tests.fuzz $(ONLY) $(ARGS)

lint: $(DEV) ## ruff on all code, mypy on the source, and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(DEV) ## Measure the documented figures: [ONLY='verify hash']
	$(BIN)/python -m benchmarks $(ONLY)

schemas: $(INSTALLED) ## Write the JSON Schemas under docs/schemas
	$(BIN)/python -m harness.records.json_schemas docs/schemas

$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard native/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	@echo 'Setting up .venv' >&2
	@$(PYTHON) -m venv .venv
	@$(PIP) . >&2
	@touch $@

$(DEV): $(INSTALLED)
	@echo 'Adding the test and lint tools to .venv' >&2
	@$(PIP) '.[dev]' >&2
	@touch $@
