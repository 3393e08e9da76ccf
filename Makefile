# Every target installs what it needs into .venv first.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install -qq --constraint constraints.txt

# `DEVICE=cpu` runs the GPU targets without one. `GPU_PYTHON=python3` uses that interpreter and installs nothing.
DEVICE ?= cuda
GPU_VENV := .venv/gpu
GPU_PYTHON ?= $(GPU_VENV)/bin/python
GPU_INSTALL := $(if $(filter $(GPU_VENV)/%,$(GPU_PYTHON)),$(GPU_VENV)/installed)
ON_DEVICE := DILOCO_DEVICE=$(DEVICE) PYTORCH_NVML_BASED_CUDA_CHECK=1 $(GPU_PYTHON)

.PHONY: demo test test-system test-gpu lint benchmark benchmark-compare benchmark-gpu

demo: .venv/has-cli
	$(BIN)/python -m examples.demo

test: .venv/has-test .venv/has-litdata
	$(BIN)/python -m pytest --numprocesses 2 -m "not system"

# These need root, MinIO, SLURM and a download. .ci/run installs the programs.
test-system: .venv/has-test .venv/has-litdata
	$(BIN)/python -m pytest --numprocesses 2 -m system

test-gpu: $(GPU_INSTALL)
	$(ON_DEVICE) -m pytest -ra tests/gpu

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# docs/benchmarks.md says what each needs.
BENCHMARKS := headline plan_check sync far_link merge compression zero1 checkpoint_stall large_save round_trips step_cost chaos sites quality digits replicas short_runs easy_tasks

benchmark: benchmark-compare $(BENCHMARKS:%=benchmark-%)

benchmark-%: .venv/has-benchmark
	$(BIN)/python -m benchmarks.$*

benchmark-compare: .venv/has-benchmark
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.time_to_loss
	$(BIN)/python -m benchmarks.plots

benchmark-gpu: $(GPU_INSTALL)
	$(ON_DEVICE) -m benchmarks.gpu $(OPTIONS)

# Or make would delete them as intermediate files.
.PRECIOUS: .venv/has-%

# Timed runs must not share the machine.
.NOTPARALLEL:

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

# Without constraints.txt, because the torch that it pins may be a CPU build.
$(GPU_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install -qq --editable . pytest pytest-timeout
	touch $@

# litdata asks for torchvision, which the tests don't use and which breaks torchmetrics unless it matches the torch build.
.venv/has-litdata: constraints.txt | $(BIN)/python
	$(INSTALL) --no-deps litdata obstore tifffile
	touch $@
