PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Code from this generator loads under protobuf 4.25 and every later release. Newer generators' does not.
PROTOC := grpcio-tools==1.62.3
PROTO_OUT ?= src

.PHONY: demo test test-unit test-heavy test-gpu simulate chaos soak bench lint protos check-protos

demo: $(VENV)/.runtime
	$(BIN)/python examples/passage_ranking.py

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist worksteal

test-unit: $(VENV)/.dev
	$(BIN)/pytest -n 2 --ignore tests/integration

test-heavy: $(VENV)/.dev
	$(BIN)/pytest -m "heavy and not gpu"

# It uses the Python at hand, which must have a CUDA build of torch, and installs nothing.
test-gpu:
	$(PYTHON) tests/on_gpus.py

simulate: $(VENV)/.dev
	$(BIN)/python tests/simulation.py --histories 100000
	$(BIN)/python tests/simulation.py --histories 20000 --of steps
	$(BIN)/python tests/simulation.py --histories 10000 --of launches

chaos: $(VENV)/.dev
	$(BIN)/python tests/chaos.py --rounds 500
	$(BIN)/python tests/rivals.py --rounds 300

soak: $(VENV)/.dev
	$(BIN)/python tests/soak.py --faults 2000

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py

bench-%: $(VENV)/.bench
	$(BIN)/python benchmarks/$*.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

protos: .venv-protoc/.ready
	.venv-protoc/bin/python -m grpc_tools.protoc -Iprotos --python_out=$(PROTO_OUT) --pyi_out=$(PROTO_OUT) \
		protos/meshkit/v1/master.proto

check-protos:
	rm -rf build/protos && mkdir -p build/protos
	$(MAKE) protos PROTO_OUT=build/protos
	diff -r -x __init__.py -x __pycache__ build/protos/meshkit/v1 src/meshkit/v1

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime requirements-dev.txt
	$(BIN)/pip install --quiet --editable ".[service]" --requirement requirements-dev.txt
	touch $@

$(VENV)/.bench: $(VENV)/.dev requirements-bench.txt
	$(BIN)/pip install --quiet --requirement requirements-bench.txt
	touch $@

.venv-protoc/.ready:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet $(PROTOC) "setuptools<80"
	touch $@
