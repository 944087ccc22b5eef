PYTHON ?= $(shell for name in python3 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null && echo $$name && break; done)
BIN := $(CURDIR)/.venv/bin
# ManiSkill's planner is built for this platform alone.
MANISKILL := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
EXTRAS := dev,ray$(if $(MANISKILL),$(shell echo ,maniskill))
# The GPU check installs nothing. It takes the first of these that has torch.
TORCH_PYTHON ?= $(shell for name in python3 python "$(BIN)/python"; do \
	"$$name" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null && echo "$$name" && break; done)
GPU_PYTHON ?= 3.12
# LeRobot needs Python 3.12 and NumPy 2, so it gets an environment of its own. That reuses any torch that this Python has.
LEROBOT_PYTHON ?= $(shell for name in python3.12 python3.13 python3 "$$HOME"/.pyenv/versions/3.1[23]*/bin/python; do \
	"$$name" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo "$$name" && break; done)
LEROBOT_VENV ?= .venv-lerobot

.PHONY: install demo test test-quick lint docs bench bench-peers gpu-check gpu-wheels lerobot-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "The pinned versions need Python 3.11 or 3.12. Name one: make PYTHON=/path/to/python3.12"; exit 1; }
	"$(BIN)/python" -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

# Everything goes to runs/demo, so that the small datasets are never mistaken for real ones in data/.
demo: install
	$(if $(MANISKILL),sh .ci/system-packages libgl1 libglib2.0-0)
	@"$(BIN)/python" examples/demo.py runs/demo

test: lint
	sh .ci/system-packages chromium libegl1 libgl1 libgl1-mesa-dri libglib2.0-0
	"$(BIN)/python" -m compileall -q annotators data_cards datagen trainer
	"$(BIN)/pytest" --numprocesses auto --dist loadfile --no-loadscope-reorder
	"$(BIN)/pytest" --gpu --quiet tests/trainer/test_cuda.py

test-quick: install
	"$(BIN)/pytest" --numprocesses auto --dist loadfile --quiet -m "not slow"

docs: install
	"$(BIN)/mkdocs" build --quiet

bench: install
	$(if $(CASES),,"$(BIN)/python" benchmarks/every_command $(if $(LEROBOT),--lerobot $(LEROBOT)))
	"$(BIN)/python" benchmarks/speed $(CASES)

bench-peers: install $(LEROBOT_VENV)/installed
	sh .ci/system-packages ffmpeg
	"$(LEROBOT_VENV)/bin/python" -m pip install --quiet envpool==1.2.5
	PEERS_VENV="$(abspath $(LEROBOT_VENV))" LEROBOT_DIR="$(abspath $(firstword $(LEROBOT)))" \
		"$(BIN)/python" benchmarks/speed envpool lerobot-all lerobot-any frames state $(ARGS)

gpu-check:
	@test -n "$(TORCH_PYTHON)" || { echo "No Python here has torch. Run make install, or name one: TORCH_PYTHON=PATH"; exit 1; }
	"$(TORCH_PYTHON)" benchmarks/gpu_check --out "$(or $(OUT),runs)/gpu-check.json" $(ARGS)

# For a GPU machine that has no network: the small packages that its image may lack.
gpu-wheels:
	$(PYTHON) -m pip install --quiet --upgrade --target .gpu-wheels/$(GPU_PYTHON) --constraint constraints.txt --only-binary :all: \
		--python-version $(GPU_PYTHON) --platform manylinux2014_x86_64 pydantic lazy_loader $(WHEELS)

$(LEROBOT_VENV)/installed:
	@test -n "$(LEROBOT_PYTHON)" || { echo "LeRobot needs Python 3.12 or later. Name one: LEROBOT_PYTHON=PATH"; exit 1; }
	"$(LEROBOT_PYTHON)" -m venv --system-site-packages "$(LEROBOT_VENV)"
	"$(LEROBOT_VENV)/bin/python" -m pip install --quiet --no-compile "lerobot[dataset,smolvla]==0.7.1"
	touch $@

lerobot-check: install $(LEROBOT_VENV)/installed
	"$(BIN)/python" benchmarks/lerobot_check --environment "$(LEROBOT_VENV)" $(ARGS)

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
