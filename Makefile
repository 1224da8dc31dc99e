VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.featmix-installed

.PHONY: install demo figures smoke-tables test test-all test-slurm test-agent lint benchmark gpu-check gpu-check-compiled

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@

demo: install
	$(BIN)/featmix reproduce demo/digits

# The manual's pictures, or those that FIGURES names. This downloads pretrained weights.
figures: install
	$(BIN)/python scripts/draw_figures.py $(FIGURES)

# A few real steps of every cell of every table. DATA holds the datasets, POOL unlabelled images.
DATA ?= $(or $(FEATMIX_DATA),../shared/data)
POOL ?= $(DATA)/bird_pool
smoke-tables: install
	$(BIN)/python scripts/smoke_tables.py --data "$(DATA)" --pool "$(POOL)" $(TABLES)

PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal

test: install
	$(PYTEST) -m "not slow and not slurm and not agent"

test-all: install
	$(PYTEST)

# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: install
	$(BIN)/python -m pytest -q -m slurm tests/slurm

# W&B's real agent runs the example sweeps, against a stand-in server on loopback.
test-agent: install
	$(BIN)/python -m pytest -q -m agent tests/runs/test_wandb_sweep.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

TRAINING := $(BIN)/python scripts/benchmark_training.py

# The CPU timings of docs/guides/speed.md.
benchmark: install
	$(TRAINING) --backbone resnet20 --images 1280 --featmix "" runtime.compile=true
	$(TRAINING) --backbone pyramidnet200 --batch 16 --images 16
	$(TRAINING) --backbone pyramidnet200 --images 64 --epochs 1 --rounds 1 \
		--featmix runtime.recompute=true
	$(TRAINING) --backbone resnet50 --batch 16 --images 16 --rounds 1
	$(BIN)/python scripts/benchmark_methods.py --turns 5

# Each part has its slice of nine minutes, and none that fails costs the others. Each result is
# printed, and added to gpu-check.txt, as it comes.
ON_GPU := $(TRAINING) --device cuda --rounds 1
PYRAMIDNET := $(ON_GPU) --backbone pyramidnet200 --images 640
RESNET50 := $(ON_GPU) --backbone resnet50 --batch 128 --images 3840
FLOAT16 := runtime.precision=float16
gpu-check: export PYTHONUNBUFFERED := 1
gpu-check: install
	@part() { timeout "$$@" 2>&1 || echo "FAILED: $$*"; }; { \
	$(BIN)/python -c "import torch; print(torch.cuda.get_device_name(), torch.__version__)" 2>&1 \
		|| { echo "FAILED: make gpu-check needs a GPU"; exit; }; \
	part 90 $(BIN)/python -m pytest -q -n 4 -m gpu -k "not compile"; \
	part 170 $(PYRAMIDNET) --out gpu-check.json \
		--featmix "" $(FLOAT16) runtime.cuda_graph=false runtime.recompute=true; \
	part 120 $(RESNET50) --out gpu-check-resnet50.json --featmix "" $(FLOAT16); \
	part 70 $(BIN)/python scripts/benchmark_methods.py --device cuda --batch 128 --turns 3; \
	part 60 $(BIN)/python scripts/benchmark_sweep.py; \
	} | tee gpu-check.txt; ! grep -q "^FAILED" gpu-check.txt

# Compiling does not fit into those minutes.
gpu-check-compiled: install
	$(BIN)/python -m pytest -q -n 4 -m gpu -k compile
	$(RESNET50) --out gpu-check-compiled-resnet50.json --featmix "" runtime.compile=true
	$(PYRAMIDNET) --out gpu-check-compiled.json --featmix "" runtime.compile=true
