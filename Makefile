# Everything that these targets install or make goes into .venv/ and .local/, which git ignores.
# The system's Python comes first: it is built with optimisations, and pyenv's is a tenth slower.
PYTHON ?= $(or $(shell for p in /usr/bin/python3 python3 python3.15 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done),python3)
LISTEN ?= 127.0.0.1:8080
PODMAN ?= podman
NEW_LLAMA := 1.0.0
OLD_LLAMA := 9222
LLAMA_BUILD ?= $(NEW_LLAMA)

BIN := .venv/bin
RUN_ENV := .venv/.runs
ENV := .venv/.ready
MODELS := .local/models
TINY := $(MODELS)/tiny-a.gguf
SMALL := $(MODELS)/smollm2-135m.gguf
LARGE := $(MODELS)/smollm2-360m.gguf
PINNED_PATH := PATH="$(CURDIR)/.local/bin-$(LLAMA_BUILD):$(CURDIR)/$(BIN):$$PATH"

export HF_HUB_DISABLE_TELEMETRY := 1
# With this set, every test worker would compile the tests again at each run.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-unit test-old test-podman test-clients test-open-webui test-peers test-machine test-windows soak simulate bench gpu-check lint test-setup clean
.DELETE_ON_ERROR:

run: $(RUN_ENV) $(SMALL) $(LARGE)
	@$(BIN)/python -m tools.install_programs .local llama-server
	@printf '\nWhen swapper says that it is listening, try this in another terminal. Then ask "editor".\n\n'
	@printf '%s\n\n' "  curl http://$(LISTEN)/v1/chat/completions -d '{\"model\": \"architect\", \"messages\": [{\"role\": \"user\", \"content\": \"What is the capital of France?\"}]}'"
	@PATH="$(CURDIR)/.local/bin:$$PATH" exec $(BIN)/swapper serve --config configs/demo.yaml --listen $(LISTEN)

test: test-setup
	@$(BIN)/python -m compileall -q swapper tests/support
	$(PINNED_PATH) pytest -n 4 --dist worksteal $(ARGS)

test-unit: $(ENV)
	$(BIN)/pytest tests/unit $(ARGS)

test-old:
	$(MAKE) test LLAMA_BUILD=$(OLD_LLAMA)

test-podman: test-setup
	PODMAN="$(PODMAN)" $(PINNED_PATH) pytest tests/e2e/test_containers.py $(ARGS)

test-clients: test-setup $(LARGE) .local/aider/bin/aider .local/agents/package.json
	@$(BIN)/python -m tools.install_programs .local ollama
	$(PINNED_PATH) pytest -rP tests/clients --ignore tests/clients/test_open_webui.py $(ARGS)

test-open-webui: test-setup .local/open-webui/bin/open-webui
	$(PINNED_PATH) pytest -rP tests/clients/test_open_webui.py $(ARGS)

test-peers: test-setup
	@$(BIN)/python -m tools.install_programs .local ollama
	$(PINNED_PATH) pytest tests/peers $(ARGS)

test-machine: test-setup
	$(PINNED_PATH) pytest tests/machine $(ARGS)

test-windows: $(ENV) $(TINY)
	$(BIN)/python -m tools.wine .local --timeout 400 tests/windows tests/unit $(ARGS)

soak: test-setup
	$(PINNED_PATH) python -m tests.support.soak $(ARGS)

simulate: test-setup
	$(BIN)/python -m tests.simulation.world $(ARGS)

bench: test-setup
	$(PINNED_PATH) python -m benchmarks $(ARGS)

gpu-check: $(ENV) $(TINY)
	@$(BIN)/python -m tools.install_programs .local llama-server
	PATH="$(CURDIR)/.local/bin:$(CURDIR)/$(BIN):$$PATH" python -m benchmarks.gpu_check $(ARGS)

test-setup: $(ENV) $(TINY) $(SMALL)
	@for build in $(NEW_LLAMA) $(OLD_LLAMA); do $(BIN)/python -m tools.install_programs .local \
		llama-server chromium nats-server zsh fish --build $$build --links bin-$$build || exit; done

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 swapper
	$(BIN)/lint-imports

clean:
	rm -rf .venv .local

$(RUN_ENV): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'swapper needs Python 3.11 or later. Name one with: make PYTHON=/path/to/python'; exit 1; }
	@$(PYTHON) -m venv .venv || { echo 'On Debian and Ubuntu, run: sudo apt install python3-venv'; exit 1; }
	@echo 'Installing swapper into .venv, with what converts the two models of the demo'
	@$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable . gguf ml_dtypes safetensors
	@touch $@

$(ENV): requirements-dev.txt $(RUN_ENV)
	@echo 'Installing the tools for development into .venv'
	@$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	@touch $@

# Aider has an environment of its own, as its pins clash with everything else. It needs Python 3.12 or older.
.local/aider/bin/aider:
	$(PYTHON) -m venv .local/aider
	.local/aider/bin/python -m pip install --quiet aider-chat==0.86.2

.local/open-webui/bin/open-webui:
	$(PYTHON) -m venv .local/open-webui
	.local/open-webui/bin/python -m pip install --quiet open-webui==0.12.4

.local/agents/package.json:
	@command -v npm >/dev/null || { echo 'On Debian and Ubuntu, run: sudo apt install npm'; exit 1; }
	npm install --prefix .local/agents opencode-ai@1.19.5 @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358

$(TINY): tools/tiny_gguf.py | $(ENV)
	$(BIN)/python -m tools.tiny_gguf $(MODELS)

$(SMALL): | $(RUN_ENV)
	@$(BIN)/python -m tools.smollm2_to_gguf HuggingFaceTB/SmolLM2-135M-Instruct $@

$(LARGE): | $(RUN_ENV)
	@$(BIN)/python -m tools.smollm2_to_gguf HuggingFaceTB/SmolLM2-360M-Instruct $@
