PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install lock lint

install: .venv/installed

.venv/installed: requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt uv
	$(BIN)/uv pip install --quiet --link-mode copy --compile-bytecode --python $(BIN)/python \
		--requirements requirements-dev.txt --editable .
	touch $@

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--group dev pyproject.toml --output-file requirements-dev.txt
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--group browser --constraints requirements-dev.txt --output-file requirements-browser.txt

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.PHONY: test-microvm
test-microvm: install
	$(BIN)/python -m tests.microvm.harness pytest -p no:cacheprovider --timeout 900 -m "not slow" \
		--durations 5 tests/contract tests/microvm

.venv/browser: .venv/installed requirements-browser.txt
	$(BIN)/uv pip install --quiet --link-mode copy --compile-bytecode --python $(BIN)/python \
		--requirements requirements-browser.txt
	touch $@

.PHONY: test-browser
test-browser: .venv/browser
	$(BIN)/pytest tests/browser
