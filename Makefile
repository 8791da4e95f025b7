PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

OLDEST = torch==2.6.0 torchvision==0.21.0
CORE_TESTS = collapse devices hooks layout limits loading loop_changes planning recurrent resume scores surgery

.PHONY: demo test test-oldest lint docs

demo: $(VENV)/.recipes
	$(BIN)/prunekit run --model resnet20 --data digits --keep latency=0.6 --blocks --out runs/demo --overwrite

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/python -m pip install --editable . $(OLDEST) hypothesis pytest pytest-xdist safetensors
	OMP_NUM_THREADS=1 $(VENV)-oldest/bin/python -m pytest --numprocesses=auto --maxprocesses=4 $(CORE_TESTS:%=tests/test_%.py)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@
