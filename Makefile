# Under pyenv, `python3` fails if the version in .python-version is not installed.
PYTHON ?= $(shell for python in python3.14 python3.15 python3; do \
	$$python -c '' 2>/dev/null && echo $$python && break; done)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.ready

.PHONY: demo test test-syntax test-versions lint docs generate benchmarks

demo: $(READY)
	rm -rf build/demo && mkdir -p build && cp -r examples/next_place build/demo
	touch build/demo/pyproject.toml
	cd build/demo && $(BIN)/python train.py
	cd build/demo && $(BIN)/compilefix apply .
	git --no-pager diff --no-index --diff-filter=M examples/next_place build/demo || true
	cd build/demo && $(BIN)/python train.py

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --ignore tests/test_versions.py

# These are skipped before Python 3.15: make test-syntax PYTHON=python3.15 VENV=build/venv-3.15
test-syntax: $(READY)
	$(BIN)/pytest -q tests/test_python315_*.py

test-versions: $(READY) build/torch-2.0.0 build/torch-2.1.0 build/torch-2.3.0 build/torch-2.15.0
	COMPILEFIX_TORCHES=$(abspath build) $(BIN)/pytest -q tests/test_versions.py

build/torch-2.0.0: OTHERS = python=3.9
build/torch-2.1.0: OTHERS = python=3.10
build/torch-2.3.0: OTHERS = python=3.10 einops=0.7.0 onnx onnxruntime
build/torch-2.15.0:
	$(PYTHON) -m venv --clear $@
	$@/bin/pip install -q torch==2.15.0 numpy || { rm -rf $@; exit 1; }
build/torch-%:
	micromamba create -q -y -p $(abspath $@) -c conda-forge "pytorch=$*=cpu*" "numpy<2" $(OTHERS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/compilefix rules --markdown > docs/rules.md

generate: $(READY)
	$(BIN)/python tools/generate_schemas.py > codemods/compilefix/torch_model/schemas.py

benchmarks: $(READY) build/env-graphmend build/env-libraries build/env-torchscript
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/libraries.py

build/env-%: benchmarks/workloads/%/requirements.txt
	$(PYTHON) -m venv --clear $@
	$@/bin/pip install -q -r $< || { rm -rf $@; exit 1; }

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@
