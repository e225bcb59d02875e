PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TARGETS := cpu ipu deepspeed cerebras
EVERY_TARGET = $(TARGETS:%=--target %) --target-python "cerebras=$$(scripts/cerebras-env)"
TORCHAX = "$$(scripts/torchax-env $(BIN)/python)"
OLDEST := scripts/conda-env 3.10 2.10
NEWEST := scripts/conda-env 3.14 2.10
TESTS = $(BIN)/pytest tests/ -n 2 --dist loadgroup
MARKED := slow or browser or slurm or environment

# The checks start Python thousands of times, and each would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: ipu test test-rest test-slow test-browser test-slurm test-environment test-verify lint quick \
	cerebras cerebras-env environments second-device torchax onebit install released-faults selftest verify compiled \
	gpu-check full-level full-timed full-torchax

ipu: compiled
	$(BIN)/pytest suites/ --target ipu

# Needs nothing but .venv.
test: compiled
	$(TESTS) -m "not ($(MARKED) or verify)"

# The rest of what CI runs, and below it one marker at a time.
test-rest: compiled
	$(TESTS) -m "$(MARKED)"

test-slow: compiled
	$(TESTS) -m "slow and not (browser or slurm or environment)"

test-browser test-slurm test-environment test-verify: test-%: compiled
	$(TESTS) -m $*

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: compiled cerebras-env
	$(BIN)/pytest suites/ -n 2 $(EVERY_TARGET) --truestep-json .truestep/quick.json
	$(BIN)/python scripts/same-verdicts .truestep/quick.json

cerebras: compiled cerebras-env
	$(BIN)/pytest suites/ --target cerebras --target-python "$$(scripts/cerebras-env)"

cerebras-env:
	@scripts/cerebras-env

# Each is otherwise built on first use.
environments: cerebras-env
	scripts/python38-env
	$(OLDEST)
	$(NEWEST)

# A second device, on which a tensor that is left on the CPU is an error.
second-device: compiled
	$(BIN)/pytest suites/ --target torch --target-option device=standin \
		--target-option import=examples/python_device.py

torchax: compiled
	$(TORCHAX) -m truestep run --target torchax -n 2

# Scenario B, on the last DeepSpeed release that has the 1-bit optimizers.
onebit: compiled
	python=$$(scripts/deepspeed-env $(BIN)/python 0.19.6) && \
		$(BIN)/pytest suites/ --target deepspeed:zero0 --target-python "$$python" -k onebit

# From a wheel on the oldest Python that we claim, and from git on the newest.
install:
	python=$$($(OLDEST)) && scripts/try-install wheel "$$python" -n 2
	python=$$($(NEWEST)) && scripts/try-install git "$$python"

released-faults: compiled
	$(BIN)/python benchmarks/released_faults.py

selftest: compiled cerebras-env
	$(BIN)/truestep selftest $(EVERY_TARGET)
	$(TORCHAX) -m truestep selftest --target torchax

# It installs nothing, so that it works offline. GPU_CHECK takes its options, such as --most 1.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(GPU_PYTHON) benchmarks/gpu_check.py $(GPU_CHECK)

BENCHMARKS := false_alarms operator_alarms chance piece_alarms guard_alarms convergence model_sweep \
	operator_faults traincheck_faults unseen_faults guard_faults slowdowns leaks known_failures \
	footprint warm_workers large_models watch_cost guard_cost timing_overhead report_size speed
# What docs/measurements.md gives each of them. The seeds were not used for tuning.
operator_alarms_WORDS := --first-seed 200
piece_alarms_WORDS := --first-seed 100 --seeds 6
operator_faults_WORDS := --seed 100
guard_faults_WORDS := --seed 1
footprint_WORDS := cpu ipu deepspeed
warm_workers_WORDS := --sample 15

# It takes hours. Each part can be made alone, and `make -k` goes on after one that fails.
verify: test-verify released-faults selftest full-level full-timed full-torchax \
	$(BENCHMARKS:%=benchmark-%)

full-level: compiled cerebras-env
	$(BIN)/pytest suites/ --truestep-level full -n 2 $(EVERY_TARGET)

full-timed: compiled cerebras-env
	$(BIN)/pytest suites/ --truestep-level full --benchmark-only $(EVERY_TARGET)

full-torchax: compiled
	$(TORCHAX) -m truestep run --target torchax --truestep-level full

benchmark-%: compiled
	$(BIN)/python benchmarks/$*.py $($*_WORDS)

# Workers run a copy of the code, so bytecode that they wrote would be lost with it.
compiled: $(INSTALLED)
	@$(BIN)/python -m compileall -q harness plugins suites tests/support

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,deepspeed]'
	touch $@
