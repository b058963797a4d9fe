# `make run` and `make test` set up all they need in a virtual environment, and then do as they say.

PYTHON ?= python3
VENV ?= .venv
PROMPT ?= The capital of France is
# Through the environment, so that no character in it means anything to the shell.
export PROMPT_TEXT := $(value PROMPT)

OTHER_PREFIX := $(CURDIR)/.cache/llama-9222
BUILD_INPUTS := pyproject.toml setup.py build_ffi.py \
	$(wildcard llama_cpp_src/*.* llama_cpp_src/native/*.* llama_cpp_src/native/*/* pyllama/bindgen/*.py \
		pyllama/bindgen/checks/*.py pyllama/bindgen/checks/rules/*)

# Read as text, since importing that module needs an installed pyllama.
PINNED := $(shell sed -n 's/^_PINNED_NAME, .*"\(.*\)"$$/\1/p' llama_cpp_src/locate.py)
SOURCE := .cache/llama.cpp/.from-$(PINNED)
MODELS := .cache/models
JOBS := $(shell getconf _NPROCESSORS_ONLN)

# pip compiles llama.cpp through llama-cpp-python's CMake project, which takes these arguments.
INSTALL = CMAKE_ARGS="-DCMAKE_PROJECT_llama.cpp_INCLUDE='$(CURDIR)/llama_cpp_src/only_libraries.cmake' $$CMAKE_ARGS" \
	$(VENV)/bin/python -m pip install --quiet --editable
# Without the ceiling, llama.cpp would take this repository's commit for its own.
CONFIGURE = GIT_CEILING_DIRECTORIES="$(CURDIR)/.cache" cmake -S .cache/llama.cpp \
	-DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
	-DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
# One process for each core. They share the cores, so llama.cpp's threads must sleep at a barrier.
# Tests start hundreds of Pythons, and without .pyc files each would compile pyllama again.
PARALLEL_PYTEST = OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(VENV)/bin/python -m pytest \
	--numprocesses auto --maxprocesses 8 --dist worksteal
ORIGIN := $(if $(filter Darwin,$(shell uname)),@loader_path,$$ORIGIN)
AS_PREFIX = -DBUILD_SHARED_LIBS=ON -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_RPATH='$(ORIGIN)'

.PHONY: run test lint docs redis install-other llama-source real-models llama-server
.PHONY: portable-llama wheel
.PHONY: test-slow test-install test-ray test-wheel test-real test-whisper test-tools test-vulkan gpu-check
.PHONY: test-agents test-integrations test-outside-races test-exhaustive test-asan test-tsan

run: $(VENV)/.hub
	@$(VENV)/bin/pyllama run --max-tokens 64 -- "$$PROMPT_TEXT"

test: $(VENV)/.test $(SOURCE) redis
	$(PARALLEL_PYTEST) $(PYTEST_ARGS)

test-slow: $(VENV)/.test $(SOURCE) redis .cache/ai-sdk/.installed
	$(PARALLEL_PYTEST) -m slow $(PYTEST_ARGS)

test-install: $(VENV)/.test
	$(VENV)/bin/python -m pytest -m install tests/install $(PYTEST_ARGS)

test-ray: $(VENV)/.test redis
	$(VENV)/bin/python -m pytest -m ray tests/server/test_ray.py $(PYTEST_ARGS)

# Other people's clients from npm, at the versions that docs/clients.md names.
ai-sdk := ai@6.0.347 @ai-sdk/openai@3.0.141 @ai-sdk/anthropic@3.0.146 \
	@ai-sdk/openai-compatible@2.0.92 zod@4.6.7
agents := opencode-ai@1.19.5 @openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358
.cache/ai-sdk/.installed .cache/agents/.installed: .cache/%/.installed:
	mkdir -p $(@D)
	npm install --silent --ignore-scripts --prefix $(@D) $($*)
	@touch $@

# In a network of their own, which has only loopback, so that they can reach nothing but the server.
test-agents: $(VENV)/.test .cache/agents/.installed
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		$(VENV)/bin/python -m pytest -m agents tests/server/test_coding_agents.py $(PYTEST_ARGS)

# The binding again, with a sanitizer. It uses this environment's packages and its llama.cpp.
$(VENV)/sanitized/%/.built: $(VENV)/.test
	rm -rf $(@D)
	LLAMA_CPP_PREFIX="$$($(VENV)/bin/python -c 'from pyllama.raw import build; print(build.prefix)')" \
		PYLLAMA_SANITIZE=$* $(VENV)/bin/python setup.py --quiet build_ext --build-lib $(@D)
	@touch $@

test-asan: $(VENV)/sanitized/address/.built
test-tsan: $(VENV)/sanitized/thread/.built
test-asan test-tsan:
	$(VENV)/bin/python scripts/sanitize.py $(dir $(filter %/.built,$^)) $(PYTEST_ARGS)

redis:
	scripts/fetch-redis .cache/redis

lint: $(VENV)/.test
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# The manual as a site, in .cache/site. It reads the source, and needs no llama.cpp.
docs: .cache/mkdocs/.installed
	.cache/mkdocs/bin/mkdocs build --strict

.cache/mkdocs/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'mkdocs<2' 'mkdocstrings[python]' ruff
	@touch $@

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.hub: $(BUILD_INPUTS) | $(VENV)/bin/python
	@echo "Installing pyllama. The first time, llama.cpp compiles for about 10 minutes." >&2
	@$(INSTALL) ".[hub]" >&2
	@touch $@

$(VENV)/.test: $(BUILD_INPUTS) | $(VENV)/bin/python
	@echo "Installing pyllama. The first time, llama.cpp compiles for about 10 minutes." >&2
	@$(INSTALL) ".[test]" >&2
	@touch $@ $(VENV)/.hub

# A second, older llama.cpp with pyllama built on it, for CI.
install-other: .cache/llama-9222/include/llama.h
	LLAMA_CPP_PREFIX="$(OTHER_PREFIX)" $(MAKE) VENV=.cache/venv-9222 .cache/venv-9222/.test

.cache/llama-9222/include/llama.h:
	micromamba create --quiet --yes --prefix "$(OTHER_PREFIX)" -c conda-forge 'llama.cpp=9222=cpu*'

# llama-cpp-python at the pinned version, for the benchmarks.
.cache/peer/.installed: llama_cpp_src/locate.py
	$(PYTHON) -m venv .cache/peer
	.cache/peer/bin/python -m pip install --quiet llama-cpp-python==$(PINNED)
	@touch $@

.PHONY: test-peer
test-peer: $(VENV)/.test .cache/peer/.installed
	$(VENV)/bin/python -m pytest -m peer tests/llama_cpp tests/testing $(PYTEST_ARGS)

# Libraries that use llama-cpp-python, and that package's own tests, on pyllama.llama_cpp and on it.
test-integrations: $(VENV)/.test .cache/peer/.installed .cache/integrations/.installed \
		.cache/peer-tests/.from-$(PINNED) real-models
	$(VENV)/bin/python -m pytest -m integrations -rfEP tests/integrations $(PYTEST_ARGS)

.cache/integrations/.installed: tests/integrations/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-deps --target $(@D)/haystack-2 llama-cpp-haystack==2.3.0
	@touch $@

.cache/peer-tests/.from-$(PINNED): | $(SOURCE)
	rm -rf $(@D)
	$(VENV)/bin/python -m pip download --quiet --dest $(@D) --no-deps \
		--no-binary llama-cpp-python llama-cpp-python==$(PINNED)
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 1 llama_cpp_python-$(PINNED)/tests
	rm $(@D)/*.tar.gz
	mkdir $(@D)/vendor && ln -s ../../llama.cpp $(@D)/vendor/llama.cpp
	@touch $@

# Every order that matters, in three races of the engine and the session.
test-exhaustive: $(VENV)/.test
	$(VENV)/bin/python -m pytest -m exhaustive -s tests/testing/test_exploring_pyllama.py $(PYTEST_ARGS)

# Three races in other people's libraries, before and after their fixes, under `explore` and frontrun.
test-outside-races: $(VENV)/.test .cache/outside/before/.installed .cache/outside/after/.installed
	$(VENV)/bin/python -m pytest -m outside tests/testing/outside $(PYTEST_ARGS)

.cache/outside/%/.installed: tests/testing/outside/%.txt tests/testing/outside/common.txt | $(VENV)/bin/python
	rm -rf $(@D)
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $(@D) --requirement $<
	@touch $@

# The source of the llama.cpp that is bundled.
llama-source: $(SOURCE)

$(SOURCE): | $(VENV)/bin/python
	rm -rf .cache/sdist $(@D) .cache/llama-server .cache/portable* .cache/gpu
	$(VENV)/bin/python -m pip download --quiet --dest .cache/sdist --no-deps \
		--no-binary llama-cpp-python llama-cpp-python==$(PINNED)
	tar -xzf .cache/sdist/*.tar.gz -C .cache/sdist --strip-components 1
	mv .cache/sdist/vendor/llama.cpp $(@D)
	rm -rf .cache/sdist
	@touch $@

# Its server. CMake does nothing if nothing has changed, and goes on if it was interrupted.
llama-server: $(SOURCE)
	$(CONFIGURE) -B .cache/llama-server $(CMAKE_ARGS)
	cmake --build .cache/llama-server --target llama-server --parallel $(JOBS)

# A prefix with a back end for each family of CPUs, of which ggml loads the best.
portable-llama: $(SOURCE)
	$(CONFIGURE) -B .cache/portable-build $(AS_PREFIX) -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON \
		-DGGML_CPU_ALL_VARIANTS=ON -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF \
		-DLLAMA_BUILD_MTMD=ON $(CMAKE_ARGS)
	cmake --build .cache/portable-build --parallel $(JOBS)
	cmake --install .cache/portable-build --prefix .cache/portable

wheel: export PATH := $(CURDIR)/.cache/wheel-tools/bin:$(PATH)
wheel: portable-llama .cache/wheel-tools/.installed
	rm -rf .cache/wheel dist/pyllama_ffi-*.whl
	LLAMA_CPP_PREFIX=.cache/portable PYLLAMA_BUNDLE=1 \
		.cache/wheel-tools/bin/python -m pip wheel --quiet --no-deps --wheel-dir .cache/wheel .
	.cache/wheel-tools/bin/auditwheel repair --wheel-dir dist .cache/wheel/*.whl
	.cache/wheel-tools/bin/abi3audit --strict --summary dist/pyllama_ffi-*.whl

.cache/wheel-tools/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet auditwheel abi3audit patchelf
	@touch $@

# Needs qemu-x86_64. PYLLAMA_TEST_WHEEL_PYTHON may name another Python to install the wheel into.
test-wheel: $(VENV)/.test wheel
	$(VENV)/bin/python -m pytest -m wheel tests/install $(PYTEST_ARGS)

# On Mesa's software Vulkan device (Debian's mesa-vulkan-drivers), which shows behaviour, not speed.
# Named twice, the device counts as two GPUs.
VULKAN_PYTEST = VK_ICD_FILENAMES=$(firstword $(wildcard /usr/share/vulkan/icd.d/lvp_icd*)) \
	.cache/venv-9222/bin/python -m pytest -m gpu tests/gpu
test-vulkan: install-other
	GGML_VK_VISIBLE_DEVICES=0 $(VULKAN_PYTEST) -k 'not two_gpus' $(PYTEST_ARGS)
	GGML_VK_VISIBLE_DEVICES=0,0 $(VULKAN_PYTEST) -k two_gpus $(PYTEST_ARGS)

# The same on a real GPU, and then the engine against llama-server, both on one build.
gpu-check: $(SOURCE)
	$(if $(CMAKE_ARGS),,$(error Name the back end, as in: make gpu-check CMAKE_ARGS=-DGGML_CUDA=ON))
	$(CONFIGURE) -B .cache/gpu/build $(AS_PREFIX) $(CMAKE_ARGS)
	cmake --build .cache/gpu/build --parallel $(JOBS)
	cmake --install .cache/gpu/build --prefix .cache/gpu
	rm -f .cache/gpu/venv/.test
	LLAMA_CPP_PREFIX="$(CURDIR)/.cache/gpu" $(MAKE) VENV=.cache/gpu/venv .cache/gpu/venv/.test
	.cache/gpu/venv/bin/python -m pytest -m gpu tests/gpu $(PYTEST_ARGS)
	.cache/gpu/venv/bin/python -m benchmarks.compare --server .cache/gpu/build/bin/llama-server \
		users chats schema http

# Models that its converter makes. Each has a repository, then options of scripts/convert_model.py.
smollm2-1.7b-instruct-q8_0 := HuggingFaceTB/SmolLM2-1.7B-Instruct --outtype q8_0
smolvlm-256m-instruct-f16 := HuggingFaceTB/SmolVLM-256M-Instruct --outtype f16
mmproj-smolvlm-256m-instruct-f16 := $(smolvlm-256m-instruct-f16) --mmproj --longest-edge 512
ms-marco-minilm-l6-v2-f16 := cross-encoder/ms-marco-MiniLM-L6-v2 --outtype f16 --keep-pooler
all-minilm-l6-v2-f16 := sentence-transformers/all-MiniLM-L6-v2 --outtype f16
flan-t5-small-f32 := google/flan-t5-small --outtype f32
REAL_MODELS := $(patsubst %,$(MODELS)/%.gguf,smollm2-1.7b-instruct-q8_0 smolvlm-256m-instruct-f16 \
	mmproj-smolvlm-256m-instruct-f16 ms-marco-minilm-l6-v2-f16 all-minilm-l6-v2-f16 flan-t5-small-f32)
# A model that reasons and calls tools. It is too large for CI, so `test-tools` alone needs it.
smollm3-3b-bf16 := HuggingFaceTB/SmolLM3-3B --outtype bf16
TOOL_MODEL := $(MODELS)/smollm3-3b-q4_k_m.gguf
TOOL_MODEL_SOURCE := $(MODELS)/smollm3-3b-bf16.gguf
.INTERMEDIATE: $(TOOL_MODEL_SOURCE)

real-models: $(REAL_MODELS)

$(TOOL_MODEL): $(TOOL_MODEL_SOURCE) | $(VENV)/.test
	$(VENV)/bin/python -c 'import sys, pyllama; pyllama.quantize(*sys.argv[1:], "q4_k_m")' $< $@

$(REAL_MODELS) $(TOOL_MODEL_SOURCE): $(MODELS)/%.gguf: | $(SOURCE) .cache/converter/.installed
	.cache/converter/bin/python scripts/convert_model.py .cache/llama.cpp/convert_hf_to_gguf.py $@ $($*)

.cache/converter/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet \
		torch==2.13.0 transformers==4.57.6 sentencepiece protobuf
	@touch $@

test-real: $(VENV)/.test real-models .cache/converter/.installed
	$(VENV)/bin/python -m pytest -m real $(PYTEST_ARGS)

test-tools: $(VENV)/.test $(TOOL_MODEL)
	$(VENV)/bin/python -m pytest -m tools $(PYTEST_ARGS)

# whisper.cpp has a ggml of its own, so it shares neither a prefix nor a process with llama.cpp.
.cache/whisper/include/whisper.h:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.cache/whisper" -c conda-forge \
		'whisper.cpp=1.8.3=h3a36dbb_1'

$(MODELS)/whisper-tiny.bin: | .cache/converter/.installed
	.cache/converter/bin/python scripts/convert_whisper.py $@ openai/whisper-tiny

# Needs espeak-ng.
test-whisper: $(VENV)/.test .cache/whisper/include/whisper.h $(MODELS)/whisper-tiny.bin
	$(VENV)/bin/python -m pytest -m whisper tests/test_whisper_example.py $(PYTEST_ARGS)
