PYTHON ?= python3
BACKEND ?=
TEST_PROCESSES ?= 2
BIN := .venv/bin
NATIVE := $(shell find worker_service/layaway/worker/native -name "*.cmake" -o -name "*.cpp" -o -name "*.h")
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I protos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	protos/layaway/v1/*.proto

.PHONY: help install wheels demo test lint protos bench classifier soak fuzz test-changes test-network \
	test-models test-reference test-clients test-deploy test-device test-vulkan test-install \
	test-kernels test-upstreams test-console

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

install: ## Install into .venv; BACKEND=cuda|vulkan|metal|cpu builds llama.cpp for that device
	PYTHON="$(PYTHON)" BACKEND="$(BACKEND)" scripts/install.sh

wheels: ## Make wheels for any x86-64 machine in dist/wheels; BACKEND=cuda|vulkan adds a GPU
	PYTHON="$(PYTHON)" BACKEND="$(BACKEND)" scripts/wheels.sh

.venv/installed: pyproject.toml $(NATIVE)
	$(MAKE) install

# As .venv/installed, without the development tools.
.venv/runnable: pyproject.toml $(NATIVE)
	PYTHON="$(PYTHON)" BACKEND="$(BACKEND)" EXTRAS=all scripts/install.sh

demo: .venv/runnable ## Start two workers and show where a few prompts go
	$(BIN)/python scripts/demo.py

test: .venv/installed ## Run the tests, two files at a time; TEST_PROCESSES=0 runs them in order
	$(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist loadgroup

protos: .venv/installed ## Regenerate the code from the .proto files
	$(call PROTOC,protos)

lint: .venv/installed ## Check style, types, layers and the protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint protos
	@fresh=$$(mktemp -d) && $(call PROTOC,$$fresh) && for file in $$fresh/layaway/v1/*; do \
		cmp $$file protos/layaway/v1/$${file##*/} || { echo "Stale: run make protos"; exit 1; }; \
	done; rm -r $$fresh
	PATH="$(CURDIR)/$(BIN):$$PATH" scripts/check-breaking.sh

.venv-reference/installed: tests/reference/requirements.txt
	$(PYTHON) -m venv .venv-reference
	.venv-reference/bin/pip install --quiet -r $<
	touch $@

test-reference: .venv/installed .venv-reference/installed ## Compare with torch's Laya and transformers
	$(BIN)/pytest --timeout 3600 tests/reference

test-models: .venv/installed ## Pull Granite with llama.cpp's converter, and test on it; installs torch
	$(BIN)/pytest --timeout 1800 tests/real_models

test-upstreams: .venv/installed ## Serve from a real llama-server and a real Ollama; needs micromamba
	tests/upstream/real_servers/install-ollama.sh
	$(BIN)/pytest --timeout 1800 tests/upstream/real_servers

tests/agents/node_modules/installed: tests/agents/package.json
	cd tests/agents && npm install --no-audit --no-fund
	touch $@

test-clients: .venv/installed tests/agents/node_modules/installed ## Run the examples and real agents
	$(BIN)/pytest --timeout 900 tests/examples
	tests/agents/offline.sh $(BIN)/pytest --timeout 900 tests/agents

test-console: .venv/installed ## Use the console in headless Chromium
	$(BIN)/pytest tests/console

test-deploy: .venv/installed ## Check the chart, the alerts and the dashboard with real tools
	$(BIN)/pytest --timeout 900 tests/deploy

test-changes: .venv/installed ## Change a server's models and keys 20 times under load
	$(BIN)/pytest tests/changes

test-network: .venv/installed ## Break the network between a router and workers, in namespaces
	$(BIN)/pytest -rs tests/network

test-install: .venv/installed ## Install from a wheel and from git, outside the checkout
	$(BIN)/pytest --timeout 1800 tests/install

test-kernels: .venv/installed ## Check the CPU kernels under sanitizers, and for Arm under qemu
	$(BIN)/pytest --timeout 900 tests/native/standalone

TEST_DEVICE = DEVICE="$(1)" $(2)/pytest --timeout 1800 --capture no tests/device

test-device: .venv/installed ## Run the worker's contract and the fitting tests on DEVICE, such as cuda0
	$(call TEST_DEVICE,$(DEVICE),$(BIN))

test-vulkan: ## Run test-device on vulkan0, from an environment of its own
	PYTHON="$(PYTHON)" BACKEND=vulkan VENV=.venv-vulkan scripts/install.sh
	$(call TEST_DEVICE,vulkan0,.venv-vulkan/bin)

soak: .venv/installed ## Run 20 minutes of mixed load and faults; SOAK_SECONDS changes that
	$(BIN)/pytest --timeout 0 --capture no tests/soak

fuzz: .venv/installed ## Fuzz five parsers for 10 minutes each; ONLY="a b" picks some
	$(BIN)/pip install --quiet -e ".[fuzz]"
	$(BIN)/python -m tests.fuzz $(ONLY)

classifier: .venv/installed ## Rebuild the scorer's built-in classifier
	$(BIN)/python scorer_service/build_classifier.py

bench: .venv/installed .venv-reference/installed ## Run the benchmarks; ONLY="a b" picks some
	$(BIN)/pip install --quiet -e ".[bench]"
	$(BIN)/python -m benchmarks $(ONLY)
