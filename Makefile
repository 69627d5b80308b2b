PYTHON ?= python3
BIN := .venv/bin
ORACLES := build/oracles
INSTALL_ORACLE = $(BIN)/pip install --quiet --no-compile --target $(@D)

.PHONY: demo test test-megatron test-bridge test-vllm lint

demo: .venv/installed
	$(BIN)/omniweave demo

test: .venv/installed $(ORACLES)/megatron/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-megatron: .venv/installed $(ORACLES)/megatron/installed
	$(BIN)/pytest tests/conversion/test_megatron_core.py

test-bridge: .venv/installed $(ORACLES)/bridge/installed
	$(BIN)/pytest -m bridge

test-vllm: .venv/installed $(ORACLES)/vllm/installed
	$(BIN)/pytest -m vllm tests/conversion/test_vllm.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The packages that conversions are checked against. They use the environment's torch, and stay out of it.
$(ORACLES)/megatron/installed: Makefile | .venv/installed
	rm -rf $(@D)
	$(INSTALL_ORACLE) --no-deps megatron-core==0.16.1
	touch $@

$(ORACLES)/bridge/installed: Makefile | .venv/installed
	rm -rf $(@D)
	$(INSTALL_ORACLE) --no-deps --ignore-requires-python megatron-core==0.21.0 megatron-bridge==0.8.0
	touch $@

$(ORACLES)/vllm/installed: Makefile tests/conversion/oracles/vllm-requirements.txt | .venv/installed
	rm -rf $(@D) && mkdir -p $(@D)
	$(BIN)/pip freeze --exclude-editable > $(@D)/constraints.txt
	$(INSTALL_ORACLE) --constraint $(@D)/constraints.txt --requirement tests/conversion/oracles/vllm-requirements.txt
	$(INSTALL_ORACLE) --no-deps vllm==0.36.0 compressed-tensors==0.20.1 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 loguru timm
	touch $@
