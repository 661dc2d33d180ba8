PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
PIP := $(BIN)/pip install --quiet $(TORCH)
BENCHMARKS ?= core asynchronous sharded s3 remote scaling wide nodes wide_nodes transforms average inspection zero3 export hub_load trainer released

# The tests start many processes, and each would otherwise compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integrations test-gpu test-wheel wheel-steps lint bench

demo: .venv/base
	$(BIN)/treeckpt demo

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist loadfile

test-integrations: .venv/deepspeed
	$(BIN)/pytest -q -n 2 --dist loadfile -o addopts=-ra tests/integrations

# This installs nothing, since GPU machines often have no network. PYTHON needs treeckpt's dependencies and pytest.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no CUDA device'"
	$(PYTHON) -m pytest -q --noconftest tests/gpu
	$(PYTHON) -m tests.benchmarks.accelerator

test-wheel:
	work=$$(mktemp -d) && trap 'rm -rf "$$work"' EXIT && $(MAKE) --no-print-directory wheel-steps WORK="$$work"

# `build` makes the wheel from the sdist. The wheel runs outside the checkout, with only the dependencies that it declares.
wheel-steps:
	test -d "$(WORK)"
	$(PYTHON) -m venv "$(WORK)/builder"
	"$(WORK)/builder/bin/pip" install --quiet build
	"$(WORK)/builder/bin/python" -m build --outdir "$(WORK)/dist" .
	$(PYTHON) -m venv "$(WORK)/user"
	"$(WORK)/user/bin/pip" install --quiet $(TORCH)
	"$(WORK)/user/bin/pip" install --quiet $(TORCH) "$(WORK)"/dist/*.whl
	test -f "$(WORK)"/user/lib/*/site-packages/treeckpt/py.typed
	awk '/^```python/ { on = 1; next } on && /^```/ { exit } on' README.md > "$(WORK)/example.py"
	cd "$(WORK)" && PYTHONPATH= user/bin/treeckpt demo
	cd "$(WORK)" && PYTHONPATH= user/bin/python example.py && PYTHONPATH= user/bin/treeckpt verify runs/a/100

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	for name in $(BENCHMARKS); do $(BIN)/python -m tests.benchmarks.$$name || failed=1; done; test -z "$$failed"

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP)
	$(PIP) -e .
	touch $@

.venv/dev: .venv/base
	$(PIP) -e '.[dev]'
	touch $@

# DeepSpeed's build imports torch. Its own list of dependencies is for GPUs, and so is torchtitan's.
.venv/deepspeed: .venv/dev
	$(PIP) -e '.[dev-integrations]'
	$(PIP) einops hjson msgpack ninja py-cpuinfo pydantic setuptools tqdm wheel
	DS_ACCELERATOR=cpu $(PIP) --no-deps --no-build-isolation deepspeed==0.20.3
	$(PIP) --no-deps torchtitan==0.4.0 spmd_types==0.3.1
	touch $@

.venv/bench: .venv/deepspeed
	$(PIP) -e '.[bench]'
	touch $@
