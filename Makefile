# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The version that CI tests. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
# What the test environment holds: extras of this project, and other packages.
EXTRAS ?= test
WITH ?=
ARGS ?=

BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2

.PHONY: demo test test-slow test-gpu lint

demo: $(VENV)/.core
	$(BIN)/lightning fit --config configs/demo.yaml $(ARGS)

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

# Installs nothing, since a GPU machine may have no network. `make test-gpu ACCELERATOR=cpu` tries the steps.
ACCELERATOR ?= cuda
test-gpu:
	PYTHON="$(or $(wildcard $(BIN)/python),$(PYTHON))" bash tests/on_gpu.sh $(ACCELERATOR)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]" $(WITH)
	touch $@

$(VENV)/.lint: $(VENV)/.test
	$(BIN)/pip install --quiet --editable ".[lint]"
	touch $@
