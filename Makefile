# Each target sets up .venv itself, through uv. To use an environment of your own instead: make test PYTHON=python
# ARGS goes to the script or to pytest: make roofline ARGS="--op conv --suite all"

VENV ?= .venv
VENV_PYTHON_VERSION ?= $(shell cat .python-version)
SYSTEM_UV := $(shell command -v uv)
UV := $(or $(SYSTEM_UV),.uv/bin/uv)
INSTALL := $(UV) pip install --python $(VENV) --only-binary :all: --compile-bytecode $(PIP_ARGS)

ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV)/bin/python
BASE_SETUP := $(VENV)/pyvenv.cfg
PERF_SETUP := $(VENV)/.installed-perf
TEST_SETUP := $(VENV)/.installed-test
ifneq ($(shell $(PYTHON) -c "import sys; print('%d.%d' % sys.version_info[:2])" 2>/dev/null),$(VENV_PYTHON_VERSION))
.PHONY: $(VENV)/pyvenv.cfg
endif
endif

.PHONY: roofline sweep models configs test lint install-check

roofline sweep configs: $(PERF_SETUP)
	$(PYTHON) perf/$@.py $(ARGS)

# The models' libraries are in the test extra.
models: $(TEST_SETUP)
	$(PYTHON) -m perf.models $(ARGS)

test: $(TEST_SETUP)
	$(PYTHON) -m pytest -n auto --maxprocesses 3 $(ARGS)

lint: $(TEST_SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

install-check: $(BASE_SETUP)
	$(PYTHON) tests/install_check.py $(PIP_ARGS)

# From /, since pyenv's python3 fails in a directory whose .python-version is not installed.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --only-binary :all: uv

# An environment of another Python version is renamed, not deleted.
$(VENV)/pyvenv.cfg: | $(if $(SYSTEM_UV),,$(UV))
	@if [ -f $@ ]; then \
		backup=$(VENV).old-$$(date +%Y%m%d-%H%M%S); \
		echo "$(VENV) does not run Python $(VENV_PYTHON_VERSION). Moving it to $$backup, which you can delete."; \
		mv $(VENV) $$backup; fi
	$(UV) venv --seed --python $(VENV_PYTHON_VERSION) $(VENV)

# The DSL comes with its CUDA 12 compiler. A PyTorch built for CUDA 13 gets the matching one as well.
$(VENV)/.installed-%: pyproject.toml $(VENV)/pyvenv.cfg | $(if $(SYSTEM_UV),,$(UV))
	$(INSTALL) --editable ".[$*]"
	if $(PYTHON) -c "import sys, torch; sys.exit(not str(torch.version.cuda).startswith('13'))"; then \
		$(INSTALL) --editable ".[cu13]"; fi
	touch $@
