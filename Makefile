PYTHON ?= python3
SEEDS ?= 20000
ISOLATED ?= unshare -rn sh -c 'ip link set lo up && exec "$$@"' --
BIN := .venv/bin

.PHONY: install demo jaeger test test-long test-quick bytecode lint bench simulator soak proto clean

install: .venv/installed  ## Build .venv with the pinned versions

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Raykorn needs Python 3.10 or later; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@$(BIN)/python -m compileall -q protocol tracing actors cluster
	@touch $@

demo: install  ## Two teams and a gang compete on a local cluster
	@$(BIN)/python examples/demo.py

jaeger: install  ## The Jaeger on PATH, on loopback
	@$(BIN)/raykorn jaeger

# Two workers, as each may run a Ray cluster.
test: bytecode  ## Every kind of check, but not the full matrices
	$(BIN)/pytest -n 2 -m 'not long'

test-long: bytecode build/vmlinuz  ## The rest: the full matrices, the burst, the ML libraries and other versions
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[examples]'
	$(BIN)/pytest -n 2 -m 'long and not two_clusters'
	$(BIN)/pytest -m two_clusters

test-quick: bytecode  ## Those of `make test` that start no Ray cluster
	$(BIN)/pytest -n 2 -m 'not ray and not long'

# The tests start Python hundreds of times. With PYTHONDONTWRITEBYTECODE, each would compile anew.
bytecode: install
	@$(BIN)/python -m compileall -q protocol tracing actors cluster

lint: install build/names  ## ruff, strict mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/names $(BIN)/lint-imports --no-cache

bench: install  ## The figures in docs/performance.md
	$(BIN)/pip install --quiet --constraint constraints.txt 'ray[default]' hyperqueue
	$(BIN)/python benchmarks/core.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/pipeline.py
	$(BIN)/python benchmarks/fill.py
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/takeover.py
	-$(BIN)/python benchmarks/isolation.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/console.py
	$(BIN)/python benchmarks/queries.py
	$(BIN)/python benchmarks/placement_groups.py
	$(ISOLATED) $(BIN)/python benchmarks/processes.py
	$(BIN)/python benchmarks/pods.py
	$(BIN)/python benchmarks/pod_shim.py 20000

simulator: install  ## Many more seeds than the tests run
	$(BIN)/python -m raykorn.cluster.simulator --seeds $(SEEDS)

soak: install  ## A million tasks, with each actor's memory
	$(BIN)/python benchmarks/soak.py

proto: install  ## After a change to si.proto
	$(BIN)/python -m grpc_tools.protoc -Iprotocol/si --descriptor_set_out=protocol/si/si.binpb si.proto

# Debian's kernel, for the guest in which cgroups' limits are tested. Elsewhere that test is skipped.
build/vmlinuz:
	mkdir -p build/kernel
	-cd build/kernel && apt-get download -qq $$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ {print $$2}') \
		&& dpkg-deb -x *.deb . && mv boot/vmlinuz-* ../vmlinuz
	rm -rf build/kernel

# Static tools must see the four folders under the names they install as.
build/names:
	mkdir -p $@/raykorn
	for folder in protocol tracing actors cluster; do ln -s ../../../$$folder $@/raykorn/; done

clean:
	rm -rf .venv build dist *.egg-info
