# `make run` and `make test` set up all they need in a virtual environment, and then do as they say.

PYTHON ?= python3
VENV ?= .venv
PROMPT ?= The capital of France is
# Through the environment, so that no character in it means anything to the shell.
export PROMPT_TEXT := $(value PROMPT)

OTHER_PREFIX := $(CURDIR)/.cache/llama-9222
BUILD_INPUTS := pyproject.toml setup.py build_ffi.py \
	$(wildcard llama_cpp_src/*.* llama_cpp_src/native/* pyllama/bindgen/*.py)

.PHONY: run test lint install-other

run: $(VENV)/.hub
	@$(VENV)/bin/pyllama run --max-tokens 64 -- "$$PROMPT_TEXT"

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.test
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.hub: $(BUILD_INPUTS) | $(VENV)/bin/python
	@echo "Installing pyllama. The first time, llama.cpp compiles for about 10 minutes." >&2
	@$(VENV)/bin/python -m pip install --quiet --editable ".[hub]" >&2
	@touch $@

$(VENV)/.test: $(BUILD_INPUTS) | $(VENV)/bin/python
	@echo "Installing pyllama. The first time, llama.cpp compiles for about 10 minutes." >&2
	@$(VENV)/bin/python -m pip install --quiet --editable ".[test]" >&2
	@touch $@ $(VENV)/.hub

# A second, older llama.cpp with pyllama built on it, for CI and the benchmarks.
install-other: .cache/llama-9222/include/llama.h
	LLAMA_CPP_PREFIX="$(OTHER_PREFIX)" $(MAKE) VENV=.cache/venv-9222 .cache/venv-9222/.test

.cache/llama-9222/include/llama.h:
	micromamba create --quiet --yes --prefix "$(OTHER_PREFIX)" -c conda-forge 'llama.cpp=9222=cpu*'

# llama-cpp-python at the pinned version, for the benchmarks.
.cache/peer/.installed: llama_cpp_src/locate.py $(VENV)/.hub
	$(PYTHON) -m venv .cache/peer
	.cache/peer/bin/python -m pip install --quiet \
		$$($(VENV)/bin/python -c 'from llama_cpp_src.locate import PIN; print(PIN)')
	@touch $@
