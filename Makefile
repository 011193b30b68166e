PYTHON ?= python3
VENV ?= .venv
MACHINES ?= ../shared/machines
WHEELHOUSE ?= wheelhouse
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 8
VM := $(BIN)/python scripts/rdma_vm
NCCL := .cache/nccl/2.32.7
OLDER_NCCL := .cache/nccl/2.28.9

.PHONY: bundle lock-bundle dist wheelhouse ptx run test test-opencl test-browser test-install test-toolchain test-gpu test-machines lint bench lock clean runtime tools toolchain
.PHONY: evidence docs fuzz hooks test-docs test-proof kernels pin-kernels test-cluster run-rdma test-rdma vm-ready
.PHONY: run-nccl test-nccl run-ofi test-ofi newer-libfabric

run: runtime
	$(BIN)/hva --allow-cpu $(ARGS)

test: tools
	$(BIN)/pytest tests/default $(SIDE_BY_SIDE) --dist loadfile --no-loadscope-reorder $(ARGS)

test-proof: tools
	$(BIN)/pytest tests/proof $(ARGS)

test-opencl: tools
	$(BIN)/pytest tests/opencl $(ARGS)

test-browser: $(VENV)/.browser tools
	$(BIN)/pytest tests/browser $(ARGS)

test-docs: tools
	$(BIN)/pytest tests/docs $(SIDE_BY_SIDE) $(ARGS)

test-install: tools
	$(BIN)/python scripts/toolchain.py old-glibc
	$(BIN)/pytest tests/install $(ARGS)

test-toolchain: toolchain
	$(BIN)/pytest tests/toolchain $(ARGS)

toolchain: tools
	$(BIN)/python scripts/toolchain.py

test-gpu: tools
	$(BIN)/pytest tests/gpu $(ARGS)

# Replays published machines. MACHINES is the folder that holds their files.
test-machines: tools
	HVA_TEST_MACHINES=$(MACHINES) $(BIN)/pytest tests/machines $(ARGS)

test-cluster: tools
	$(BIN)/python scripts/toolchain.py kubernetes openmpi
	$(BIN)/python scripts/loopback_cluster.py $(BIN)/pytest tests/cluster $(ARGS)

run-nccl: runtime $(NCCL)
	HVA_NCCL_LIBRARY=$(abspath $(NCCL))/nvidia/nccl/lib/libnccl.so.2 \
		$(BIN)/hva --backend sim-cuda --filter-category 'collective/host' $(ARGS)

test-nccl: tools $(NCCL) $(OLDER_NCCL)
	$(BIN)/pytest tests/nccl $(SIDE_BY_SIDE) $(ARGS)

# The wheels stay out of the .venv, where every run would find them.
$(NCCL): WHEEL := nvidia-nccl-cu13
$(OLDER_NCCL): WHEEL := nvidia-nccl-cu12
$(NCCL) $(OLDER_NCCL): | runtime
	@mkdir -p $(@D)
	part=$$(mktemp -d $@.XXXXXX) && trap 'rm -rf $$part' EXIT \
		&& $(INSTALL) --no-deps --target $$part/wheel $(WHEEL)==$(@F) && { [ -d $@ ] || mv -T $$part/wheel $@; }

run-ofi: runtime
	FI_PROVIDER=tcp FI_TCP_IFACE=lo $(BIN)/hva -n 2 --filter-category 'ofi/*' $(ARGS)

test-ofi: tools newer-libfabric
	$(BIN)/pytest tests/ofi $(SIDE_BY_SIDE) $(ARGS)

newer-libfabric: runtime
	$(BIN)/python scripts/toolchain.py libfabric

run-rdma: runtime vm-ready
	$(VM) --writable . $(BIN)/hva -n 2 --hca rxe0,rxe1 --filter-category 'verbs/*' $(ARGS)

test-rdma: tools vm-ready $(NCCL)
	$(VM) --peer --timeout 4200 $(BIN)/pytest tests/rdma $(ARGS)

# The guest is slow and forgets what it compiles.
vm-ready: runtime
	@$(BIN)/python -m compileall -q src

lint: tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# All that `pip install --no-index --find-links wheelhouse hva` needs, for this machine's Python and architecture.
wheelhouse: runtime
	$(BIN)/python -m pip wheel --quiet --constraint requirements.lock --no-build-isolation \
		--wheel-dir $(WHEELHOUSE) '.$(EXTRAS)'

# One archive for a cluster, with its own Python. Building it needs micromamba.
bundle: runtime
	$(BIN)/python scripts/bundle $(ARGS)

lock-bundle: runtime
	$(BIN)/python scripts/bundle --lock

dist: runtime
	$(BIN)/python -m hatchling build

docs: runtime
	$(BIN)/python scripts/generate_docs.py
	$(BIN)/python scripts/evidence.py page

hooks: tools
	$(BIN)/pre-commit install

evidence: tools vm-ready newer-libfabric $(NCCL)
	VENV=$(VENV) NCCL=$(NCCL) scripts/record_rigs.sh

bench: $(VENV)/.browser tools
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

# ARGS is a target of scripts/fuzz.py, and then libFuzzer's flags.
fuzz: tools
	$(INSTALL) --no-build-isolation --editable '.[fuzz]'
	PYTHONPATH=tests $(BIN)/python scripts/fuzz.py $(ARGS)

ptx: toolchain
	LD_LIBRARY_PATH=.cache/toolchain/nvrtc $(BIN)/python scripts/make_ptx.py

# Holds each kernel's registers and spills against the pinned table.
kernels: toolchain
	$(BIN)/python scripts/kernel_resources $(ARGS)

pin-kernels: toolchain
	$(BIN)/python scripts/kernel_resources --pin

# Needs uv. The result holds names, versions and markers only.
lock:
	uv pip compile --quiet --universal --python-version 3.10 --all-extras --no-header --no-annotate \
		--output-file requirements.lock pyproject.toml

clean:
	rm -rf $(VENV) dist report.json
	find src -name '*.so' -delete

runtime: $(VENV)/.runtime
	@$(BIN)/python scripts/compile_c.py
	@$(BIN)/python -m compileall -q src

tools: runtime $(VENV)/.tools

# The C comes first, so that a missing compiler is one line and not pip's page. PoCL has wheels for few platforms.
$(VENV)/.runtime: pyproject.toml requirements.lock
	@$(PYTHON) scripts/compile_c.py
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) hatchling editables
	$(INSTALL) --no-build-isolation --only-binary pyopencl --editable '.[opencl]' \
		|| $(INSTALL) --no-build-isolation --editable .
	@touch $@

$(VENV)/.tools: $(VENV)/.runtime
	$(INSTALL) --no-build-isolation --editable '.[dev]'
	@touch $@

$(VENV)/.browser: $(VENV)/.runtime
	$(INSTALL) --no-build-isolation --editable '.[browser]'
	@touch $@
