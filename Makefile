PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TARGETS := cpu ipu deepspeed cerebras
EVERY_TARGET = $(TARGETS:%=--target %) --target-python "cerebras=$$(scripts/cerebras-env)"
TORCHAX = "$$(scripts/torchax-env $(BIN)/python)"

.PHONY: ipu test lint quick cerebras cerebras-env torchax onebit install released-faults selftest verify

ipu: $(INSTALLED)
	$(BIN)/pytest suites/ --target ipu

test: $(INSTALLED)
	$(BIN)/pytest tests/ -n 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: $(INSTALLED) cerebras-env
	$(BIN)/pytest suites/ -n 2 $(EVERY_TARGET)

cerebras: $(INSTALLED) cerebras-env
	$(BIN)/pytest suites/ --target cerebras --target-python "$$(scripts/cerebras-env)"

cerebras-env:
	@scripts/cerebras-env

torchax: $(INSTALLED)
	$(TORCHAX) -m truestep run --target torchax -n 2

# Scenario B, on the last DeepSpeed release that has the 1-bit optimizers.
onebit: $(INSTALLED)
	python=$$(scripts/deepspeed-env $(BIN)/python 0.19.6) && \
		$(BIN)/pytest suites/ --target deepspeed:zero0 --target-python "$$python" -k onebit

# From a wheel on the oldest Python that we claim, and from git on the newest.
install:
	python=$$(scripts/conda-env 3.10 2.10) && scripts/try-install wheel "$$python" -n 2
	python=$$(scripts/conda-env 3.14 2.10) && scripts/try-install git "$$python"

released-faults: $(INSTALLED)
	$(BIN)/python benchmarks/released_faults.py

selftest: $(INSTALLED) cerebras-env
	$(BIN)/truestep selftest $(EVERY_TARGET)
	$(TORCHAX) -m truestep selftest --target torchax

verify: released-faults selftest
	$(BIN)/pytest suites/ --truestep-level full -n 2 $(EVERY_TARGET)
	$(BIN)/pytest suites/ --truestep-level full --benchmark-only $(EVERY_TARGET)
	$(TORCHAX) -m truestep run --target torchax --truestep-level full
	$(BIN)/python benchmarks/footprint.py cpu ipu deepspeed
	for script in false_alarms warm_workers leaks timing_overhead slowdowns report_size \
		convergence large_models; do $(BIN)/python benchmarks/$$script.py || exit; done

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,deepspeed]'
	touch $@
