# Every target installs what it needs into the checkout: .venv/ and .tools/.
PYTHON ?= python3
BIN := .venv/bin
# Stubs refuse a protobuf that is older than their protoc, so this is the protoc of our lower bound.
# It needs no other package, but would hold protobuf back.
PROTOC := --no-deps grpcio-tools==1.76.0

.PHONY: demo test docs test-kubelet check check-oldest lint proto reference constraints chaos bench bench-wide

demo: .venv/installed
	$(BIN)/sedna-like demo

test: lint docs .tools/installed
	$(BIN)/pytest -n 2 --dist loadgroup

# A broken link or anchor is a warning. Sphinx would not look again at a page that has not changed.
docs: .tools/docs/installed
	rm -rf build/manual
	.tools/docs/bin/sphinx-build --quiet --fail-on-warning -c docs . build/manual
	@echo "Open build/manual/index.html in a browser."

# As root. It builds the images, and runs them on a real kubelet, in namespaces of its own.
test-kubelet: .tools/node/installed
	unshare --mount scripts/kubelet/build_images.sh $(<D) aggregator worker
	scripts/kubelet/contain.sh $(<D) $(BIN)/pytest -p no:cacheprovider tests/k8s/node

check: lint
	$(BIN)/pytest -n 2 -m "not slow"

check-oldest: .tools/oldest/installed
	.tools/oldest/bin/pytest -n 2 -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

proto: .venv/installed-dev
	$(BIN)/python scripts/generate_stubs.py
	$(BIN)/python scripts/generate_crd.py

reference: .venv/installed-dev
	$(BIN)/python -m scripts.record_surface
	$(BIN)/python -m scripts.generate_reference

chaos: .tools/installed
	$(BIN)/python -m scripts.chaos

bench: .tools/installed .tools/flower/installed
	PYTHONPATH=. $(BIN)/python benchmarks/rounds/run.py

bench-wide: .tools/installed .tools/flower/installed .tools/fastapi/installed .tools/mlserver/installed
	PYTHONPATH=. $(BIN)/python benchmarks/wide/run.py $(ONLY)

# Pins what is installed now. On Python 3.14, TensorFlow needs another h5py.
constraints:
	$(BIN)/pip list --format=freeze --exclude pip --exclude sedna-like --exclude grpcio-tools \
	| sed 's/^h5py==.*/&; python_version < "3.14"\nh5py==3.15.1; python_version >= "3.14"/' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	$(BIN)/pip install --quiet $(PROTOC)
	touch $@ .venv/installed

.tools/installed: scripts/install_servers.py | .venv/installed-dev
	$(BIN)/python scripts/install_servers.py .tools
	touch $@

.tools/node/installed: scripts/kubelet/install.sh | .tools/installed
	$< $(@D)
	touch $@

# Each required package at its lower bound. The extras are left free, since they raise each other's.
.tools/oldest/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	sed -nE '/^dependencies/,/^]/s/ *"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(@D)/bounds.txt
	$(@D)/bin/pip install --quiet -c $(@D)/bounds.txt -e ".[dev]"
	$(@D)/bin/pip install --quiet $(PROTOC)
	touch $@

.tools/docs/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet sphinx==9.0.4 myst-parser==5.2.1 furo==2025.12.19
	touch $@

# The peers of benchmarks/wide/serving.py. MLServer needs an older FastAPI, so each has its own.
.tools/fastapi/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet fastapi==0.170.9 "uvicorn[standard]" orjson onnxruntime==1.32.0
	touch $@

# pip does not find two versions of OpenTelemetry's packages that go together by itself.
.tools/mlserver/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet mlserver==1.7.0 onnxruntime==1.32.0 \
		opentelemetry-instrumentation-fastapi==0.67b1 opentelemetry-instrumentation-grpc==0.67b1
	touch $@

# Flower needs an older protobuf than TensorFlow does, so it gets an environment of its own.
.tools/flower/installed:
	$(PYTHON) -m venv .tools/flower
	.tools/flower/bin/pip install --quiet flwr==1.42.0
	touch $@

# Only the full wheel has XGBoost's federated mode, and it cannot stand beside xgboost-cpu.
.tools/xgboost/installed: .tools/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) xgboost==3.2.0
	touch $@
