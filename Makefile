PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: demo test test-gpu test-lowest check

demo: $(READY)
	$(BIN)/netlathe refine timm:resnet18.a1_in1k sample:digits --image-size 32 --minutes 2

# The networks are tiny, so two processes of one thread each are faster than two threads.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Installs nothing, so that it runs in a GPU image that has only the engine's dependencies.
test-gpu:
	PYTHONPATH=engine:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.gpu $(GPU_OPTIONS)

test-lowest:
	PYTHON=$(PYTHON) bash .ci/lowest-versions

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
