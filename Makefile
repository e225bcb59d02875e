PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TARGETS := cpu ipu deepspeed

.PHONY: ipu test lint quick onebit released-faults verify

ipu: $(INSTALLED)
	$(BIN)/pytest suites/ --target ipu

test: $(INSTALLED)
	$(BIN)/pytest tests/

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: $(INSTALLED)
	for target in $(TARGETS); do $(BIN)/pytest suites/ --target $$target || exit; done

# Scenario B, on the last DeepSpeed release that has the 1-bit optimizers.
onebit: $(INSTALLED)
	python=$$(scripts/deepspeed-env $(BIN)/python 0.19.6) && \
		$(BIN)/pytest suites/ --target deepspeed:zero0 --target-python "$$python" -k onebit

released-faults: $(INSTALLED)
	$(BIN)/python benchmarks/released_faults.py

verify: released-faults
	for target in $(TARGETS); do \
		$(BIN)/pytest suites/ --target $$target --truestep-level full || exit; done
	$(BIN)/python benchmarks/false_alarms.py
	$(BIN)/python benchmarks/footprint.py $(TARGETS)
	$(BIN)/python benchmarks/warm_workers.py
	$(BIN)/python benchmarks/leaks.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,deepspeed]'
	touch $@
