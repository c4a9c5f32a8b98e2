# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
COMPAT ?= .venv-compat

.PHONY: demo test test-slow test-long test-matrix test-compat test-oldest test-newest test-install test-gpu soak bench lint

demo: $(VENV)/.demo
	$(BIN)/python examples/demo/run.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not slow and not long'

# Launchers, installs, recipes, the demo, and sweeps over many layouts or faults.
test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'slow and not long'

# What CI has no time for. Run it before a release.
test-long: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m long

# On one GPU. It installs and downloads nothing, so PYTHON must have a CUDA build of torch, this package, the hosts
# and pytest.
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "this torch sees no GPU"'
	$(PYTHON) -m pytest -m cuda tests/machines/test_gpu.py tests/machines/test_gpu_hosts.py \
		tests/faults/test_background.py tests/layouts/test_optimizers.py tests/layouts/test_scopes.py

# Every layout resumes from every other. `make test-slow` runs a covering set of these pairs.
test-matrix: $(VENV)/.dev
	SHARDED_CKPT_MATRIX=all $(BIN)/python -m pytest --quiet tests/layouts/test_matrix.py

test-compat: test-oldest test-newest test-install

# The core tests on the oldest or the newest libraries, which also resume what the other environment saved.
test-oldest: export SHARDED_CKPT_OTHER_PYTHON := $(abspath $(COMPAT))/newest/bin/python
test-newest: export SHARDED_CKPT_OTHER_PYTHON := $(abspath $(COMPAT))/oldest/bin/python
test-oldest test-newest: test-%: $(COMPAT)/oldest/.ready $(COMPAT)/newest/.ready
	$(COMPAT)/$*/bin/python -m pytest --quiet --numprocesses 2 --dist worksteal @tests/compatibility/core-tests.txt

# Installs into empty environments. `make test-slow` borrows the dependencies instead.
test-install: $(VENV)/.dev
	SHARDED_CKPT_INSTALL=clean $(BIN)/python -m pytest --quiet tests/install

# A thousand kills, 200 interruptions of the trainers, and the parsers' fuzzers and the property tests at length.
soak: $(VENV)/.dev
	$(BIN)/python -m tests.faults.soak
	$(BIN)/python -m tests.preemption.soak
	SHARDED_CKPT_SOAK=1 $(BIN)/python -m pytest --timeout 3600 tests/faults/test_malformed.py tests/foreign/test_untrusted.py \
		tests/engine/test_against_stock.py tests/data/test_every_sample_once.py

# On an idle machine, a part at a time. docs/performance.md has the method, and the parts that this leaves out.
PARTS ?= engine:large engine:many stall scale traffic preemption chart
bench: $(VENV)/.dev
	$(INSTALL) --requirement benchmarks/requirements.txt
	for part in $(PARTS); do $(BIN)/python -m benchmarks $$part || exit; done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes first, so that nothing else chooses its build.
$(VENV)/.demo: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) torch
	$(INSTALL) --editable '.[lightning,accelerate]' transformers
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(INSTALL) --editable '.[deepspeed,s3]' --group dev
	$(INSTALL) --no-deps torchrec fbgemm-gpu-cpu
	touch $@

$(COMPAT)/oldest/.ready: PINS := --constraint constraints-oldest.txt
$(COMPAT)/%/.ready: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet $(PINS) torch
	$(@D)/bin/python -m pip install --quiet $(PINS) --editable '.[lightning,accelerate,deepspeed,s3]' --group test
	touch $@
