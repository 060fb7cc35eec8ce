# TensorRT and ONNX Runtime have no builds for a later Python than .python-version names.
PYTHON ?= $(shell command -v python$(file <.python-version) || echo python3)
VENV ?= .venv
INSTALLED ?= $(VENV)/installed
ACTFORGE ?= $(VENV)/bin/actforge
PIP ?= $(VENV)/bin/pip

.PHONY: demo tensorrt-if-needed gpu test test-slow lint

demo: tensorrt-if-needed
	$(ACTFORGE) deploy --all --precision fp32,fp16,int8
	$(ACTFORGE) deploy --all --backend onnxruntime-cpu --precision fp32,int8 --opt-shapes x:256x768 --out bundles/cpu

# Only where TensorRT-RTX has been tried on this machine's GPU, and does not load its engines there.
tensorrt-if-needed: $(INSTALLED)
	@if $(ACTFORGE) doctor --json | grep -q '"missing_extra": "tensorrt"'; then \
		$(PIP) install --editable ".[dev,tensorrt]"; \
	fi

# It installs nothing, so that it works offline. Without $(VENV) it takes $(PYTHON) as it is.
gpu:
	$(if $(wildcard $(INSTALLED)),$(VENV)/bin/python,$(PYTHON)) benchmarks/gpu_proof.py

# The tests start hundreds of processes, and without bytecode each would compile the package anew.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(VENV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/pytest --quiet --noconftest tests/project/test_imports.py
	$(VENV)/bin/pyright --pythonpath $(VENV)/bin/python

$(VENV)/installed: pyproject.toml $(wildcard requirements/*.txt)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[dev]"
	touch $@
