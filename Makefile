PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint lab notebooks

demo: .venv/installed
	$(BIN)/watchstep demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal -m "not realtime"
	$(BIN)/pytest -m realtime

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab: .venv/installed
	$(BIN)/jupyter lab notebooks

# Runs every notebook in place, which redraws figures/.
notebooks: .venv/installed
	rm -f figures/*
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace notebooks/0*.ipynb notebooks/labs/*.ipynb

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "watchstep needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	@$(BIN)/python -m pip install --quiet --only-binary cyclonedds "cyclonedds>=11,<12" 2>/dev/null || \
		echo "cyclonedds has no wheel for this machine. Only \`watchstep deploy\` needs it: see docs/hardware.md."
	touch $@
