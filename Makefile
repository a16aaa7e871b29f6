PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: e2e test lint venv

# Runs on tf,iree_interpreter unless IREE_TEST_BACKENDS says otherwise.
e2e: venv
	$(BIN)/lockstep test e2e $(ARGS)

test: venv
	$(BIN)/pytest tests -n 2 --dist loadfile $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

venv: $(VENV)/installed

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -c 'import sys; sys.exit("Lockstep needs Python 3.11 or later: set PYTHON." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
