PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup demo test test-slow test-slurm test-requeue lint benchmark

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[deepspeed,optuna,slurm,tensorboard,web,dev]'
	touch $@

demo: setup
	$(BIN)/vlmexp train experiment=demo

test: setup
	$(BIN)/pytest -m 'not slow'

test-slow: setup
	$(BIN)/pytest -m slow

# These two need root, and Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: setup
	$(BIN)/python scripts/local_slurm.py $(BIN)/pytest -m 'slurm and not slow'

test-requeue: setup
	$(BIN)/python scripts/local_slurm.py $(BIN)/pytest -m 'slurm and slow'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: setup
	$(BIN)/python scripts/benchmark.py
