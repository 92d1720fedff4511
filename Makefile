# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
# Passed to the demo or to pytest, as in `make demo ARGS="--backend gloo"`.
ARGS ?=
MATRIX ?= 2.9.1 2.11.0 2.14.1 2.16.0
MATRIX_DIR ?= .venv-matrix

export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := "$(abspath $(VENV))/bin/python"
PIP := $(PY) -m pip --disable-pip-version-check install --quiet
# A release's files stay as they were released.
FROZEN_FILES = $(wildcard tests/released/*/include/* tests/released/*/samples/*)
NATIVE_FILES = $(filter-out $(FROZEN_FILES),$(shell find bindings cshim ddpffi examples tests -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.hpp'))
# An environment outside the checkout may last have served another one.
DONE := $(VENV)/.done/torch-$(TORCH)-$(firstword $(shell pwd | cksum))

.PHONY: demo embed embed-toolchains benchmark-packages test test-slow test-gpu matrix lint format clean

demo: $(DONE)/examples
	@$(PY) -m ddpffi build >/dev/null
	$(PY) examples/mnist/train.py $(ARGS)

# The packages for Go, Ruby and Rust, the examples in other languages, and jobs that mix them.
embed: embed-toolchains $(DONE)/examples $(DONE)/test
	@$(PY) -m ddpffi build >/dev/null
	$(PY) -m pytest -m slow --numprocesses=3 --dist=loadfile --durations=5 \
	  tests/bindings tests/examples/test_embed.py $(ARGS)

benchmark-packages: embed-toolchains $(DONE)/torch
	@PKG_CONFIG_PATH="$$($(PY) -m ddpffi config --pkg-config-dir)" \
	  $(MAKE) --silent -C bindings benchmark PYTHON=$(PY)

embed-toolchains:
	@$(MAKE) --no-print-directory -C examples/embed toolchains

# A file stays on one worker, so that its fixtures are made once. Each worker imports torch.
test: $(DONE)/examples $(DONE)/test
	@$(PY) -m ddpffi build >/dev/null
	$(PY) -m pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile $(ARGS)

test-slow: $(DONE)/examples $(DONE)/test $(DONE)/test-slow
	@$(PY) -m ddpffi build >/dev/null
	$(PY) -m pytest -m slow $(ARGS)

test-gpu: $(DONE)/test
	@$(PY) -m ddpffi build >/dev/null
	@$(PY) -c "import ddpffi; ddpffi.cuda.set_device(0)"
	$(PY) -m pytest -m gpu $(ARGS)
	$(PY) examples/benchmark/train.py --device cuda \
	  --ranks "$$($(PY) -c 'import ddpffi; print(ddpffi.cuda.device_count())')"

# The tests on each release, in an environment of its own (about 6 GB).
matrix: $(DONE)/torch
	@failed=; \
	export DDPFFI_TEST_OTHER_TORCH="$$($(PY) -m ddpffi config --torch-dir)"; \
	for release in $(MATRIX); do \
	  $(MAKE) test TORCH=$$release VENV="$(MATRIX_DIR)/torch-$$release" || failed="$$failed $$release"; \
	done; \
	if [ -n "$$failed" ]; then echo "failed on torch$$failed"; exit 1; fi; \
	echo "passed on torch $(MATRIX)"

lint: $(DONE)/examples $(DONE)/test $(DONE)/lint
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	@echo clang-format; clang-format --dry-run -Werror $(NATIVE_FILES)
	$(PY) tools/run_clang_tidy.py "$$($(PY) -m ddpffi build -Dwerror=true)"

format: $(DONE)/lint
	$(PY) -m ruff check --fix-only
	$(PY) -m ruff format
	@echo clang-format; clang-format -i $(NATIVE_FILES)

clean:
	rm -rf build dist

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 10))" || \
	  { echo "ddpffi needs Python 3.10 or newer: choose one with PYTHON=" >&2; exit 1; }
	@$(PYTHON) -c "import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path('include') + '/Python.h'))" || \
	  { echo "ddpffi needs Python's headers: apt install python3-dev" >&2; exit 1; }
	$(PYTHON) -m venv "$(VENV)" || { rm -f "$@"; exit 1; }

$(DONE)/torch: pyproject.toml | $(VENV)/pyvenv.cfg
	@rm -rf "$(VENV)/.done"
	$(PIP) "torch==$(TORCH)" -e .
	@if [ -e "$$($(PY) -m ddpffi config --torch-dir)/lib/libtorch_cuda.so" ]; then $(PIP) -e ".[cuda]"; fi
	@mkdir -p "$(@D)" && touch "$@"

# One of the package's extras.
$(DONE)/examples $(DONE)/test $(DONE)/test-slow $(DONE)/lint: $(DONE)/torch
	$(PIP) "torch==$(TORCH)" -e ".[$(@F)]"
	@touch "$@"
