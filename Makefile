# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-matrix soak lint

demo: $(VENV)/.demo
	$(BIN)/python examples/demo/run.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# Every layout resumes from every other. `make test` runs a covering set of these pairs.
test-matrix: $(VENV)/.dev
	SHARDED_CKPT_MATRIX=all $(BIN)/python -m pytest --quiet tests/layouts/test_matrix.py

# A thousand kills, and the parsers' fuzzers at length.
soak: $(VENV)/.dev
	$(BIN)/python -m tests.faults.soak
	SHARDED_CKPT_SOAK=1 $(BIN)/python -m pytest --timeout 3600 tests/faults/test_malformed.py tests/foreign/test_untrusted.py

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
