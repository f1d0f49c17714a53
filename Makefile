PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint lab notebooks

demo: .venv/installed
	$(BIN)/watchstep demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal -m "not realtime and not slow"

test-slow: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not realtime"
	$(BIN)/pytest -m realtime

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab notebooks: export PATH := $(CURDIR)/$(BIN):$(PATH)

# Its terminals open beside the notebooks. They are no login shells, which would forget that PATH.
lab: .venv/installed
	cd notebooks && jupyter lab --ServerApp.terminado_settings="{'shell_command': ['$${SHELL:-sh}']}"

# Runs every notebook in a new folder, and takes its outputs and figures. 03 is last, so that 04 and 05 show `pretrained`.
notebooks: .venv/installed
	rm -rf build/notebooks && mkdir -p build/notebooks/labs
	cd notebooks && for name in 0[124-7]*.ipynb labs/*.ipynb 03*.ipynb; do \
		cp $$name ../build/notebooks/$$name && jupyter execute --inplace ../build/notebooks/$$name && \
		cp ../build/notebooks/$$name $$name || exit; done
	rm -f figures/* && cp build/notebooks/outputs/figures/* figures

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "watchstep needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	@$(BIN)/python -m pip install --quiet --only-binary cyclonedds "cyclonedds>=11,<12" 2>/dev/null || \
		echo "cyclonedds has no wheel for this machine. Only \`watchstep deploy\` needs it: see docs/hardware.md."
	touch $@
