PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TARGETS := cpu ipu

.PHONY: ipu test lint quick verify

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

verify: $(INSTALLED)
	for target in $(TARGETS); do \
		$(BIN)/pytest suites/ --target $$target --truestep-level full || exit; done
	$(BIN)/python benchmarks/false_alarms.py
	$(BIN)/python benchmarks/footprint.py $(TARGETS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
