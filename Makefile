PYTHON ?= python3
FAMILY ?= qwen3_omni_moe
STACK ?= recommended
VENV := $(if $(filter recommended,$(STACK)),.venv,.venv-$(STACK))
BIN := $(VENV)/bin

.PHONY: install demo demo-speech demo-vision demo-tools test test-unit test-all test-newest lint lock check-install bench-sync bench-media bench-step bench-overlap bench-vision bench-alarm bench-passes bench-compute bench-convert fault-table soak

install: $(VENV)/.installed

# Compiled bytecode more than halves the start of a server.
$(VENV)/.installed: requirements/$(STACK).txt pyproject.toml
	sh scripts/install-libnuma.sh
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(VENV) --no-deps --compile-bytecode -r requirements/$(STACK).txt -e .
	touch $@

demo: install
	$(BIN)/omni-grpo demo --family $(FAMILY) $(ARGS)

demo-speech: install
	$(if $(RECORDINGS),,sh scripts/install-espeak.sh)
	$(BIN)/omni-grpo demo-speech $(if $(RECORDINGS),--recordings "$$RECORDINGS") $(ARGS)

demo-vision: install
	$(BIN)/omni-grpo demo-vision examples/smolvlm.yaml $(ARGS)

demo-tools: install
	$(BIN)/omni-grpo demo-tools $(ARGS)

test: install
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

test-unit:
	$(MAKE) test ARGS='tests/unit -m "not exhaustive and not waits"'

test-all:
	sh scripts/install-espeak.sh
	$(MAKE) test ARGS='-m ""'

test-newest:
	$(MAKE) test STACK=newest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

COMPILE = $(BIN)/uv pip compile --quiet --no-header --no-annotate --python-version 3.11 --all-extras pyproject.toml

lock: install
	$(COMPILE) requirements/recommended.in --override requirements/recommended.override -o requirements/recommended.txt
	$(COMPILE) requirements/newest.in --override requirements/newest.override -o requirements/newest.txt --upgrade

check-install: install
	$(BIN)/python -m scripts.check_install

bench-sync: install
	$(BIN)/python -m benchmarks.sync

bench-media: install
	$(BIN)/python -m benchmarks.media $(ARGS)

bench-step: install
	$(BIN)/python -m benchmarks.step $(ARGS)

bench-overlap: install
	$(BIN)/python -m benchmarks.overlap $(ARGS)

bench-vision: install
	$(BIN)/python -m benchmarks.vision $(ARGS)

bench-alarm: install
	$(BIN)/python -m benchmarks.alarm $(ARGS)

bench-passes: install
	$(BIN)/python -m benchmarks.passes $(ARGS)

bench-compute: install
	$(BIN)/python -m benchmarks.compute $(ARGS)

bench-convert: install
	$(BIN)/python -m benchmarks.convert

fault-table: install
	$(BIN)/python -m benchmarks.faults $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)
