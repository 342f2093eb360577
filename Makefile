PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# A file's tests share launches of ranks, so each file stays with one of the two workers.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# Asked each time rather than stamped, so that an upgrade of torch is noticed.
HOROVOD_IS_USABLE := $(BIN)/python -c "from harness.collectives.horovod_status import horovod_status; \
	raise SystemExit(not horovod_status().usable)"

# What `make test-quick` takes its tests from. A folder's new tests join by themselves; mark one
# `slow` to leave it out. Listing what runs also spares the imports of what does not.
QUICK := tests/config tests/optim tests/exactness \
	$(patsubst %,tests/determined/test_%.py,config names) \
	$(patsubst %,tests/docs/test_%.py,commands links) \
	$(patsubst %,tests/registry/test_%.py,errors families fastai fusing groups schedules wrappers) \
	$(patsubst %,tests/runs/test_%.py,encoding export folder metrics) \
	tests/launch/test_placement.py tests/search/test_planning.py tests/training/test_loop.py

.PHONY: help demo test test-quick test-long lint format bench wheel-check nccl-check gpu-kit \
	gpu-check horovod system-packages
.NOTPARALLEL:

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.* ## /\1:/p' Makefile | awk -F: '{ printf "make %-12s %s\n", $$1, $$2 }'

demo: $(VENV)/.installed-demo ## Train a small network on two ranks
	@$(HOROVOD_IS_USABLE) || $(BIN)/harness install-horovod --if-possible
	$(BIN)/harness run experiment.yaml

test: system-packages $(VENV)/.installed-dev horovod ## Run the tests; ARGS go to pytest
	$(PYTEST) -m "not long" $(ARGS)

test-long: system-packages $(VENV)/.installed-dev horovod ## Run the tests that `make test` leaves out
	$(PYTEST) -m long $(ARGS)

test-quick: $(VENV)/.installed-dev horovod ## Run a broad share of the tests in under two minutes
	$(PYTEST) -m "not slow and not long and not gpu" $(QUICK) $(ARGS)

lint: $(VENV)/.installed-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.installed-dev ## Format the code
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

bench: $(VENV)/.installed-bench horovod ## Time a step against other tools; ARGS go to the benchmark
	$(BIN)/python -m benchmarks.speed $(ARGS)

wheel-check: $(VENV)/.installed-demo horovod ## Install from a wheel and a git URL, and train there
	$(BIN)/python -m tools.check_distribution

nccl-check: $(VENV)/.installed-dev ## Compile Horovod with NCCL and load it, where nvcc exists
	$(BIN)/python -m tools.check_nccl_build

gpu-kit: $(VENV)/.installed-dev ## Download what gpu-check needs, into .gpu-kit
	$(BIN)/python -m tools.gpu_check.kit $(ARGS)

# It runs where no index can be reached, so it must not depend on $(VENV).
gpu-check: ## Run doctor and the GPU tests and benchmarks from the kit; ARGS name the parts
	$(PYTHON) -m tools.gpu_check $(ARGS)

# The targets that need Horovod install their extra first.
horovod:
	@$(HOROVOD_IS_USABLE) || $(BIN)/harness install-horovod

system-packages:
	@bash .ci/system-packages

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=23"

# One stamp for each extra. `compat` puts the checkout on the path, so new packages show up at once.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	@echo "Installing trial-harness[$*] into $(VENV). The first time, this takes a few minutes."
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check \
		--config-settings editable_mode=compat --editable ".[$*]"
	@touch $@
