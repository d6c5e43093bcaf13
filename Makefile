PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-vllm

demo: .venv/demo
	$(BIN)/anygemm demo

test: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

test-vllm: .venv/vllm/ready
	.venv/vllm/bin/python -m pytest -q tests/vllm
	.venv/vllm/bin/python -m pytest -q tests/lang/test_llvm_versions.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[models]'
	touch $@

.venv/test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[test]'
	touch $@

# vLLM pins other releases of some packages, so it gets an environment that lies over the first.
# The rest of its requirements are for GPUs, and take gigabytes.
.venv/vllm/ready: tests/vllm/requirements.txt .venv/test
	$(BIN)/python -m venv --clear --without-pip .venv/vllm
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo .venv/vllm/lib/*/site-packages)/beneath.pth"
	.venv/vllm/bin/python -m pip install -q --no-compile --no-warn-conflicts -r $<
	.venv/vllm/bin/python -m pip install -q --no-compile --no-deps vllm==0.36.0
	touch $@
