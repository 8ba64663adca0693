PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install lock lint demo lab test test-slow bench

install: .venv/installed

.venv/installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -c 'import ensurepip' || .ci/install-packages base
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt uv
	JUPYTER_SANDBOX_PANEL=skip $(BIN)/uv pip install --quiet --link-mode copy --compile-bytecode --python $(BIN)/python \
		--requirements requirements-dev.txt --editable .
	touch $@

demo: install
	$(BIN)/jupyter sandbox setup
	mkdir -p build
	cd examples && papermill tour.ipynb ../build/tour.ipynb -k sandboxed-python
	$(BIN)/jupyter sandbox audit show last

lab: panel
	$(BIN)/jupyter sandbox setup
	cd examples && jupyter lab tour.ipynb $$(test "$$(id -u)" != 0 || echo --allow-root)

# The tests keep their runtimes apart from the user's own.
build/state/runtimes: | install
	JUPYTER_SANDBOX_HOME=build/state $(BIN)/jupyter sandbox setup --runtimes-only --no-microvm

test: install build/state/runtimes
	.ci/install-packages tests network
	$(BIN)/pytest -m 'not slow' --numprocesses 2 --dist loadfile

test-slow: .venv/browser panel build/state/runtimes
	.ci/install-packages tests network browser stdlib programs
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

bench: .venv/browser build/state/runtimes
	$(BIN)/python -m benchmarks $(if $(ONLY),--only $(ONLY))

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--group dev pyproject.toml --output-file requirements-dev.txt
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--group browser --constraints requirements-dev.txt --output-file requirements-browser.txt
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --group deploy \
		--constraints requirements-dev.txt --constraints requirements-browser.txt --output-file requirements-deploy.txt
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group adapters pyproject.toml --output-file requirements-adapters.txt

lint: install lint-panel
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/deploy: .venv/browser requirements-deploy.txt
	$(BIN)/uv pip install --quiet --link-mode copy --compile-bytecode --python $(BIN)/python \
		--requirements requirements-deploy.txt
	touch $@

PROXY := build/proxy/node_modules/.bin/configurable-http-proxy
API_SERVER := build/kubernetes/bin/kube-apiserver

$(PROXY):
	npm install --loglevel error --no-audit --prefix build/proxy configurable-http-proxy@5.3.0

$(API_SERVER):
	micromamba create --yes --quiet --prefix $(CURDIR)/build/kubernetes --channel conda-forge kubernetes-server=1.34 etcd

.PHONY: test-deploy
test-deploy: .venv/deploy panel build/state/runtimes $(PROXY) $(API_SERVER)
	.ci/install-packages tests browser docker ntfs
	$(BIN)/pytest tests/deploy --numprocesses 2 --dist loadfile

ADAPTERS := build/adapters

$(ADAPTERS)/installed: requirements-adapters.txt pyproject.toml | install
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(ADAPTERS)
	JUPYTER_SANDBOX_PANEL=skip $(BIN)/uv pip install --quiet --link-mode copy --python $(ADAPTERS)/bin/python \
		--requirements requirements-adapters.txt --editable .
	touch $@

.PHONY: test-adapters
test-adapters: $(ADAPTERS)/installed build/state/runtimes
	.ci/install-packages tests
	$(ADAPTERS)/bin/mypy --config-file tests/adapters/mypy.ini
	$(ADAPTERS)/bin/pytest --disable-plugin-autoload -p anyio -p timeout -p xdist tests/adapters \
		--numprocesses 2 --dist loadfile

# An emulated machine can use only one core, so the tests are split between two.
IN_MICROVM := pytest -p no:cacheprovider --timeout 1800 -m "not slow" --durations 5
SAVING := tests/contract/test_checkpoints.py tests/contract/test_pausing.py

.PHONY: test-microvm
test-microvm: install
	.ci/install-packages microvm
	$(BIN)/python -m tests.microvm.harness $(IN_MICROVM) tests/contract $(addprefix --ignore=,$(SAVING)) \
		+ $(IN_MICROVM) $(SAVING) tests/microvm

.PHONY: test-arm64
test-arm64: install
	.ci/install-packages microvm
	$(BIN)/python -m tests.arm64 --16k tests/arm64/run.sh tests/arm64/on_large_pages.py
	$(BIN)/python -m tests.arm64 tests/arm64/run.sh $(or $(ONLY),-p tests.arm64.selection --ignore=tests/browser)

.PHONY: test-systemd
test-systemd: install build/state/runtimes
	.ci/install-packages microvm
	$(BIN)/python -m tests.microvm.harness --systemd $(IN_MICROVM) --confcutdir tests/systemd -x tests/systemd

.venv/browser: .venv/installed requirements-browser.txt
	$(BIN)/uv pip install --quiet --link-mode copy --compile-bytecode --python $(BIN)/python \
		--requirements requirements-browser.txt
	touch $@

.PHONY: test-browser
test-browser: .venv/browser panel
	$(BIN)/pytest tests/browser

PANEL := .venv/share/jupyter/labextensions/jupyter-sandbox
NODE_MODULES := labextension/node_modules/.package-lock.json

# `make install` leaves the panel out, because it needs Node.js and a minute.
.PHONY: panel lint-panel
ifeq ($(shell command -v npm),)
panel: install
	@echo "The Sandbox panel is missing: it needs Node.js 20.19 or later, with npm. The kernel works without it."
else
panel: install $(PANEL)/package.json
endif

$(NODE_MODULES): labextension/package-lock.json
	cd labextension && npm ci --loglevel error

$(PANEL)/package.json: $(NODE_MODULES) $(shell find $(addprefix labextension/,src style schema nbconvert *.json *.mjs) -type f) | install
	cd labextension && npm run --silent build
	rm -rf $(PANEL) && mkdir -p $(dir $(PANEL)) && cp -R labextension/dist $(PANEL)
	mkdir -p .venv/share/jupyter/nbconvert/templates && cp -R labextension/nbconvert/* .venv/share/jupyter/nbconvert/templates

lint-panel: $(NODE_MODULES)
	cd labextension && npm run --silent lint
