PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint lab notebooks pretrained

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

# Trains the shipped policy: it learns the terrain, then to keep its speed, and then to step more gently. Run it again to resume.
TRAIN := $(BIN)/watchstep train --resume --threads 2
pretrained: .venv/installed
	$(TRAIN) --out outputs/pretrained/1 --steps 20905984 --set terrain.kinds=lab,courses,drops terrain.variants=4 \
		episode.max_tilt=0.8 rewards.progress=2 rewards.near_stop=-0.05 rewards.action_acc=0 rewards.power=0 \
		rewards.landing=-1 rewards.high_step=-3 rewards.overspeed=0.7 rewards.uneven_share=0.2 \
		randomisation.link_mass=0.1 randomisation.torso_mass=0.25 randomisation.torso_com=0.04 ppo.minibatches=6 \
		ppo.settle_by=42e6 ppo.smoothness=0
	$(TRAIN) --out outputs/pretrained/2 --init outputs/pretrained/1 --steps 10256384 --set rewards.progress=4.5 \
		rewards.overspeed=0.3 rewards.track_velocity=3 rewards.clearance=1.5 rewards.upright=0.8 rewards.tilt=-12 \
		rewards.near_stop=-0.15 rewards.power=-0.002 rewards.action_acc=-0.15 rewards.landing=-3 rewards.high_step=-15 \
		rewards.early_share=0.5 rewards.uneven_share=0.1 ppo.smoothness=5 ppo.fall_cost=8 ppo.settle_by=45e6
	$(TRAIN) --out outputs/pretrained/3 --init outputs/pretrained/2 --steps 10e6 --set rewards.turning=3 \
		rewards.near_stop=-0.3 rewards.past_stop=-3 ppo.settle_by=41e6
	$(BIN)/python -c "import watchstep; watchstep.load('outputs/pretrained/3').publish('outputs/pretrained/published')"

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "watchstep needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	@$(BIN)/python -m pip install --quiet --only-binary cyclonedds "cyclonedds>=11,<12" 2>/dev/null || \
		echo "cyclonedds has no wheel for this machine. Only \`watchstep deploy\` needs it: see docs/hardware.md."
	touch $@
