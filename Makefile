PYTHON ?= python3
VENV ?= .venv
MODELS ?= e2e/models
BIN := $(VENV)/bin

.PHONY: e2e models quick test slow-tests lint venv

# Runs on tf,iree_interpreter unless IREE_TEST_BACKENDS says otherwise.
e2e: venv
	$(BIN)/lockstep test e2e $(ARGS)

# Downloads five models from huggingface.co, 0.9 GB in all.
models: venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[models]'
	$(BIN)/lockstep test $(MODELS) --test_tag_filters=models $(ARGS)

# The tests of pure logic. A framework's import fails, so none can creep in.
QUICK := judge settings suite/matrix_test.py bench/statistics_test.py bench/picking_test.py \
	check/labels_test.py diagnose/search_test.py device/debian_test.py report/outputs_test.py \
	thread_errors_test.py
quick: venv
	$(BIN)/python -c 'import sys, pytest; sys.modules.update(tensorflow=None, jax=None); sys.exit(pytest.main(sys.argv[1:]))' \
		$(addprefix tests/,$(QUICK)) -q -m "not slow" $(ARGS)

test: venv
	$(BIN)/pytest tests -n 2 --dist worksteal -m "not slow" $(ARGS)

slow-tests: venv
	$(BIN)/pytest tests -n 2 --dist worksteal -m slow $(ARGS)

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
	@# Where PYTHONDONTWRITEBYTECODE is set, each worker would otherwise compile the package again.
	$(BIN)/python -m compileall -q harness
	touch $@
