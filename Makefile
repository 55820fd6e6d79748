# Each target makes .venv and installs what it needs. Pass flags as in: make train ARGS="--algo ppo"
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: train test check versions

train: .venv/requirements.installed
	$(BIN)/python a2c_vec.py $(ARGS)

test: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -n 2 $(ARGS)

check: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Needs python3.11 and python3.14, and downloads several GB.
versions: .venv/requirements-dev.installed
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/python -m pytest -m slow tests/test_install.py -k "versions or cuda_extra" $(ARGS)

.venv/%.installed: %.txt requirements.txt pyproject.toml | .venv
	$(BIN)/python -m pip install --quiet --requirement $<
	touch $@

.venv:
	$(PYTHON) -m venv $@
